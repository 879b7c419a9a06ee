"""Ollama's own chat format, the only one in which its window can be set."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from treadle.core.model import Message, ModelRequest, ModelSettings
from treadle.providers.http import Endpoint
from treadle.providers.wires.base import (
    Reader,
    Wire,
    arguments_of,
    base64_of,
    present,
    raw,
    usage_of,
)
from treadle.providers.wires.framing import LineReader
from treadle.providers.wires.history import Rules, encode_each, own, sendable, text_of
from treadle.providers.wires.schemas import fitted

_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class Ollama(Wire):
    listing = "/api/tags"

    def encode(self, request: ModelRequest) -> tuple[str, bytes]:
        settings = request.settings
        system = [{"role": "system", "content": request.system}] if request.system else []
        messages = encode_each(
            sendable(request, Rules()), "ollama", settings, partial(_message, settings)
        )
        tools = [{"type": "function", "function": t} for t in fitted(request.tools, plain=True)]
        options = {
            "num_ctx": request.window,  # constant, as a change loads the model again
            "num_predict": settings.max_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "stop": settings.stop or None,
        }
        body = {
            "model": settings.model,
            "tools": tools or None,
            "messages": [*system, *messages],
            "format": settings.output_schema,
            "think": _think(settings) if settings.reasoning_effort else None,
            "options": present(options),
            # Else what does not fit is dropped, and nothing says so.
            "truncate": False,
            "shift": False,
            "stream": request.watched,
        }
        return "/api/chat", msgspec.json.encode(present(body))

    def reader(self, endpoint: Endpoint, request: ModelRequest) -> Reader:
        return _Reader(endpoint, request.window)

    def takes_schema(self, request: ModelRequest) -> bool:
        return not request.tools

    def shows_schema(self) -> bool:
        return False

    def listed(self, answer: Any) -> Iterable[str]:
        return (each["name"] for each in answer["models"] or ())


def _think(settings: ModelSettings) -> bool | str:
    effort = settings.reasoning_effort
    return _LEVELS.get(effort, effort) if "gpt-oss" in settings.model else effort != "none"


def _message(settings: ModelSettings, message: Message, tool: str) -> msgspec.Raw:
    origin = own(message, settings)
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": arguments_of(call)}}
        for call in message.calls
    ]
    fields = {
        "role": message.role,
        "content": text_of(message),
        "thinking": (origin.reasoning or None) if origin and calls else None,
        "images": list(map(base64_of, message.images)) or None,
        "tool_calls": calls or None,
        "tool_name": tool or None,
        "tool_call_id": message.call_id or None,
    }
    return raw(present(fields))


class _Reader(Reader):
    framing = LineReader
    whole_starts_with = (b"",)

    def __init__(self, endpoint: Endpoint, window: int) -> None:
        super().__init__(endpoint)
        self._window = window

    def take(self, event: Any) -> None:
        message = event.get("message") or {}
        self.text.append(message.get("content") or "")
        self.reasoning.append(message.get("thinking") or "")
        for call in message.get("tool_calls") or ():
            function = call["function"]
            self.add_call(call.get("id"), function.get("name"), function.get("arguments"))
        if event.get("done"):
            self.usage = usage_of(event.get("prompt_eval_count"), event.get("eval_count"))
            self.stop = "length" if event.get("done_reason") == "length" else "end"
            if self.usage.input >= self._window:  # an old server, which has cut the prompt to fit
                raise self.endpoint.error(413, "the prompt filled the whole context window")
