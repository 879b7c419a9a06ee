"""Amazon Bedrock's Converse format."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import quote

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
from treadle.providers.wires.framing import FrameReader
from treadle.providers.wires.history import (
    RESULTS_ALONE,
    Rules,
    encode_each,
    fitting_id,
    sendable,
    text_of,
)
from treadle.providers.wires.layout import Layout, merged, pieces
from treadle.providers.wires.schemas import fitted

_NAME = "bedrock"
_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_RULES = Rules(calls_need_tools=True, distinct_ids=True, never_after=RESULTS_ALONE)
_CLAUDE_RULES = _RULES._replace(binds_reasoning=True, never_after=frozenset())
_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "blocked",
    "content_filtered": "blocked",
    "refusal": "blocked",
}


@dataclass(frozen=True)
class Bedrock(Wire):
    argument_names = claude.ARGUMENT_NAMES
    listing = ""  # another service has the list, and it takes other permissions
    caches: bool = True

    def encode(self, request: ModelRequest) -> tuple[str, bytes]:
        settings, model = request.settings, request.settings.model
        is_claude, is_nova = "claude" in model, "nova" in model
        messages = sendable(request, _CLAUDE_RULES if is_claude else _RULES)
        turns = merged(encode_each(messages, _NAME, settings, partial(_turn, settings)))
        system: list[Json] = [{"text": request.system}] if request.system.strip() else []
        tools = self._tools(request)
        if self.caches and settings.cache != "off" and (is_nova or claude.is_from(model, 3, 7)):
            ttl = "1h" if settings.cache == "1h" and claude.is_from(model, 4, 5) else None
            point = [{"cachePoint": present({"type": "default", "ttl": ttl})}]
            system += point if system else []
            tools += point if tools and is_claude else []
            for at in claude.cached_turns([role for role, _ in turns]):
                turns[at] = "user", turns[at][1] + point
        fields = claude.thinking(settings, messages, _NAME) if is_claude else {}
        can_force = is_nova or (is_claude and claude.can_be_forced(model, fields))
        choice = _choice(settings.must_call) if settings.must_call and can_force else None
        inference = {
            "maxTokens": claude.max_tokens(request) if is_claude else settings.max_tokens,
            "temperature": settings.temperature,
            "topP": settings.top_p,
            "stopSequences": settings.stop or None,
        }
        body = {
            "toolConfig": present({"tools": tools, "toolChoice": choice}) if tools else None,
            "system": system or None,
            "messages": [{"role": role, "content": blocks} for role, blocks in turns],
            "inferenceConfig": present(inference) or None,
            "additionalModelRequestFields": present(fields | {"top_k": settings.top_k}) or None,
            "outputConfig": _output(claude.output_schema(settings)),
        }
        method = "converse-stream" if request.watched else "converse"
        return f"/model/{quote(model, safe='')}/{method}", msgspec.json.encode(present(body))

    def reader(self, endpoint: Endpoint, request: ModelRequest) -> Reader:
        return _Reader(endpoint)

    def takes_schema(self, request: ModelRequest) -> bool:
        return claude.output_schema(request.settings) is not None

    def refused(self, settings: ModelSettings) -> Collection[str]:
        # Converse has no field for these two, and each maker's own differs.
        others = ("top_k", "reasoning_effort")
        return claude.refused(settings) if "claude" in settings.model else others

    def adapted(self, refusal: str) -> Wire | None:
        is_caching = "prompt caching" in refusal or "cachepoint" in refusal
        return replace(self, caches=False) if self.caches and is_caching else None

    def _tools(self, request: ModelRequest) -> list[Json]:
        return [
            {
                "toolSpec": present({"name": tool.name, "description": tool.description or None})
                | {"inputSchema": {"json": tool.parameters}}
            }
            for tool in fitted(request.tools, self.argument_names)
        ]


def _choice(must_call: str) -> Json:
    return {"any": {}} if must_call == ANY_TOOL else {"tool": {"name": must_call}}


def _output(schema: Json | None) -> Json | None:
    if schema is None:
        return None
    definition = {"name": "answer", "schema": msgspec.json.encode(schema).decode()}
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": definition}}}


def _turn(settings: ModelSettings, message: Message, _: str) -> tuple[str, list[msgspec.Raw]]:
    if message.role == "assistant":
        return "assistant", [raw(_block(each.value)) for each in pieces(message, settings, _NAME)]
    blocks: list[Json] = [{"text": text}] if (text := text_of(message)) else []
    if message.role == "tool":
        result = {"toolUseId": fitting_id(message.call_id, _ID), "content": blocks}
        if message.is_error and ("claude" in settings.model or "nova" in settings.model):
            result["status"] = "error"
        return "user", [raw({"toolResult": result})]
    for image in message.images:
        kind, source = image.media_type.removeprefix("image/"), {"bytes": base64_of(image)}
        blocks.append({"image": {"format": kind, "source": source}})
    return "user", list(map(raw, blocks))


def _block(value: str | ToolCall | Json) -> Json:
    if isinstance(value, ToolCall):
        call_id, arguments = fitting_id(value.id, _ID), arguments_of(value)
        return {"toolUse": {"toolUseId": call_id, "name": value.name, "input": arguments}}
    return {"text": value} if isinstance(value, str) else value


class _Reader(Reader):
    framing = FrameReader

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._layout = Layout()
        self._calls: dict[Any, Call] = {}
        self._thoughts: dict[Any, Json] = {}
        self._stop: Stop | None = None

    def take(self, event: Any) -> None:
        if step := event.get("contentBlockDelta") or event.get("contentBlockStart"):
            self._extend(step.get("contentBlockIndex"), step.get("delta") or step["start"])
        if output := event.get("output"):
            for index, block in enumerate(output["message"]["content"]):
                self._extend(index, block)
        if reason := event.get("messageStop", event).get("stopReason"):
            if reason.startswith("malformed"):
                raise self.endpoint.error(200, f"the model stopped with {reason}")
            self._stop = _STOPS.get(reason, "end")
        if counts := event.get("metadata", event).get("usage"):
            fresh, output, read, written = (
                counts.get(f"{kind}Tokens") or 0
                for kind in ("input", "output", "cacheReadInput", "cacheWriteInput")
            )
            self.usage = usage_of(fresh + read + written, output, read, written)
        if "metadata" in event or "output" in event:  # the usage comes last
            self.stop = self._stop

    def opaque(self) -> Json | None:
        is_signed = all("signature" in thought for thought in self._thoughts.values())
        return self._layout.opaque(_NAME) if is_signed else None

    def _extend(self, index: Any, block: Any) -> None:
        """A whole block has the shape of a delta, or nearly."""
        if text := block.get("text"):
            self.text.append(text)
            self._layout.text(len(text))
        elif use := block.get("toolUse"):
            if "name" in use:
                self._calls[index] = self.add_call(use.get("toolUseId"), use["name"])
                self._layout.call()
            self._calls[index].add(use.get("input"))
        elif reasoning := block.get("reasoningContent"):
            if hidden := reasoning.get("redactedContent"):
                self._layout.keep({"reasoningContent": {"redactedContent": hidden}})
            else:
                self._think(index, reasoning.get("reasoningText", reasoning))

    def _think(self, index: Any, more: Any) -> None:
        if (thought := self._thoughts.get(index)) is None:
            thought = self._thoughts[index] = {"text": ""}
            self._layout.keep({"reasoningContent": {"reasoningText": thought}})
        self.reasoning.append(text := more.get("text") or "")
        thought["text"] += text
        if signature := more.get("signature"):
            thought["signature"] = thought.get("signature", "") + signature
