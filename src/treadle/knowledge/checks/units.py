"""Units: shares, currencies, things that are counted, and what pint knows."""

import math
import re
import threading
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

SIGNS = {"$": "$", "€": "EUR", "£": "GBP", "¥": "¥", "₹": "INR", "₩": "KRW"}
CODES = frozenset(
    """
    USD EUR GBP JPY CNY CHF CAD AUD NZD SGD HKD INR KRW SEK NOK DKK PLN CZK HUF BRL MXN ZAR
    """.split()  # noqa: SIM905
)
_CURRENCIES = {
    **SIGNS,
    **{code.lower(): code for code in CODES},
    "dollar": "$",
    "dollars": "$",
    "us$": "USD",
    "euro": "EUR",
    "euros": "EUR",
    "yen": "JPY",
}
_MAY_MEAN = {
    "$": {"USD", "CAD", "AUD", "NZD", "SGD", "HKD", "MXN"},
    "¥": {"JPY", "CNY"},
    "cents": {"$", "USD", "EUR", "CAD", "AUD", "NZD"},
}
_SCALES = {"k": 3, "thousand": 3, "mn": 6, "million": 6, "bn": 9, "billion": 9, "trillion": 12}
_MONEY_SCALES = {**_SCALES, "m": 6, "b": 9}
# What people mean by these is not what pint does, for which Mb is a megabarn.
_SPELLINGS = {
    **dict.fromkeys(("C", "°C", "celsius", "Celsius"), "degC"),
    **dict.fromkeys(("F", "°F", "fahrenheit", "Fahrenheit"), "degF"),
    "KB": "kB",
    "Kb": "kbit",
    "Mb": "Mbit",
    "Gb": "Gbit",
    "kph": "km/h",
    "°": "degree",
    "kb": "kB",
    "mb": "MB",
    "gb": "GB",
    "tb": "TB",
    "hrs": "hour",
}
_COUNTED = frozenset(("unit", "units", "point", "points", "pt", "pts", "pcs", "pc", "cases"))
_FACTOR = re.compile(r"([*/·]?) ?([A-Za-zµμΩ_]{1,24})(?:(?:\^|\*\*)?(-?[1-4]))? ?")
_POWERS = str.maketrans("²³⁻¹", "23-1")
_LONGEST = 40
_registry_lock = threading.Lock()


class Unit(NamedTuple):
    """`factor` and `offset` lead to the base unit of `of`."""

    kind: Literal["none", "counted", "share", "money", "physical"]
    of: str = ""
    factor: Decimal = Decimal(1)
    offset: Decimal = Decimal(0)

    @property
    def is_plain(self) -> bool:
        return self.kind in ("none", "counted")

    def measures_as(self, other: "Unit") -> bool:
        return self.kind == other.kind and (
            self.of == other.of
            or other.of in _MAY_MEAN.get(self.of, ())
            or self.of in _MAY_MEAN.get(other.of, ())
        )


@lru_cache(1024)
def unit_of(text: str) -> Unit:
    """Blocks. What is no known unit is taken for a thing that is counted, such as "orders"."""
    words = re.sub(f"([{''.join(SIGNS)}])", r"\1 ", text[:_LONGEST]).split()
    money = [_CURRENCIES[word.lower()] for word in words if word.lower() in _CURRENCIES]
    scales = _MONEY_SCALES if money else _SCALES
    power, rest = 0, []
    for word in words:
        lower = word.lower()
        if (key := lower if lower in scales else lower.removesuffix("s")) in scales and (
            money or word not in ("K", "ks")
        ):
            power += scales[key]
        elif lower not in _CURRENCIES and lower != "of":
            rest.append(word)
    # Dollars an hour are no dollars.
    unit = Unit("money", " ".join([money[-1], *rest])) if money else _unscaled(" ".join(rest))
    return unit._replace(factor=unit.factor.scaleb(power))


def _unscaled(text: str) -> Unit:
    if not text:
        return Unit("none")
    if text.lower() in ("%", "percent", "per cent", "pct", "percentage"):
        return Unit("share", factor=Decimal("0.01"))
    if text.lower() in ("fraction", "ratio"):
        return Unit("share")
    if text.lower() in ("cent", "cents"):
        return Unit("money", "cents", Decimal("0.01"))
    known = None if text in _COUNTED else _physical(_SPELLINGS.get(text, text))
    return known or Unit("counted", text.casefold().removesuffix("s"))


def _physical(text: str) -> Unit | None:
    """pint evaluates expressions, so it is only ever given single words."""
    text = text.translate(_POWERS).replace(" per ", "/").replace(" /", "/")
    factors = list(_FACTOR.finditer(text))
    if len(factors) > 4 or "".join(each[0] for each in factors) != text:
        return None
    import pint

    with _registry_lock:
        registry = _registry()
        try:
            unit = math.prod(
                (
                    registry.Unit(registry.get_name(_SPELLINGS.get(word, word)))
                    ** (int(power or 1) * (-1 if sign == "/" else 1))
                    for sign, word, power in (each.groups() for each in factors)
                ),
                start=registry.Unit(""),
            )
            zero, one, two = (registry.Quantity(n, unit).to_root_units() for n in (0.0, 1.0, 2.0))
        except (pint.PintError, ValueError, ArithmeticError, AssertionError):
            return None
        base = str(sorted(one.unit_items()))
    step = one.magnitude - zero.magnitude
    if base == "[]" or not step or not math.isclose(two.magnitude - one.magnitude, step):
        return None  # a constant, or on a scale like the decibel's
    return Unit("physical", base, Decimal(f"{step:.12g}"), Decimal(f"{zero.magnitude:.12g}"))


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()
