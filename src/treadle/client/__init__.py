"""The Python client."""

from treadle.client.calls import Client
from treadle.client.values import Approval, Turn, TurnOptions
from treadle.connection import CallError, Tls

__all__ = ["Approval", "CallError", "Client", "Tls", "Turn", "TurnOptions"]
