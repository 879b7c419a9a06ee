"""What every wire format provides, and the part of reading a reply that they share."""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import (
    Finished,
    Image,
    ModelRequest,
    ModelSettings,
    Stop,
    ToolCall,
    Usage,
    rough_tokens,
)
from treadle.core.text import well_formed
from treadle.providers.http import Endpoint, decode_json
from treadle.providers.wires.framing import EventReader, Framing

Json = dict[str, Any]
_MAX_COUNT = 2**31 - 1
_MAX_CALLS = 1024
_BOM = b"\xef\xbb\xbf"
_INVALID = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)


class Wire(ABC):
    """A value: it holds only how one vendor's use of the format differs."""

    headers: ClassVar[Mapping[str, str]] = {}
    argument_names: ClassVar[str] = ""  # the characters that they may have; default: any
    listing: ClassVar[str] = "/models"  # the path that lists models for free, if there is one

    @abstractmethod
    def encode(self, request: ModelRequest) -> tuple[str, bytes]:
        """The path below the API's root, and the body."""

    @abstractmethod
    def reader(self, endpoint: Endpoint, request: ModelRequest) -> "Reader": ...

    @abstractmethod
    def takes_schema(self, request: ModelRequest) -> bool:
        """Whether the vendor can hold this request's answer to its `output_schema`."""

    def shows_schema(self) -> bool:
        """Whether the model then also gets to read it."""
        return True

    def refused(self, settings: ModelSettings) -> Collection[str]:
        """The settings that this model is known to refuse."""
        return ()

    def adapted(self, refusal: str) -> "Wire | None":
        """A variant that avoids what the vendor has just refused."""
        return None

    async def drops_tools(self, endpoint: Endpoint, model: str) -> bool:
        """Whether the server would take tools and not show them to the model."""
        return False

    def listed(self, answer: Any) -> Iterable[str]:
        return (each["id"] for each in answer["data"])


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: list[str] = field(default_factory=list)
    index: Any = None

    def add(self, arguments: Any) -> None:
        """A fragment of text, or the whole object."""
        if arguments is not None:
            is_text = isinstance(arguments, str)
            self.arguments.append(
                arguments if is_text else json.dumps(arguments, ensure_ascii=False)
            )


class Reader(ABC):
    """Gathers a reply, whether the server streams it or sends it whole, as asked or not."""

    framing: ClassVar[Callable[[], Framing]] = EventReader
    whole_starts_with: ClassVar[tuple[bytes, ...]] = (b"{", b"")

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[Call] = []
        self.usage = Usage()
        self.stop: Stop | None = None  # until the reply is known to be whole
        self._events: Framing | None = None
        self._whole = bytearray()
        self._half_pair = ""

    @abstractmethod
    def take(self, event: Any) -> None:
        """One event, or the whole reply. May fail in any way on what is not valid."""

    def opaque(self) -> Json | None:
        """What to send back to this model, under the name of the format."""
        return None

    def take_done(self) -> None:
        """`[DONE]`, which gateways add to any format. Only Chat Completions ends with it."""
        return

    def add_call(self, call_id: Any, name: Any, arguments: Any = None) -> Call:
        if len(self.calls) >= _MAX_CALLS:
            raise ValueError("too many calls")
        self.calls.append(call := Call(str(call_id or ""), str(name or "")))
        call.add(arguments)
        return call

    def feed(self, chunk: bytes) -> str:
        """Returns the new text."""
        if self._events is None:
            self._whole += chunk
            if bytes(self._whole[:64]).lstrip(_BOM + b" \t\r\n")[:1] in self.whole_starts_with:
                return ""
            self._events, chunk = type(self).framing(), bytes(self._whole).removeprefix(_BOM)
        known = len(self.text)
        try:
            self._take_all(self._events.feed(chunk))
            text = self._half_pair + "".join(self.text[known:])
        except _INVALID:
            raise self._invalid() from None
        # An emoji may be split between two deltas.
        self._half_pair = text[-1:] if "\ud800" <= text[-1:] <= "\udbff" else ""
        return well_formed(text.removesuffix(self._half_pair))

    def rough_output(self) -> int:
        """The tokens so far, of a reply that did not get to say."""
        arguments = (part for call in self.calls for part in call.arguments)
        return rough_tokens("".join(map(str, (*self.text, *self.reasoning, *arguments))))

    def finish(self) -> Finished:
        try:
            self._take_all(self._events.finish() if self._events else [bytes(self._whole)])
            calls = tuple(
                ToolCall(*map(well_formed, (call.id, call.name, "".join(call.arguments) or "{}")))
                for call in self.calls
            )
            text, reasoning = (well_formed("".join(each)) for each in (self.text, self.reasoning))
            if opaque := self.opaque():  # the journal takes only what is valid JSON and UTF-8
                opaque = msgspec.json.decode(well_formed(json.dumps(opaque, ensure_ascii=False)))
        except _INVALID:
            raise self._invalid() from None
        if self.stop is None:
            raise ProviderError(Fault.PASSING, f"The {self.endpoint.label} cut its reply off")
        return Finished(text, calls, self.usage, self.stop, reasoning, opaque)

    def _take_all(self, events: Iterable[bytes]) -> None:
        for data in events:
            if (data := data.strip()) == b"[DONE]":
                self.take_done()
            elif data:
                event = decode_json(data)
                if event.get("error"):
                    raise self.endpoint.error(200, event)
                self.take(event)

    def _invalid(self) -> ProviderError:
        return ProviderError(Fault.PASSING, f"The {self.endpoint.label} sent no valid reply")


def usage_of(prompt: Any, output: Any, cache_read: Any = 0, cache_write: Any = 0) -> Usage:
    def bounded(count: Any) -> int:
        return min(max(int(count or 0), 0), _MAX_COUNT)

    return Usage(bounded(prompt), bounded(output), bounded(cache_read), bounded(cache_write))


def present(fields: Json) -> Json:
    """Optional fields go only if set, as many models refuse some of them."""
    return {key: value for key, value in fields.items() if value is not None}


def raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def arguments_of(call: ToolCall) -> msgspec.Raw:
    return msgspec.Raw(call.arguments.strip() or "{}")


def base64_of(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64_of(image)}"
