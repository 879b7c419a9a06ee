"""The Python client."""

from treadle.client.calls import Client
from treadle.client.connection import DEFAULT_SERVER
from treadle.client.tls import Tls
from treadle.client.values import Approval, CallError, Turn, TurnOptions

__all__ = ["DEFAULT_SERVER", "Approval", "CallError", "Client", "Tls", "Turn", "TurnOptions"]
