"""The instruments, and what each entry of the journal adds to them."""

from collections.abc import Callable, Iterator

from treadle.core.entries import (
    Compensation,
    Ended,
    Entry,
    FailedCall,
    ModelCall,
    Reply,
    ToolResult,
)
from treadle.core.tally import Instrument, Labels
from treadle.telemetry import names
from treadle.telemetry.spans import error_type_of, model_attributes, outcome_of

Meter = Callable[[Instrument, float, Labels], None]
_Measurements = Iterator[tuple[Instrument, float, Labels]]
_SECONDS = tuple(0.01 * 2**power for power in range(17))  # up to 11 minutes
_MEASURED = Ended | ToolResult | Compensation | ModelCall
_SIZES = tuple(float(4**power) for power in range(14))

INSTRUMENTS = (
    _TOKENS := Instrument(names.TOKEN_USAGE, "{token}", "Tokens of a model call.", _SIZES),
    _MODEL_TIME := Instrument(names.OPERATION_DURATION, "s", "One try of a model call.", _SECONDS),
    _FIRST_TEXT := Instrument(
        names.TIME_TO_FIRST_CHUNK, "s", "Until a streamed reply's text.", _SECONDS
    ),
    _TURN_TIME := Instrument(names.TURN_DURATION, "s", "A turn, with its waits.", _SECONDS),
    _TOOL_TIME := Instrument(
        names.TOOL_DURATION, "s", "A tool's run, without its approval.", _SECONDS
    ),
    _TURNS := Instrument(names.TURNS, "{turn}", "Turns that ended."),
    _TOOLS := Instrument(names.TOOL_CALLS, "{call}", "Tool calls that ended."),
    _SPENT := Instrument(names.SPENT, "USD", "What priced calls cost."),
    _UNPRICED := Instrument(names.UNPRICED_CALLS, "{call}", "Model calls whose price is unknown."),
)


def is_measured(entry: Entry) -> bool:
    return isinstance(entry.body, _MEASURED)


def measurements(entry: Entry, turn_began: float, labels: dict[str, str]) -> _Measurements:
    """`labels` are those of the agent."""
    match body := entry.body:
        case Ended():
            labels = {**labels, names.OUTCOME: body.outcome}
            if error_type := error_type_of(body):
                labels[names.ERROR_TYPE] = error_type
            yield _TURNS, 1, labels
            yield _TURN_TIME, max(entry.at - turn_began, 0), labels
        case ToolResult():
            yield _TOOLS, 1, (labels := _of_a_tool(labels, body.name, body.outcome))
            if body.outcome in ("ok", "error", "invalid"):
                yield _TOOL_TIME, body.duration_ms / 1000, labels
            if body.cost:
                yield _SPENT, body.cost, labels
        case Compensation() if body.outcome:
            yield _TOOLS, 1, _of_a_tool(labels, body.tool, body.outcome)
        case _ if isinstance(body, ModelCall):
            yield from _of_a_model(body, labels | model_attributes(body))


def _of_a_model(call: ModelCall, labels: dict[str, str]) -> _Measurements:
    labels[names.OUTCOME] = outcome_of(call)
    if isinstance(call, FailedCall) and call.cause:
        labels[names.ERROR_TYPE] = call.cause
    yield _MODEL_TIME, call.duration_ms / 1000, labels
    if isinstance(call, Reply) and call.first_text_ms is not None:
        yield _FIRST_TEXT, call.first_text_ms / 1000, labels
    if call.usage.total or not isinstance(call, FailedCall):
        yield _TOKENS, call.usage.input, labels | {names.TOKEN_TYPE: "input"}
        yield _TOKENS, call.usage.output, labels | {names.TOKEN_TYPE: "output"}
        yield (_UNPRICED, 1, labels) if call.cost is None else (_SPENT, call.cost, labels)


def _of_a_tool(labels: dict[str, str], tool: str, outcome: str) -> dict[str, str]:
    labels = {**labels, names.OUTCOME: outcome}
    if outcome != "skipped":  # or each name that a model makes up is a series
        labels[names.TOOL] = tool[: names.TOOL_CHARACTERS]
    return labels
