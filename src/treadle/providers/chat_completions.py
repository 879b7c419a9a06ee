"""The Chat Completions wire format, as OpenAI and compatible servers speak it."""

import base64
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import msgspec

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import (
    ANY_TOOL,
    Delta,
    Finished,
    Image,
    Message,
    ModelEvent,
    ModelRequest,
    Stop,
    ToolCall,
    Usage,
)
from treadle.core.text import well_formed
from treadle.providers.http import Endpoint, decode_json
from treadle.providers.sse import EventReader

_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "blocked",
}
_MAX_COUNT = 2**31 - 1


class ChatCompletions:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        is_openai = endpoint.url.host == "api.openai.com"
        self._length_key = "max_completion_tokens" if is_openai else "max_tokens"

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        reply = _Reply(self.endpoint)
        async with aclosing(self.endpoint.post(request_body(request, self._length_key))) as chunks:
            async for chunk in chunks:
                if text := reply.feed(chunk):  # deltas that arrive together go on together
                    yield Delta(text)
        yield reply.finish()

    async def aclose(self) -> None:
        await self.endpoint.aclose()


def request_body(request: ModelRequest, length_key: str = "max_tokens") -> bytes:
    """Optional fields go only if set, as many models refuse some of them."""
    settings = request.settings
    system = [{"role": "system", "content": request.system}] if request.system else []
    tools = [{"type": "function", "function": schema} for schema in request.tools]
    body = {
        "model": settings.model,
        "tools": tools or None,
        "tool_choice": _choice(settings.must_call),
        "messages": [*system, *map(_encoded, request.messages)],
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k,
        "stop": settings.stop or None,
        length_key: settings.max_tokens,
        "stream": request.watched or None,
        "stream_options": {"include_usage": True} if request.watched else None,
    }
    return msgspec.json.encode({key: value for key, value in body.items() if value is not None})


def _choice(must_call: str) -> Any:
    if must_call in ("", ANY_TOOL):
        return "required" if must_call else None
    return {"type": "function", "function": {"name": must_call}}


def _image_part(image: Image) -> dict[str, Any]:
    url = f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _encoded(message: Message) -> Any:
    if (encoded := message.encoded.get("chat")) is None:
        wire: dict[str, Any] = {"role": message.role, "content": message.text or None}
        if message.images:
            text = {"type": "text", "text": message.text}
            wire["content"] = [text, *map(_image_part, message.images)]
        if message.call_id:
            wire["tool_call_id"] = message.call_id
        if message.calls:
            wire["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in message.calls
            ]
        encoded = message.encoded["chat"] = msgspec.Raw(msgspec.json.encode(wire))
    return encoded


@dataclass(slots=True)
class _Call:
    id: str
    index: Any
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _Reply:
    """Gathers a reply, whether the server streams it or sends it whole, as asked or not."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._events: EventReader | None = None
        self._whole = bytearray()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[_Call] = []
        self._usage = Usage()
        self._stop: Stop | None = None
        self._half_pair = ""

    def feed(self, chunk: bytes) -> str:
        """Returns the new text."""
        if self._events is None:
            self._whole += chunk
            if bytes(self._whole[:64]).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b""):
                return ""
            self._events, chunk = EventReader(), bytes(self._whole).removeprefix(b"\xef\xbb\xbf")
        known = len(self._text)
        for data in self._events.feed(chunk):
            self._take(data)
        text = self._half_pair + "".join(self._text[known:])
        # An emoji may be split between two deltas.
        self._half_pair = text[-1:] if "\ud800" <= text[-1:] <= "\udbff" else ""
        return well_formed(text.removesuffix(self._half_pair))

    def finish(self) -> Finished:
        for data in self._events.finish() if self._events else [bytes(self._whole)]:
            self._take(data)
        if self._stop is None:
            raise ProviderError(Fault.PASSING, f"The {self._endpoint.label} cut its reply off")
        calls = tuple(
            ToolCall(*map(well_formed, (call.id, call.name, "".join(call.arguments))))
            for call in self._calls
        )
        text, reasoning = (well_formed("".join(parts)) for parts in (self._text, self._reasoning))
        return Finished(text, calls, self._usage, self._stop, reasoning)

    def _take(self, data: bytes) -> None:
        if data.strip() == b"[DONE]":
            self._stop = self._stop or "end"
        elif data.strip():
            try:
                self._take_object(decode_json(data))
            except (ValueError, TypeError, AttributeError, KeyError, OverflowError):
                raise ProviderError(
                    Fault.PASSING, f"The {self._endpoint.label} sent no valid chat completion"
                ) from None

    def _take_object(self, event: Any) -> None:
        if error := event.get("error"):
            status: Any = error.get("code") if isinstance(error, dict) else None
            raise self._endpoint.error(status if status in range(400, 600) else 200, event)
        if usage := event.get("usage"):
            self._usage = _usage(usage)
        for choice in (event.get("choices") or ())[:1]:
            reason, is_whole = choice.get("finish_reason"), not choice.get("delta")
            if reason == "error":
                raise self._endpoint.error(200, "the model stopped with an error")
            part = choice.get("delta") or choice.get("message") or {}
            self._take_content(part.get("content") or part.get("refusal"), self._text)
            self._take_content(
                part.get("reasoning_content") or part.get("reasoning"), self._reasoning
            )
            for fragment in part.get("tool_calls") or ():
                self._take_call(fragment, is_whole)
            if reason or (is_whole and part):
                self._stop = _STOPS.get(reason, "end")

    def _take_content(self, content: Any, into: list[str]) -> None:
        if isinstance(content, str):
            into.append(content)
            return
        for block in content or ():
            self._take_content(block.get("text"), into)
            self._take_content(block.get("thinking"), self._reasoning)

    def _take_call(self, fragment: Any, is_whole: bool) -> None:
        """A new id opens a call. A fragment without one goes to its index, else the last call."""
        call_id, index = str(fragment.get("id") or ""), fragment.get("index")
        function = fragment.get("function") or {}
        name, arguments = str(function.get("name") or ""), function.get("arguments")
        call = next(
            (
                call
                for call in reversed(self._calls)
                if index in (None, call.index) and call_id in ("", call.id)
            ),
            None,
        )
        # With neither id nor index, only its name tells that a second call has begun.
        if call is None or is_whole or (name and call.name and not call_id and index is None):
            self._calls.append(call := _Call(call_id, index))
        call.name = call.name or name
        if arguments is not None:
            call.arguments.append(
                arguments if isinstance(arguments, str) else json.dumps(arguments)
            )


def _usage(usage: Any) -> Usage:
    details = usage.get("prompt_tokens_details") or {}
    counts = (
        usage.get("prompt_tokens"),
        usage.get("completion_tokens"),
        details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
        details.get("cache_write_tokens"),
    )
    a, b, c, d = (min(max(int(count or 0), 0), _MAX_COUNT) for count in counts)
    return Usage(a, b, c, d)
