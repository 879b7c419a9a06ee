"""Requests in the Chat Completions format, as OpenAI and compatible servers speak it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from treadle.core.model import ANY_TOOL, Message, ModelRequest, ModelSettings
from treadle.providers.http import Endpoint, decode_json
from treadle.providers.wires import claude
from treadle.providers.wires.base import Json, Reader, Wire, data_url, present, raw
from treadle.providers.wires.chat_reply import NAME, ChatReader
from treadle.providers.wires.dialects import COMPATIBLE, Dialect, openai_format
from treadle.providers.wires.history import Rules, encode_each, fitting_id, own, sendable, text_of
from treadle.providers.wires.schemas import fitted

_PROPS_SECONDS = 30
_LENGTH_KEYS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


@dataclass(frozen=True)
class Chat(Wire):
    dialect: Dialect = COMPATIBLE
    by_deployment: bool = False  # Azure's dated API has the model in the path

    def encode(self, request: ModelRequest) -> tuple[str, bytes]:
        settings, dialect = request.settings, self.dialect
        tools = [{"type": "function", "function": tool} for tool in fitted(request.tools)]
        body = {
            "model": settings.model,
            "tools": tools or None,
            "tool_choice": self._choice(settings) if tools and settings.must_call else None,
            "messages": self._messages(request),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "stop": settings.stop or None,
            dialect.length_key: settings.max_tokens,
            "stream": request.watched or None,
        }
        if request.watched and dialect.stream_options:
            body["stream_options"] = {"include_usage": True}
        if settings.reasoning_effort:
            effort = settings.reasoning_effort
            if effort == "none" and "gpt-oss" in settings.model:  # it cannot stop thinking
                effort = "low"
            body |= dialect.effort(effort)
        if schema := settings.output_schema:
            body["response_format"] = {"type": "json_schema", "json_schema": openai_format(schema)}
        if dialect.cache_key and request.cache_key and settings.cache != "off":
            body["prompt_cache_key"] = request.cache_key
        root = f"/deployments/{quote(settings.model, safe='')}" if self.by_deployment else ""
        return f"{root}/chat/completions", msgspec.json.encode(present(body))

    def reader(self, endpoint: Endpoint, request: ModelRequest) -> Reader:
        return ChatReader(endpoint)

    async def drops_tools(self, endpoint: Endpoint, model: str) -> bool:
        if not self.dialect.has_props:
            return False
        status, page = await endpoint.get(f"/../props?model={quote(model)}", _PROPS_SECONDS)
        if status >= 500:  # as while it loads the model
            raise endpoint.error(status, page.decode(errors="replace"))
        with suppress(ValueError, LookupError, TypeError):  # an older server refuses tools instead
            return decode_json(page)["chat_template_caps"]["supports_tool_calls"] is False
        return False

    def takes_schema(self, request: ModelRequest) -> bool:
        when = self.dialect.schema
        return when == "always" or (when == "without_tools" and not request.tools)

    def shows_schema(self) -> bool:
        return self.dialect.schema == "always"

    def refused(self, settings: ModelSettings) -> Collection[str]:
        return self.dialect.refuses(settings)

    def adapted(self, refusal: str) -> Wire | None:
        dialect = self.dialect
        if dialect.stream_options and "stream_options" in refusal:
            return replace(self, dialect=replace(dialect, stream_options=False))
        is_unknown = any(word in refusal for word in ("unsupported", "extra", "unrecognized"))
        if is_unknown and dialect.length_key in refusal:
            other = _LENGTH_KEYS[dialect.length_key]
            return replace(self, dialect=replace(dialect, length_key=other))
        return None

    def _is_claude(self, settings: ModelSettings) -> bool:
        return self.dialect.fronts_claude and "claude" in settings.model

    def _choice(self, settings: ModelSettings) -> Any:
        forcing, effort = self.dialect.forcing, settings.reasoning_effort
        if forcing == "unless_thinking" and effort != "none":
            return None
        thinking = {} if effort in ("", "none") else {"thinking": effort}
        if self._is_claude(settings) and not claude.can_be_forced(settings.model, thinking):
            return None
        if settings.must_call == ANY_TOOL or forcing == "any":
            return "required"
        return {"type": "function", "function": {"name": settings.must_call}}

    def _messages(self, request: ModelRequest) -> list[Any]:
        settings, rules = request.settings, self.dialect.rules
        is_claude = self._is_claude(settings)
        messages = sendable(request, rules._replace(binds_reasoning=True) if is_claude else rules)
        encoded = encode_each(messages, self.dialect.name, settings, partial(self._raw, settings))
        system: Any = request.system
        if is_claude and settings.cache != "off":
            marker = present({"type": "ephemeral", "ttl": "1h" if settings.cache == "1h" else None})
            system = [{"type": "text", "text": system, "cache_control": marker}]
            # Also where the last request ended: a marker looks only 20 blocks back.
            replied = max((at for at, m in enumerate(messages) if m.role == "assistant"), default=0)
            for at in {replied - 1, len(messages) - 1}:
                if at >= 0 and messages[at].role != "assistant":
                    marked = self._message(settings, messages[at])
                    marked["content"][-1]["cache_control"] = marker
                    encoded[at] = raw(marked)
        return [{"role": "system", "content": system}, *encoded] if request.system else encoded

    def _raw(self, settings: ModelSettings, message: Message, _: str) -> msgspec.Raw:
        return raw(self._message(settings, message))

    def _message(self, settings: ModelSettings, message: Message) -> Json:
        text, ids = text_of(message), self.dialect.ids
        wire: Json = {"role": message.role, "content": text or None}
        if message.calls:
            wire["tool_calls"] = [
                {
                    "id": fitting_id(call.id, ids),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments or "{}"},
                }
                for call in message.calls
            ]
        if message.role == "assistant":
            self._echo(wire, settings, message)
        elif message.images or self._is_claude(settings):  # only a part can take a cache marker
            urls = ({"url": data_url(image)} for image in message.images)
            wire["content"] = [{"type": "text", "text": text}] if text else []
            wire["content"] += [{"type": "image_url", "image_url": url} for url in urls]
        if message.role == "tool":
            wire["tool_call_id"] = fitting_id(message.call_id, ids)
        return wire

    def _echo(self, wire: Json, settings: ModelSettings, message: Message) -> None:
        origin, echo = own(message, settings), self.dialect.echo
        reasoning = origin.reasoning if origin else ""
        if echo == "always" or (echo == "if_own" and message.calls and reasoning):
            wire["reasoning_content"] = reasoning if message.calls else ""
        if not (kept := origin and origin.opaque and origin.opaque.get(NAME)):
            return
        wire |= kept.get("fields", {})
        for call, extra in zip(wire.get("tool_calls", ()), kept.get("calls", ()), strict=False):
            call |= extra
        if "thinking" in kept:
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}
            answer = [{"type": "text", "text": wire["content"]}] if wire["content"] else []
            wire["content"] = [thought | kept["thinking"], *answer]


def request_body(request: ModelRequest) -> bytes:
    """A request in the form that most readers know, whichever vendor it is for."""
    return Chat(Dialect(rules=Rules(is_for_show=True))).encode(request)[1]
