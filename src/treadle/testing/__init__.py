"""Test agents against a real server process. Only the model is scripted."""

from treadle.testing.model import Failure, ModelRequest, Reply, ScriptedModel, call, word_vector
from treadle.testing.server import Server, ServerExited, eventually

__all__ = [
    "Failure",
    "ModelRequest",
    "Reply",
    "ScriptedModel",
    "Server",
    "ServerExited",
    "call",
    "eventually",
    "word_vector",
]
