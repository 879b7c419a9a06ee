"""When a schedule's slots are. Pure: instants are Unix seconds, and nothing here reads a clock."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from msgspec import Struct

from treadle.spec.problems import did_you_mean

_DESCRIPTORS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_UNITS = {"h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,3})?)([hms])")
_LONGEST_INTERVAL = 366 * 86_400
_ANY_DAY = datetime(2000, 1, 1)
_MINUTES_A_DAY = 24 * 60
_CALENDAR_YEARS = 28  # after which the weekdays fall on the same dates


class Every(Struct, frozen=True):
    """Counts elapsed time, from when the schedule began."""

    seconds: int

    def after(self, instant: float) -> int:
        return math.ceil(instant) + self.seconds

    def latest(self, slot: int, now: float) -> int:
        return slot + int(now - slot) // self.seconds * self.seconds

    def shortest_gap(self) -> int:
        return self.seconds


class Cron(Struct, frozen=True):
    """cronsim only matches wall times here: given a zone, it can answer with a past instant."""

    fields: str
    zone: tzinfo
    is_hourly: bool  # it names all 24 hours, so it is about elapsed time and not a time of day

    def after(self, instant: float) -> int:
        wall = datetime.fromtimestamp(math.floor(instant), self.zone).replace(tzinfo=None)
        shown = self._instants(wall)
        # While the clock has yet to go back, wall times that have passed will come again.
        start, found = wall - timedelta(seconds=shown[-1] - shown[0]), list[int]()
        for match in CronSim(self.fields, start):
            slots = self._instants(match) if self.is_hourly else [self._first_at(match)]
            found += [slot for slot in slots if slot > instant]
            if slots and slots[0] > instant:
                break
        return min(found)

    def latest(self, slot: int, now: float) -> int:
        """The last slot up to `now`, given one that is. By halving, as years may lie between."""
        low, high = slot, math.floor(now)
        while (following := self.after(low)) <= high:
            middle = (following + high) // 2
            if (later := self.after(middle)) <= high:
                low = later
            else:
                low, high = following, middle
        return low

    def shortest_gap(self) -> int:
        """On a clock that never changes."""
        matches = islice(CronSim(self.fields, _ANY_DAY), _MINUTES_A_DAY + 1)
        walls = takewhile(lambda wall: wall.year < _ANY_DAY.year + _CALENDAR_YEARS, matches)
        gaps = (int((b - a).total_seconds()) for a, b in pairwise(walls))
        return min(gaps, default=_LONGEST_INTERVAL)

    def _instants(self, wall: datetime) -> list[int]:
        """At which the clock shows it: none in a skipped hour, and two in a repeated one."""
        first, second = (int(wall.replace(tzinfo=self.zone, fold=n).timestamp()) for n in (0, 1))
        return [] if first > second else sorted({first, second})

    def _first_at(self, wall: datetime) -> int:
        while not (instants := self._instants(wall)):
            wall += timedelta(minutes=1)
        return instants[0]


Timetable = Every | Cron


@lru_cache(256)
def timetable(cron: str, zone: str = "UTC") -> Timetable:
    """Raises ValueError, whose words follow the key's name."""
    words = cron.lower().split()
    if words[:1] == ["@every"]:
        return Every(_interval("".join(words[1:])))
    if (text := " ".join(words)).startswith("@"):
        if text not in _DESCRIPTORS:
            known = ", ".join([*_DESCRIPTORS, "@every 10m"])
            raise ValueError(f"is no known descriptor. Use one of: {known}")
        words = _DESCRIPTORS[text].split()
    if len(words) != 5:  # cronsim would take a sixth for seconds
        raise ValueError(
            f"needs five fields (minute, hour, day, month, weekday), not {len(words)}. "
            'For example "0 9 * * mon-fri", "@daily" or "@every 30s"'
        )
    fields = " ".join("*" if word == "?" else word for word in words)
    try:
        next(matches := CronSim(fields, _ANY_DAY))
    except CronSimError as error:
        raise ValueError(
            f"has a {str(error).lower()}. The fields are minute 0-59, hour 0-23, "
            "a day that the month has, month 1-12 and weekday 0-7"
        ) from None
    except StopIteration:
        raise ValueError("names a day that never comes. Check its day and weekday") from None
    return Cron(fields, zone_named(zone), len(matches.hours) == 24)


def zone_named(name: str) -> tzinfo:
    """Raises ValueError, whose words follow the key's name."""
    if name == "UTC":
        return UTC
    try:
        if name != "localtime":  # a file beside the zones, which differs between machines
            return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        pass
    hint = did_you_mean(name, available_timezones() - {"localtime"})
    known = f" ({hint.strip()})" if hint else ", such as Europe/Berlin or UTC"
    raise ValueError(f"is not the name of an IANA time zone{known}")


def slots_from(table: Timetable, slot: int) -> Iterator[int]:
    while True:
        yield slot
        slot = table.after(slot)


def _interval(text: str) -> int:
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _AMOUNT.findall(text))
    is_whole = math.isclose(seconds, round(seconds), abs_tol=1e-6, rel_tol=0)
    if _AMOUNT.sub("", text) or not (is_whole and 1 <= seconds <= _LONGEST_INTERVAL):
        raise ValueError(
            "needs whole seconds, from 1s to a year, after @every. Write them as 90s, 10m or 1h30m"
        )
    return round(seconds)
