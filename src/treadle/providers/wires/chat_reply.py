"""Replies in the Chat Completions format, with all that compatible servers add to it."""

from typing import Any

from treadle.core.model import Stop
from treadle.providers.http import Endpoint
from treadle.providers.wires.base import Json, Reader, present, usage_of

NAME = "chat"
_STOPS: dict[str, Stop] = {
    "length": "length",
    "model_length": "length",
    "content_filter": "blocked",
}
_FAILURES = ("error", "insufficient_system_resource")
_SIGNED = ("reasoning_details", "thinking_blocks")  # OpenRouter's and LiteLLM's
_GROWING = ("text", "summary", "thinking")


class ChatReader(Reader):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._signed: dict[str, list[Json]] = {}
        self._of_calls: dict[int, Json] = {}  # Gemini's signatures, by the call's identity
        self._thinking: Json | None = None  # Mistral's

    def take_done(self) -> None:
        self.stop = self.stop or "end"

    def take(self, event: Any) -> None:
        if usage := event.get("usage") or ("x_groq" in event and event["x_groq"].get("usage")):
            details = usage.get("prompt_tokens_details") or {}
            self.usage = usage_of(
                usage.get("prompt_tokens"),
                usage.get("completion_tokens"),
                details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
                details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"),
            )
        if choices := event.get("choices"):
            self._take_choice(choices[0])
        elif event.get("object") == "error":
            raise self.endpoint.error(200, event)

    def opaque(self) -> Json | None:
        calls = [self._of_calls.get(id(call), {}) for call in self.calls if self._of_calls]
        kept = {"fields": self._signed or None, "calls": calls or None, "thinking": self._thinking}
        return {NAME: kept} if (kept := present(kept)) else None

    def _take_choice(self, choice: Any) -> None:
        reason, is_whole = choice.get("finish_reason"), not choice.get("delta")
        if reason in _FAILURES:
            raise self.endpoint.error(200, choice.get("error") or "the model stopped with an error")
        part = choice.get("delta") or choice.get("message") or {}
        if content := part.get("content") or part.get("refusal"):
            self._take_content(content, self.text)
        if thought := part.get("reasoning_content") or part.get("reasoning"):
            self._take_content(thought, self.reasoning)
        for key in _SIGNED:
            for fragment in part.get(key) or ():
                self._take_signed(self._signed.setdefault(key, []), fragment)
        for fragment in part.get("tool_calls") or ():
            self._take_call(fragment, is_whole)
        if reason or (is_whole and part):
            self.stop = _STOPS.get(reason, "end")

    def _take_content(self, content: Any, into: list[str]) -> None:
        if isinstance(content, str):
            into.append(content)
            return
        for block in content or ():
            self._take_content(block.get("text"), into)
            if "thinking" in block:
                self._take_content(block["thinking"], self.reasoning)
                signature = present({"signature": block.get("signature")})
                self._thinking = (self._thinking or {}) | signature

    def _take_signed(self, blocks: list[Json], fragment: Any) -> None:
        """Text comes in pieces and its signature last. Encrypted blocks come whole."""
        last = blocks[-1] if blocks else {}
        is_same = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        is_closed = "data" in last or (last.get("signature") and "index" not in last)
        if not blocks or not is_same or is_closed:
            blocks.append(last := {})
        for key, value in present(fragment).items():
            last[key] = last.get(key, "") + value if key in _GROWING else last.get(key) or value

    def _take_call(self, fragment: Any, is_whole: bool) -> None:
        """A new id opens a call. A fragment without one goes to its index, else the last call."""
        call_id, index = str(fragment.get("id") or ""), fragment.get("index")
        function = fragment.get("function") or {}
        name = str(function.get("name") or "")
        call = next(
            (
                call
                for call in reversed(self.calls)
                if index in (None, call.index) and call_id in ("", call.id)
            ),
            None,
        )
        # With neither id nor index, only its name tells that a second call has begun.
        if call is None or is_whole or (name and call.name and not call_id and index is None):
            call = self.add_call(call_id, name)
            call.index = index
        call.name = call.name or name
        call.add(function.get("arguments"))
        if extra := fragment.get("extra_content"):
            self._of_calls[id(call)] = {"extra_content": extra}
