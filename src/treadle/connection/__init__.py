"""A channel to a server, with its stubs: all that most commands need of the client."""

from treadle.connection.channel import DEFAULT_SERVER, Connection
from treadle.connection.errors import CallError
from treadle.connection.pages import PAGE_SIZE, paged
from treadle.connection.tls import Tls

__all__ = ["DEFAULT_SERVER", "PAGE_SIZE", "CallError", "Connection", "Tls", "paged"]
