"""The instruments, fed from spans whether or not those are sampled."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.metrics import Histogram
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import Resource

from treadle import __version__
from treadle.telemetry import names
from treadle.telemetry.spans import Span

_SECONDS = [0.01 * 2**power for power in range(17)]  # up to 11 minutes
_TOKENS = [float(4**power) for power in range(14)]
_OF_A_MODEL = (names.OPERATION, names.PROVIDER, names.MODEL, names.PURPOSE, names.ERROR_TYPE)
_Facts = Mapping[str, Any]


class Metrics:
    """Every reader sees the same instruments."""

    def __init__(self, resource: Resource, readers: Sequence[MetricReader]) -> None:
        self.provider = MeterProvider(
            readers, resource, exemplar_filter=AlwaysOffExemplarFilter(), shutdown_on_exit=False
        )
        meter = self.provider.get_meter("treadle", __version__)

        def histogram(name: str, about: str, unit: str = "s") -> Histogram:
            bounds = _SECONDS if unit == "s" else _TOKENS
            return meter.create_histogram(
                name, unit, about, explicit_bucket_boundaries_advisory=bounds
            )

        self._tokens = histogram(names.TOKEN_USAGE, "Tokens of a model call.", "{token}")
        self._model_time = histogram(names.OPERATION_DURATION, "One try of a model call.")
        self._first_text = histogram(names.TIME_TO_FIRST_CHUNK, "Until a streamed reply's text.")
        self._turn_time = histogram(names.TURN_DURATION, "A turn, with its waits.")
        self._tool_time = histogram(names.TOOL_DURATION, "A tool's run, without its approval.")
        self._turns = meter.create_counter(names.TURNS, "{turn}", "Turns that ended.")
        self._tools = meter.create_counter(names.TOOL_CALLS, "{call}", "Tool calls that ended.")
        self._spent = meter.create_counter(names.SPENT, "USD", "What priced calls cost.")
        self._unpriced = meter.create_counter(
            names.UNPRICED_CALLS, "{call}", "Model calls whose price is unknown."
        )

    def record(self, spans: Sequence[Span], tags: Mapping[str, str]) -> None:
        for span in spans:
            facts: _Facts = span.attributes
            labels = {**tags, **_some(facts, names.AGENT, names.OUTCOME)}
            match span.kind:
                case "turn":
                    labels |= _some(facts, names.ERROR_TYPE)
                    self._turns.add(1, labels)
                    self._turn_time.record(span.end - span.start, labels)
                case "model":
                    self._model(facts, span.end - span.start, labels | _some(facts, *_OF_A_MODEL))
                case "tool":
                    self._tool(facts, labels)

    def _model(self, facts: _Facts, seconds: float, labels: dict[str, Any]) -> None:
        self._model_time.record(seconds, labels)
        for kind, name in (("input", names.INPUT_TOKENS), ("output", names.OUTPUT_TOKENS)):
            if name in facts:
                self._tokens.record(facts[name], labels | {names.TOKEN_TYPE: kind})
        if names.FIRST_TEXT_MS in facts:
            self._first_text.record(facts[names.FIRST_TEXT_MS] / 1000, labels)
        if names.COST in facts:
            self._spent.add(facts[names.COST], labels)
        if names.UNPRICED in facts:
            self._unpriced.add(1, labels)

    def _tool(self, facts: _Facts, labels: dict[str, Any]) -> None:
        if facts[names.OUTCOME] != "skipped":  # or each name that a model makes up is a series
            labels |= _some(facts, names.TOOL)
        self._tools.add(1, labels)
        if names.RUN_MS in facts and facts[names.OUTCOME] in ("ok", "error", "invalid"):
            self._tool_time.record(facts[names.RUN_MS] / 1000, labels)
        if names.COST in facts:
            self._spent.add(facts[names.COST], labels)


def _some(facts: _Facts, *wanted: str) -> dict[str, Any]:
    return {name: facts[name] for name in wanted if name in facts}
