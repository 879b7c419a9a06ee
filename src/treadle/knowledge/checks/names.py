"""The words of a name, and the unit that it may end in."""

import re
from functools import lru_cache
from typing import NamedTuple

from treadle.knowledge.checks.units import CODES, SIGNS

Words = frozenset[str]
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(rf"[^\W_]+|[%{''.join(SIGNS)}]")
_FILLERS = frozenset(("the", "of", "for", "in", "at", "get"))
_SYNONYMS = {
    **dict.fromkeys(("avg", "average"), "mean"),
    **dict.fromkeys(("num", "number", "cnt"), "count"),
    "maximum": "max",
    "minimum": "min",
    "sum": "total",
    "qty": "quantity",
    "temp": "temperature",
}
# Not "min", which as often is the least.
_SUFFIXES = {
    **{
        word: word
        for word in """
        ns ms s sec secs seconds milliseconds minutes h hours days mm cm m km meters metres miles
        ft g kg lb lbs bytes kb mb gb tb mph kph deg degrees celsius fahrenheit pct percent
        percentage % cents
        """.split()  # noqa: SIM905
    },
    **{word: word for word in (*SIGNS, *map(str.lower, CODES))},
    "kib": "KiB",
    "mib": "MiB",
    "gib": "GiB",
    "hz": "Hz",
    "kwh": "kWh",
    "kw": "kW",
    "kmh": "km/h",
    "mps": "m/s",
    "nt": "nT",
    "degc": "degC",
    "degf": "degF",
}
_OF_TEMPERATURE = {"c": "degC", "f": "degF", "k": "K"}
_NOT_BEFORE_A_UNIT = frozenset(("per", "7", "30", "90", "last"))


class Name(NamedTuple):
    words: Words
    units: str = ""


def words_of(text: str) -> Words:
    """Not core.words.stems, for which "rate" is "rating", and "plan A" is "plan"."""
    return frozenset(_plain(word) for word in _split(text) if word not in _FILLERS)


@lru_cache(4096)
def name_of(key: str) -> Name:
    parts, units = _split(key), []
    if len(parts) > 1 and parts[-1] in _OF_TEMPERATURE and "temperature" in words_of(key):
        units.append(_OF_TEMPERATURE[parts.pop()])
    elif len(parts) > 2 and parts[-2] in ("km", "m") and parts[-1] in ("s", "h"):
        parts, units = parts[:-2], ["/".join(parts[-2:])]
    elif len(parts) > 1 and parts[-1] in _SUFFIXES and parts[-2] not in _NOT_BEFORE_A_UNIT:
        units.append(_SUFFIXES[parts.pop()])
    if len(parts) > 1 and parts[-1] in ("thousands", "millions", "billions"):
        units.append(parts.pop())
    return Name(words_of(" ".join(parts)), " ".join(units))


def _split(text: str) -> list[str]:
    return _WORD.findall(_HUMP.sub(" ", text).casefold())


def _plain(word: str) -> str:
    if len(word) > 3 and word.endswith("s") and not word.endswith("ss"):
        word = word[:-3] + "y" if word.endswith("ies") else word[:-1]
    return _SYNONYMS.get(word, word)
