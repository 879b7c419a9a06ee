"""What is sent to a model and what comes back, in no vendor's terms."""

import math
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field, json

from treadle.core.errors import ProviderError

ANY_TOOL = "any"
DEFAULT_WINDOW = 32_768
IMAGE_TOKENS = 1_000  # a guess, which the provider's count corrects


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON as the model wrote it, valid or not


class ToolSchema(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]  # JSON Schema of type object


class Image(Struct, frozen=True):
    media_type: str
    data: bytes


class Origin(Struct, frozen=True):
    """Who wrote an assistant's message, and what only that provider may be sent back."""

    provider: str
    model: str
    reasoning: str = ""
    opaque: dict[str, Any] | None = None


class Message(Struct, frozen=True):
    """One message as the model sees it. The arguments of `calls` are always a JSON object."""

    role: Literal["user", "assistant", "tool"]
    text: str
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the call that a tool message answers
    images: tuple[Image, ...] = ()
    is_error: bool = False  # of a tool message
    origin: Origin | None = None
    # A provider may keep its encoding here, under its own key, so long sessions stay cheap.
    encoded: dict[str, Any] = field(default_factory=dict)


class ModelSettings(Struct, frozen=True, omit_defaults=True):
    """None means that the provider's own default applies."""

    provider: str
    model: str
    temperature: float | None = None
    max_tokens: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    must_call: str = ""  # the name of a tool, or ANY_TOOL
    reasoning_effort: str = ""
    output_schema: dict[str, Any] | None = None  # that the answer's text has to meet, as JSON
    cache: Literal["5m", "1h", "off"] = "5m"
    tool_calls: Literal["auto", "native", "prompt"] = "auto"


class ModelRequest(Struct, frozen=True):
    settings: ModelSettings
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    watched: bool = True  # if not, a provider may skip the deltas
    window: int = DEFAULT_WINDOW
    cache_key: str = ""  # the same for requests that share a prefix, and says nothing of them
    # From this index on, each reply still follows exactly the system text, tools and messages
    # that it was written after. Some vendors refuse signed reasoning that does not.
    intact_from: int = 0

    def rough_tokens(self) -> int:
        """Of the prompt, with no tokenizer: for limits that the true count corrects later."""
        texts = [self.system, json.encode(self.tools).decode() if self.tools else ""]
        for message in self.messages:
            texts += [message.text, *(call.arguments for call in message.calls)]
        images = sum(len(message.images) for message in self.messages)
        return sum(map(rough_tokens, texts)) + IMAGE_TOKENS * images


def rough_tokens(text: str) -> int:
    return math.ceil((len(text) if text.isascii() else len(text.encode(errors="replace"))) / 4)


class Usage(Struct, frozen=True, omit_defaults=True):
    input: int = 0  # the whole prompt, cache reads and writes included
    output: int = 0  # reasoning included
    cache_read: int = 0
    cache_write: int = 0
    is_estimate: bool = False  # ours, as the provider reported none

    @property
    def total(self) -> int:
        return self.input + self.output

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.is_estimate or other.is_estimate,
        )


Stop = Literal["end", "length", "blocked"]


class Delta(Struct, frozen=True):
    """More of the answer's text."""

    text: str


class Waiting(Struct, frozen=True):
    """Why no text is coming yet: a retry, a download. Any earlier deltas are void."""

    reason: str
    after: ProviderError | None = None  # the failure of the try that this wait follows
    seconds: float = 0  # until the next try, where that is known


class Finished(Struct, frozen=True):
    text: str
    calls: tuple[ToolCall, ...] = ()  # ids may be empty or repeated
    usage: Usage = Usage()
    stop: Stop = "end"
    reasoning: str = ""
    opaque: dict[str, Any] | None = None  # vendor fields to keep as they came


ModelEvent = Delta | Waiting | Finished


class Provider(Protocol):
    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        """Yield deltas, then one Finished with the whole reply, or raise ProviderError."""

    async def aclose(self) -> None:
        """Free connections and threads."""
