"""Google's generateContent format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from treadle.core.model import ANY_TOOL, Message, ModelRequest, ModelSettings, Stop, ToolCall
from treadle.providers.http import Endpoint
from treadle.providers.wires.base import (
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

_NAME = "gemini"
_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_RULES = Rules(distinct_ids=True)
_BEFORE_3 = re.compile(r"gemini-[12]\b")
_UNSIGNED = {"thoughtSignature": "skip_thought_signature_validator"}  # Google's own placeholder
_LEVELS = {"none": "LOW", "minimal": "LOW", "low": "LOW", "medium": "MEDIUM"}
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192}
_STOPS: dict[str, Stop] = {"STOP": "end", "MAX_TOKENS": "length", "CONTINUATION": "length"}
_BLOCKED = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE")


@dataclass(frozen=True)
class Gemini(Wire):
    argument_names = "a-zA-Z0-9_"
    listing = "/models?pageSize=1000"

    def encode(self, request: ModelRequest) -> tuple[str, bytes]:
        settings = request.settings
        turns = encode_each(sendable(request, _RULES), _NAME, settings, partial(_turn, settings))
        tools = [
            {"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters}
            for t in fitted(request.tools, self.argument_names)
        ]
        config = {
            "maxOutputTokens": settings.max_tokens,
            "temperature": settings.temperature,
            "topP": settings.top_p,
            "topK": settings.top_k,
            "stopSequences": settings.stop or None,
            "thinkingConfig": _thinking(settings) if settings.reasoning_effort else None,
            "responseMimeType": settings.output_schema and "application/json",
            "responseJsonSchema": settings.output_schema,
        }
        system = request.system.strip() and request.system
        body = {
            "tools": [{"functionDeclarations": tools}] if tools else None,
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "contents": [
                {"role": "model" if role == "assistant" else "user", "parts": parts}
                for role, parts in merged(turns)  # results keep a turn to themselves
            ],
            "toolConfig": _choice(settings.must_call) if tools and settings.must_call else None,
            "generationConfig": present(config) or None,
        }
        model = quote(settings.model.removeprefix("models/"), safe="")
        method = "streamGenerateContent?alt=sse" if request.watched else "generateContent"
        return f"/models/{model}:{method}", msgspec.json.encode(present(body))

    def reader(self, endpoint: Endpoint, request: ModelRequest) -> Reader:
        return _Reader(endpoint)

    def takes_schema(self, request: ModelRequest) -> bool:
        return not (request.tools and _BEFORE_3.search(request.settings.model))

    def listed(self, answer: Any) -> Iterable[str]:
        return (each["name"].removeprefix("models/") for each in answer["models"])


def _thinking(settings: ModelSettings) -> Json:
    effort = settings.reasoning_effort
    if not _BEFORE_3.search(settings.model):
        return {"thinkingLevel": _LEVELS.get(effort, "HIGH"), "includeThoughts": True}
    budget = max(_BUDGETS.get(effort, 24_576), 128 if "pro" in settings.model else 0)
    return present({"thinkingBudget": budget, "includeThoughts": bool(budget) or None})


def _choice(must_call: str) -> Json:
    names = None if must_call == ANY_TOOL else [must_call]
    return {"functionCallingConfig": present({"mode": "ANY", "allowedFunctionNames": names})}


def _function(name: str, call_id: str) -> Json:
    is_valid = name[:1].isalpha() or name.startswith("_")
    return {"name": name if is_valid else f"_{name}", "id": fitting_id(call_id, _ID)}


def _turn(settings: ModelSettings, message: Message, tool: str) -> tuple[str, list[msgspec.Raw]]:
    text, parts = text_of(message), list[Json]()
    if message.role == "tool":
        response = {"response": {"error" if message.is_error else "output": text}}
        parts.append({"functionResponse": _function(tool, message.call_id) | response})
    elif message.role == "user":
        for image in message.images:
            parts.append({"inlineData": {"mimeType": image.media_type, "data": base64_of(image)}})
        parts += [{"text": text}] if text else []
    else:
        needs_signature = not _BEFORE_3.search(settings.model)  # on the first of its calls
        for value, extra in pieces(message, settings, _NAME):
            if isinstance(value, ToolCall):
                call = _function(value.name, value.id) | {"args": arguments_of(value)}
                parts.append({"functionCall": call, **(_UNSIGNED if needs_signature else {})})
                needs_signature = False
            else:
                parts.append({"text": value} if isinstance(value, str) else value)
            parts[-1] = parts[-1] | extra
    return message.role, list(map(raw, parts))


class _Reader(Reader):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._layout = Layout()

    def take(self, event: Any) -> None:
        if counts := event.get("usageMetadata"):
            self.usage = usage_of(
                counts.get("promptTokenCount", 0) + counts.get("toolUsePromptTokenCount", 0),
                counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0),
                counts.get("cachedContentTokenCount"),
            )
        if (event.get("promptFeedback") or {}).get("blockReason"):
            self.stop = "blocked"
        for candidate in (event.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._take_part(part)
            if reason := candidate.get("finishReason"):
                self.stop = "blocked" if _BLOCKED.search(reason) else _STOPS.get(reason)
                if self.stop is None:  # a malformed call, for one
                    status = 400 if reason == "MISSING_THOUGHT_SIGNATURE" else 200
                    raise self.endpoint.error(status, f"the model stopped with {reason}")

    def opaque(self) -> Json | None:
        return self._layout.opaque(_NAME)

    def _take_part(self, part: Any) -> None:
        signed = present({"thoughtSignature": part.get("thoughtSignature")})
        if call := part.get("functionCall"):
            self.add_call(call.get("id"), call.get("name"), call.get("args"))
            self._layout.call(signed)
        elif part.get("thought"):
            self.reasoning.append(part.get("text") or "")
            if signed:
                self._layout.keep(part)
        elif (text := part.get("text") or "") or signed:
            self.text.append(text)
            self._layout.text(len(text), signed)
