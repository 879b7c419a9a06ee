"""OpenAI's Responses format. The vendor stores nothing: each request holds the whole history."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from treadle.core.model import ANY_TOOL, Message, ModelRequest, ModelSettings, ToolCall
from treadle.providers.http import Endpoint
from treadle.providers.wires.base import Json, Reader, Wire, data_url, present, raw, usage_of
from treadle.providers.wires.dialects import openai_format, openai_refuses
from treadle.providers.wires.history import Rules, encode_each, fitting_id, sendable, text_of
from treadle.providers.wires.layout import Layout, Piece, pieces
from treadle.providers.wires.schemas import fitted

_NAME = "responses"
_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_RULES = Rules(distinct_ids=True)
_LEAST_OUTPUT_TOKENS = 16


@dataclass(frozen=True)
class Responses(Wire):
    summaries: bool = True  # of reasoning, which only verified organisations get
    encrypted_reasoning: bool = True

    def encode(self, request: ModelRequest) -> tuple[str, bytes]:
        settings, effort = request.settings, request.settings.reasoning_effort
        items = encode_each(sendable(request, _RULES), _NAME, settings, partial(_items, settings))
        tools = [
            {"type": "function", **msgspec.structs.asdict(tool), "strict": False}
            for tool in fitted(request.tools)
        ]
        summary = "auto" if self.summaries and effort != "none" else None
        schema, limit = settings.output_schema, settings.max_tokens
        body = {
            "model": settings.model,
            "tools": tools or None,
            "instructions": request.system or None,
            "input": list(chain.from_iterable(items)),
            "tool_choice": _choice(settings.must_call) if tools else None,
            "text": schema and {"format": {"type": "json_schema", **openai_format(schema)}},
            "reasoning": present({"effort": effort, "summary": summary}) if effort else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": limit and max(limit, _LEAST_OUTPUT_TOKENS),
            "prompt_cache_key": (settings.cache != "off" and request.cache_key) or None,
            "store": False,
            "include": ["reasoning.encrypted_content"] if self.encrypted_reasoning else None,
            "stream": request.watched or None,
        }
        return "/responses", msgspec.json.encode(present(body))

    def reader(self, endpoint: Endpoint, request: ModelRequest) -> Reader:
        return _Reader(endpoint)

    def takes_schema(self, request: ModelRequest) -> bool:
        return True

    def refused(self, settings: ModelSettings) -> Collection[str]:
        return {"stop", *openai_refuses(settings)}

    def adapted(self, refusal: str) -> Wire | None:
        if self.summaries and "reasoning summaries" in refusal:
            return replace(self, summaries=False)
        if self.encrypted_reasoning and "encrypted content is not supported" in refusal:
            return replace(self, encrypted_reasoning=False)
        return None


def _choice(must_call: str) -> Any:
    if must_call in ("", ANY_TOOL):
        return "required" if must_call else None
    return {"type": "function", "name": must_call}


def _items(settings: ModelSettings, message: Message, _: str) -> list[msgspec.Raw]:
    if message.role == "assistant":
        return [raw(_item(piece)) for piece in pieces(message, settings, _NAME)]
    text = text_of(message)
    if message.role == "tool":
        call_id = fitting_id(message.call_id, _ID)
        return [raw({"type": "function_call_output", "call_id": call_id, "output": text})]
    parts = [{"type": "input_text", "text": text}] if text else []
    parts += [
        {"type": "input_image", "image_url": data_url(image), "detail": "auto"}
        for image in message.images
    ]
    return [raw({"role": "user", "content": parts if message.images else text})]


def _item(piece: Piece) -> Json:
    value, extra = piece
    if isinstance(value, ToolCall):
        call = {"call_id": fitting_id(value.id, _ID), "name": value.name}
        return {"type": "function_call", **extra, **call, "arguments": value.arguments or "{}"}
    if not isinstance(value, str):
        return value
    if "id" not in extra:
        return {"role": "assistant", "content": value, **extra}
    content = [{"type": "output_text", "text": value, "annotations": []}]
    whole = {"type": "message", "role": "assistant", "status": "completed", "content": content}
    return whole | extra


class _Reader(Reader):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._layout = Layout()
        self._streamed = 0  # characters of the message that is not done yet
        self._has_items = self._has_refused = False
        self._sends_ids = False  # an item's id is good only after the reasoning that led to it

    def take(self, event: Any) -> None:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self.text.append(event["delta"])
                self._streamed += len(event["delta"])
            case "response.output_item.done":
                self._take_item(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self._end(event["response"], kind.removeprefix("response."))
            case "error":
                raise self.endpoint.error(200, event)
            case None if "output" in event:
                self._end(event, event.get("status"))

    def opaque(self) -> Json | None:
        return self._layout.opaque(_NAME)

    def _take_item(self, item: Any) -> None:
        self._has_items = True
        extra = present({"id": item.get("id")}) if self._sends_ids else {}
        match item["type"]:
            case "message":
                parts = item["content"]
                self._has_refused |= any(part["type"] == "refusal" for part in parts)
                text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
                if not self._streamed:
                    self.text.append(text)
                self._streamed = 0
                extra |= present({"phase": item.get("phase")})
                self._layout.text(len(text), extra, apart=True)
            case "function_call":
                self.add_call(item.get("call_id"), item["name"], item.get("arguments"))
                self._layout.call(extra)
            case "reasoning":
                summary = item.get("summary") or []
                for part in (*summary, *(item.get("content") or ())):
                    self.reasoning += ["\n\n", part["text"]] if self.reasoning else [part["text"]]
                self._sends_ids = bool(item.get("encrypted_content"))
                if self._sends_ids:
                    kept = {key: item.get(key) for key in ("type", "id", "encrypted_content")}
                    self._layout.keep(present(kept) | {"summary": summary})

    def _end(self, response: Any, status: Any) -> None:
        if status not in ("completed", "incomplete", None):
            raise self.endpoint.error(200, response.get("error") or f"the response is {status}")
        for item in () if self._has_items else response.get("output") or ():
            self._take_item(item)
        usage = response.get("usage") or {}
        details = usage.get("input_tokens_details") or {}
        self.usage = usage_of(
            usage.get("input_tokens"),
            usage.get("output_tokens"),
            details.get("cached_tokens"),
            details.get("cache_write_tokens"),
        )
        reason = (response.get("incomplete_details") or {}).get("reason")
        if self._has_refused or reason == "content_filter":
            self.stop = "blocked"
        else:
            self.stop = "length" if status == "incomplete" else "end"
