"""What a package needs to add a model provider, a store, or a protocol for councils."""

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import (
    Delta,
    Finished,
    Image,
    Message,
    ModelRequest,
    Provider,
    ToolCall,
    Usage,
    Waiting,
)
from treadle.providers.installed import ProviderOptions
from treadle.store.database import Database
from treadle.store.installed import StoreError, StoreOptions
from treadle.teams.council.protocols import RoundPlan

__all__ = [
    "Database",
    "Delta",
    "Fault",
    "Finished",
    "Image",
    "Message",
    "ModelRequest",
    "Provider",
    "ProviderError",
    "ProviderOptions",
    "RoundPlan",
    "StoreError",
    "StoreOptions",
    "ToolCall",
    "Usage",
    "Waiting",
]
