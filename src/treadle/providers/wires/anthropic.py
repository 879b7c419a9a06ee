"""Anthropic's Messages format."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from treadle.core.model import ANY_TOOL, Message, ModelRequest, ModelSettings, Stop, ToolCall
from treadle.providers.http import Endpoint
from treadle.providers.wires import claude
from treadle.providers.wires.base import (
    Call,
    Json,
    Reader,
    Wire,
    arguments_of,
    base64_of,
    present,
    raw,
    usage_of,
)
from treadle.providers.wires.history import Rules, encode_each, fitting_id, sendable, text_of
from treadle.providers.wires.layout import Layout, merged, pieces
from treadle.providers.wires.schemas import fitted

_NAME = "anthropic"
_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_RULES = Rules(calls_need_tools=True, distinct_ids=True, binds_reasoning=True)
_LONGEST_WHOLE_REPLY = 21_333  # tokens. A longer one may pass the vendor's ten minutes
_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "blocked",
}


@dataclass(frozen=True)
class Anthropic(Wire):
    headers = {"anthropic-version": "2023-06-01"}
    argument_names = claude.ARGUMENT_NAMES
    listing = "/models?limit=1000"

    def encode(self, request: ModelRequest) -> tuple[str, bytes]:
        settings, messages = request.settings, sendable(request, _RULES)
        turns = merged(encode_each(messages, _NAME, settings, partial(_turn, settings)))
        system = [raw({"type": "text", "text": request.system})] if request.system.strip() else []
        tools = [
            raw({"name": t.name, "description": t.description, "input_schema": t.parameters})
            for t in fitted(request.tools, self.argument_names)
        ]
        if settings.cache != "off":
            tools, system = _marked(tools, settings), _marked(system, settings)
            for at in claude.cached_turns([role for role, _ in turns]):
                turns[at] = "user", _marked(turns[at][1], settings)
        fields, limit = claude.thinking(settings, messages, _NAME), claude.max_tokens(request)
        if schema := claude.output_schema(settings):
            fields.setdefault("output_config", {})["format"] = {
                "type": "json_schema",
                "schema": schema,
            }
        forced = tools and settings.must_call and claude.can_be_forced(settings.model, fields)
        body = {
            "model": settings.model,
            "max_tokens": limit,
            "tools": tools or None,
            "system": system or None,
            "messages": [{"role": role, "content": blocks} for role, blocks in turns],
            "tool_choice": _choice(settings.must_call) if forced else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": settings.top_k,
            "stop_sequences": settings.stop or None,
            "stream": request.watched or limit > _LONGEST_WHOLE_REPLY or None,
        }
        return "/messages", msgspec.json.encode(present(body | fields))

    def reader(self, endpoint: Endpoint, request: ModelRequest) -> Reader:
        return _Reader(endpoint)

    def takes_schema(self, request: ModelRequest) -> bool:
        return claude.output_schema(request.settings) is not None

    def refused(self, settings: ModelSettings) -> Collection[str]:
        return claude.refused(settings)


def _choice(must_call: str) -> Json:
    return {"type": "any"} if must_call == ANY_TOOL else {"type": "tool", "name": must_call}


def _marked(blocks: list[msgspec.Raw], settings: ModelSettings) -> list[msgspec.Raw]:
    """With a cache marker on the last, which is not encoded again."""
    ttl = b',"ttl":"1h"' if settings.cache == "1h" else b""
    marker = b',"cache_control":{"type":"ephemeral"%b}}' % ttl
    return [*blocks[:-1], msgspec.Raw(bytes(blocks[-1])[:-1] + marker)] if blocks else []


def _turn(settings: ModelSettings, message: Message, _: str) -> tuple[str, list[msgspec.Raw]]:
    if message.role == "assistant":
        return "assistant", [raw(_block(each.value)) for each in pieces(message, settings, _NAME)]
    text = text_of(message)
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": fitting_id(message.call_id, _ID)}
        result |= present({"content": text, "is_error": message.is_error or None})
        return "user", [raw(result)]
    sources = (
        {"type": "base64", "media_type": image.media_type, "data": base64_of(image)}
        for image in message.images
    )
    images = [raw({"type": "image", "source": source}) for source in sources]
    return "user", [*images, raw(_block(text))] if text else images


def _block(value: str | ToolCall | Json) -> Json:
    if isinstance(value, ToolCall):
        call_id, arguments = fitting_id(value.id, _ID), arguments_of(value)
        return {"type": "tool_use", "id": call_id, "name": value.name, "input": arguments}
    return {"type": "text", "text": value} if isinstance(value, str) else value


class _Reader(Reader):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._layout = Layout()
        self._calls: dict[Any, Call] = {}
        self._thoughts: dict[Any, Json] = {}
        self._counts: Json = {}
        self._reason: Any = None

    def take(self, event: Any) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._extend(event["index"], event["delta"])
            case "content_block_start":
                self._open(event["index"], event["content_block"])
            case "message_start":
                self._count(event["message"])
            case "message_delta":
                self._reason = event["delta"].get("stop_reason") or self._reason
                self._count(event)
            case "message_stop":
                self._end(self._reason)
            case "message":
                for index, block in enumerate(event["content"]):
                    self._open(index, block)
                self._count(event)
                self._end(event.get("stop_reason"))

    def opaque(self) -> Json | None:
        # A block that was cut off before its signature would be refused.
        is_signed = all(block["signature"] for block in self._thoughts.values())
        return self._layout.opaque(_NAME) if is_signed else None

    def _open(self, index: Any, block: Any) -> None:
        match block["type"]:
            case "text":
                self.text.append(text := block.get("text") or "")
                self._layout.text(len(text), apart=True)
            case "tool_use":  # in a stream, its empty input only holds the place
                call = self.add_call(block.get("id"), block["name"], block.get("input") or None)
                self._calls[index] = call
                self._layout.call()
            case "thinking":
                self._thoughts[index] = {"type": "thinking", "thinking": "", "signature": ""}
                self._layout.keep(self._thoughts[index])
                self._think(index, block)
            case "redacted_thinking":
                self._layout.keep({"type": "redacted_thinking", "data": block["data"]})

    def _extend(self, index: Any, delta: Any) -> None:
        match delta["type"]:
            case "text_delta":
                self.text.append(delta["text"])
                self._layout.text(len(delta["text"]))
            case "input_json_delta" if index in self._calls:
                self._calls[index].add(delta["partial_json"])
            case "thinking_delta" | "signature_delta":
                self._think(index, delta)

    def _think(self, index: Any, more: Any) -> None:
        self.reasoning.append(more.get("thinking") or "")
        for key in ("thinking", "signature"):
            self._thoughts[index][key] += more.get(key) or ""

    def _count(self, holder: Any) -> None:
        """Later figures are totals, and replace the earlier."""
        self._counts |= present(holder.get("usage") or {})
        fresh, output, read, written = (
            self._counts.get(f"{kind}_tokens", 0)
            for kind in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        self.usage = usage_of(fresh + read + written, output, read, written)

    def _end(self, reason: Any) -> None:
        if reason == "schema_enforcement_failed":
            raise self.endpoint.error(200, reason)
        self.stop = _STOPS.get(reason, "end")
