"""The tally and a few gauges, as Prometheus reads them. Imported at the first scrape."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from treadle.core.tally import Instrument, Series
from treadle.runtime.engine import Engine
from treadle.telemetry.metrics import INSTRUMENTS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_UNITS = {"s": "_seconds", "USD": "_usd"}
_Rows = list[tuple[Iterable[tuple[str, str]], Series]]


class Scrape(Collector):
    """Made on the event loop, as a copy, so that `text` can run in a thread."""

    def __init__(self, engine: Engine) -> None:
        self._rows: dict[Instrument, _Rows] = {
            instrument: [
                (labels, Series(series.counts.copy(), series.total))
                for labels, series in engine.tally.series.get(instrument, {}).items()
            ]
            for instrument in INSTRUMENTS
        }
        self._open_turns = engine.runtime.open_turns
        self._agents = Counter(dict.fromkeys(("initializing", "running", "stopped", "error"), 0))
        self._agents.update(slot.status for slot in engine.registry.listed())

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        for instrument, rows in self._rows.items():
            yield _family(instrument, rows)
        about = "Turns that are queued, running or waiting."
        yield GaugeMetricFamily("treadle_open_turns", about, self._open_turns)
        agents = GaugeMetricFamily("treadle_agents", "Agents.", labels=["status"])
        for status, count in self._agents.items():
            agents.add_metric([status], count)
        yield agents


def _family(instrument: Instrument, rows: _Rows) -> Metric:
    name = instrument.name.replace(".", "_") + _UNITS.get(instrument.unit, "")
    family = Metric(name, instrument.about, "histogram" if instrument.bounds else "counter")
    bounds = [*map(floatToGoString, instrument.bounds), "+Inf"]
    for pairs, series in rows:
        labels = {_label(key): value for key, value in pairs}
        if not instrument.bounds:
            family.add_sample(f"{name}_total", labels, series.total)
            continue
        for bound, count in zip(bounds, accumulate(series.counts), strict=True):
            family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{name}_count", labels, sum(series.counts))
        family.add_sample(f"{name}_sum", labels, series.total)
    return family


def _label(key: str) -> str:
    """An agent's tag may have any name, and Prometheus reserves some."""
    name = re.sub(r"\W", "_", key, flags=re.ASCII)
    return name if name[:1].isalpha() and name not in ("le", "quantile") else f"tag_{name}"
