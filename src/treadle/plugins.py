"""What a package needs to add a model provider, or a protocol for councils."""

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
from treadle.teams.council.protocols import RoundPlan

__all__ = [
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
    "ToolCall",
    "Usage",
    "Waiting",
]
