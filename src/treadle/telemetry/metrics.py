"""The instruments, fed from spans whether or not those are sampled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from treadle.core.tally import Instrument, Labels
from treadle.telemetry import names
from treadle.telemetry.spans import Span

Meter = Callable[[Instrument, float, Labels], None]
_Measurements = Iterator[tuple[Instrument, float, Labels]]
_Facts = Mapping[str, Any]
_SECONDS = tuple(0.01 * 2**power for power in range(17))  # up to 11 minutes
_SIZES = tuple(float(4**power) for power in range(14))
_OF_A_MODEL = (names.OPERATION, names.PROVIDER, names.MODEL, names.PURPOSE, names.ERROR_TYPE)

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


def measurements(spans: Sequence[Span], tags: Labels) -> _Measurements:
    for span in spans:
        facts: _Facts = span.attributes
        labels = {**tags, **_some(facts, names.AGENT, names.OUTCOME)}
        match span.kind:
            case "turn":
                labels |= _some(facts, names.ERROR_TYPE)
                yield _TURNS, 1, labels
                yield _TURN_TIME, span.end - span.start, labels
            case "model":
                yield from _model(facts, span.end - span.start, labels | _some(facts, *_OF_A_MODEL))
            case "tool":
                yield from _tool(facts, labels)


def _model(facts: _Facts, seconds: float, labels: dict[str, str]) -> _Measurements:
    yield _MODEL_TIME, seconds, labels
    for kind, name in (("input", names.INPUT_TOKENS), ("output", names.OUTPUT_TOKENS)):
        if name in facts:
            yield _TOKENS, facts[name], labels | {names.TOKEN_TYPE: kind}
    if names.FIRST_TEXT_MS in facts:
        yield _FIRST_TEXT, facts[names.FIRST_TEXT_MS] / 1000, labels
    if names.COST in facts:
        yield _SPENT, facts[names.COST], labels
    if names.UNPRICED in facts:
        yield _UNPRICED, 1, labels


def _tool(facts: _Facts, labels: dict[str, str]) -> _Measurements:
    if facts[names.OUTCOME] != "skipped":  # or each name that a model makes up is a series
        labels |= _some(facts, names.TOOL)
    yield _TOOLS, 1, labels
    if names.RUN_MS in facts and facts[names.OUTCOME] in ("ok", "error", "invalid"):
        yield _TOOL_TIME, facts[names.RUN_MS] / 1000, labels
    if names.COST in facts:
        yield _SPENT, facts[names.COST], labels


def _some(facts: _Facts, *wanted: str) -> dict[str, str]:
    return {name: facts[name] for name in wanted if name in facts}
