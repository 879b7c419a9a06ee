"""Running totals, in plain dictionaries: counting needs no library until someone asks to see."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass

Labels = Mapping[str, str]
_MAX_SERIES = 2_000  # of one instrument, as OpenTelemetry specifies
_OVERFLOW = (("otel.metric.overflow", "true"),)


@dataclass(frozen=True, eq=False)
class Instrument:
    name: str
    unit: str
    about: str
    bounds: tuple[float, ...] = ()  # a histogram's. A counter has none.


@dataclass(slots=True)
class Series:
    counts: list[int]  # up to each bound, and beyond the last
    total: float = 0


class Tally:
    def __init__(self) -> None:
        self.series: dict[Instrument, dict[tuple[tuple[str, str], ...], Series]] = {}

    def add(self, instrument: Instrument, value: float, labels: Labels) -> None:
        known, key = self.series.setdefault(instrument, {}), tuple(sorted(labels.items()))
        if (series := known.get(key)) is None:
            fresh = Series([0] * (len(instrument.bounds) + 1))
            series = known.setdefault(key if len(known) < _MAX_SERIES else _OVERFLOW, fresh)
        series.counts[bisect_left(instrument.bounds, value)] += 1
        series.total += value
