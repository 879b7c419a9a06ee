"""Treadle: a gRPC server for LLM agents."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle import events, plugins
    from treadle.client import Approval, CallError, Client, Tls, Turn, TurnOptions
    from treadle.core.errors import StartupError
    from treadle.core.tool import ToolContext, ToolError
    from treadle.embedded import embed
    from treadle.tools.function import tool

__version__ = "0.1.0"
__all__ = [
    "Approval",
    "CallError",
    "Client",
    "StartupError",
    "Tls",
    "ToolContext",
    "ToolError",
    "Turn",
    "TurnOptions",
    "__version__",
    "embed",
    "events",
    "plugins",
    "tool",
]

_HOMES = {
    **dict.fromkeys(
        ("Approval", "CallError", "Client", "Tls", "Turn", "TurnOptions"), "treadle.client"
    ),
    **dict.fromkeys(("ToolContext", "ToolError"), "treadle.core.tool"),
    "StartupError": "treadle.core.errors",
    "embed": "treadle.embedded",
    "tool": "treadle.tools.function",
}


def _load(name: str) -> Any:
    # On first use, so that client commands start without the server's libraries.
    if name in ("events", "plugins"):
        return importlib.import_module(f"treadle.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _load
