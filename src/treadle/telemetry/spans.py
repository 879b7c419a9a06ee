"""A span, in no exporter's terms."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from treadle.core.entries import Ended, FailedCall, ModelCall, Reply, Stepped
from treadle.core.model import Usage
from treadle.telemetry import names

Attributes = dict[str, str | int | float | bool | tuple[str, ...]]
Status = Literal["ok", "error", "running"]
_CUT = "…[cut]"


class Event(NamedTuple):
    name: str
    at: float
    attributes: Attributes


@dataclass(slots=True)
class Span:
    kind: Literal["turn", "model", "tool", "wait", "step"]
    id: str
    parent_id: str
    name: str
    start: float
    attributes: Attributes  # never content
    end: float = 0.0
    status: Status = "running"
    content: dict[str, Any] = field(default_factory=dict)  # texts, and lists of messages
    events: list[Event] = field(default_factory=list)

    def close(self, at: float, outcome: str, error_type: str = "") -> None:
        self.end, self.status = max(at, self.start), "error" if error_type else "ok"
        self.attributes[names.OUTCOME] = outcome
        if error_type:
            self.attributes[names.ERROR_TYPE] = error_type

    def content_attributes(self) -> dict[str, str]:
        return {name: as_text(value) for name, value in self.content.items()}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def clipped(value: Any, characters: int) -> Any:
    """Cuts each text inside it, so that messages stay valid JSON."""
    match value:
        case str() if len(value) > characters:
            return value[:characters] + _CUT
        case list():
            return [clipped(each, characters) for each in value]
        case dict():
            return {key: clipped(each, characters) for key, each in value.items()}
    return value


def model_attributes(call: ModelCall) -> dict[str, str]:
    return {
        names.OPERATION: names.model_operation(call.provider),
        names.PROVIDER: names.provider_name(call.provider),
        names.MODEL: call.model,
        names.PURPOSE: "reply" if isinstance(call, Reply) else call.purpose,
    }


def outcome_of(call: ModelCall) -> str:
    if not isinstance(call, FailedCall):
        return "ok"
    return "cancelled" if call.cause == "cancelled" else "error"


def error_type_of(ended: Ended) -> str:
    return "" if ended.outcome == "completed" else ended.cause or str(ended.code or ended.outcome)


def model_span(span_id: str, parent_id: str, call: ModelCall, end: float) -> Span:
    attributes: Attributes = {**model_attributes(call)}
    operation = attributes[names.OPERATION]
    if not isinstance(call, FailedCall) or call.usage.total:
        attributes |= usage_attributes(call.usage)
        attributes |= {names.UNPRICED: 1} if call.cost is None else {names.COST: call.cost}
    start = end - call.duration_ms / 1000
    span = Span("model", span_id, parent_id, f"{operation} {call.model}", start, attributes)
    if isinstance(call, FailedCall):
        attributes[names.FAILURE] = call.error
        span.close(end, outcome_of(call), call.cause)
        return span
    if isinstance(call, Reply):
        attributes[names.FINISH_REASONS] = (finish_reason(call),)
        if call.first_text_ms is not None:
            attributes[names.FIRST_TEXT_MS] = call.first_text_ms
    span.close(end, "ok")
    return span


def close_step(span: Span, done: Stepped, at: float) -> None:
    """What it spent is shown here, and is measured in the spans of its own turn."""
    span.attributes |= usage_attributes(done.usage)
    unpriced = len(done.unpriced)
    span.attributes |= {names.UNPRICED: unpriced} if unpriced else {names.COST: done.cost}
    span.attributes |= {names.STEP_TURN: done.turn_id} if done.turn_id else {}
    if error := done.error:
        span.close(at, error.outcome, error_type_of(error))
    else:
        span.close(at, "capped" if done.is_capped else "completed")


def usage_attributes(usage: Usage) -> Attributes:
    return {
        names.INPUT_TOKENS: usage.input,
        names.OUTPUT_TOKENS: usage.output,
        names.CACHE_READ_TOKENS: usage.cache_read,
        names.CACHE_WRITE_TOKENS: usage.cache_write,
        **({names.IS_ESTIMATE: True} if usage.is_estimate else {}),
    }


def finish_reason(reply: Reply) -> str:
    return names.TOOL_FINISH if reply.calls and reply.stop == "end" else names.FINISHES[reply.stop]
