"""Test agents against a real server process. Only the model is scripted."""

import sys
from typing import TYPE_CHECKING, Any

from treadle.testing.model import Failure, RecordedRequest, Reply, ScriptedModel, call
from treadle.testing.server import Server, ServerExited, eventually

if TYPE_CHECKING:
    from treadle.testing.store_contract import StoreContract as StoreContract

# Without StoreContract, or `import *` would need pytest.
__all__ = [
    "Failure",
    "RecordedRequest",
    "Reply",
    "ScriptedModel",
    "Server",
    "ServerExited",
    "call",
    "eventually",
]


def _load(name: str) -> Any:
    if name != "StoreContract":
        raise AttributeError(f"module 'treadle.testing' has no attribute {name!r}")
    import pytest

    if (package := f"{__name__}.store_contract") not in sys.modules:
        pytest.register_assert_rewrite(package)
    from treadle.testing.store_contract import StoreContract

    return StoreContract


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = _load
