"""What a package needs to add a model provider."""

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
    "ToolCall",
    "Usage",
    "Waiting",
]
