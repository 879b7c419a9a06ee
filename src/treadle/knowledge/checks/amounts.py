"""Reading numbers with their units, and comparing two of them."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

from treadle.core.words import STOP_WORDS
from treadle.knowledge.checks.units import CODES, SIGNS, Unit, unit_of

Agreement = Literal["same", "different", "unclear"]
_SIGNS = "".join(SIGNS)
AMOUNT = (
    rf"(?P<minus>[-+\u2212]?)(?P<money>[{_SIGNS}]|US\$|(?:{'|'.join(sorted(CODES))}) )? ?"
    r"(?P<digits>[-\u2212]?(?>[1-9]\d{0,2}(?:,\d{3}){1,9}(?:\.\d{1,30})?|\d{1,30}(?:\.\d{1,30})?"
    r"|\.\d{1,30})(?:[eE][-+]?\d{1,3})?+)"
    # No part of a date, a time, a version, a range, a sum, a hash, or of "1 200" or "12,5".
    r"(?!\d|[.,:_]\d| ?[-\u2013+*/^x\u00d7] ?\d| to \d| \d{3}\b|[A-Za-z]+\d\w)"
    rf"(?P<units>(?: ?(?:thousand|million|billion|trillion|bn)\b)?"
    rf"(?: ?(?:%|[{_SIGNS}]|(?:°|[^\W\d_])(?:[\w/·°]|\^-?\d){{0,24}}+(?! ?[=:])))?)"
)
_AMOUNT = re.compile(AMOUNT)
_NO_UNITS = STOP_WORDS - {"s", "t", "us"}
_MOST_ROUNDED = Decimal("0.1")  # 0 is no way to say 0.4
_NOISE = Decimal("1e-10")  # of floats, and of pint's factors
_USUAL = """
    ns us ms s min h day week year mm cm m km inch ft mi g kg lb K degC degF B kB MB GB KiB MiB GiB
    bit m/s km/h mph degree radian L gallon J kWh
""".split()  # noqa: SIM905


class Amount(NamedTuple):
    number: Decimal  # with the digits that were written
    units: str = ""

    def __str__(self) -> str:
        return f"{self.number} {self.units}".rstrip()


def amount_in(found: re.Match[str]) -> Amount:
    number = Decimal(found["digits"].replace(",", "").replace("\u2212", "-"))
    words = [(found["money"] or "").strip(), *found["units"].split()]
    if words[-1] in _NO_UNITS and found.string[found.end() :].strip(" .,;"):
        words.pop()
    if found["money"] and len(words) > 1 and unit_of(f"$ {words[-1]}").of == f"$ {words[-1]}":
        words.pop()  # "$5 each"
    is_negative = found["minus"] in ("-", "\u2212")
    return Amount(number.copy_negate() if is_negative else number, " ".join(filter(None, words)))


def amount_of(text: str) -> Amount | None:
    """If that is all that the text holds."""
    found = _AMOUNT.fullmatch(text.strip()) if len(text) < 100 else None
    return amount_in(found) if found else None


def is_amount(text: str) -> bool:
    return len(text) < 100 and bool(_AMOUNT.fullmatch(text.strip()))


def is_stated(number: Decimal, text: str) -> bool:
    """Whether the text has those digits, however it rounds, scales or signs them."""
    for found in re.finditer(r"\d{1,30}(?:,\d{3}){0,9}(?:\.\d{1,30})?", text):
        shown = Decimal(found[0].replace(",", ""))
        scaled = abs(number).scaleb(shown.adjusted() - number.adjusted())
        near = min(_half_step(shown), shown * _MOST_ROUNDED)
        if any(abs(each - shown) <= near for each in (scaled, scaled / 10)):
            return True
    return False


def compare(
    claimed: Amount, found: Amount, tolerance: float, *, is_quick: bool = False
) -> Agreement:
    """Blocks. "unclear" is what could be called neither without a guess, or not quickly."""
    ours, theirs, share = unit_of(claimed.units), unit_of(found.units), Decimal(str(tolerance))

    def read_as(ours: Unit, theirs: Unit) -> Agreement:
        return _compare(claimed.number, ours, found.number, theirs, share)

    if ours.measures_as(theirs):
        return read_as(ours, theirs)
    if "none" not in (ours.kind, theirs.kind):
        return "unclear"
    # One side names no unit. It is given the other's, but is not accused if another would fit.
    named, bare = (theirs, ours) if ours.kind == "none" else (ours, theirs)

    def guessing(unit: Unit) -> Agreement:
        unit = unit._replace(factor=unit.factor * bare.factor)
        return read_as(unit, theirs) if bare is ours else read_as(ours, unit)

    whole = named._replace(factor=Decimal(1))
    likely = {"share": [named, whole], "physical": [named]}.get(named.kind, [whole])
    if named.of == "cents":
        likely = [named]
    agreements = set(map(guessing, likely))
    if "same" in agreements:
        return "same"
    if is_quick or "unclear" in agreements or "same" in map(guessing, _others(named)):
        return "unclear"
    return "different"


def _others(unit: Unit) -> Iterator[Unit]:
    powers = (-9, -6, -3, -2, 0, 2, 3, 6, 9)
    yield from (unit._replace(factor=unit.factor.scaleb(power)) for power in powers)
    if unit.kind == "physical":
        yield from filter(unit.measures_as, map(unit_of, _USUAL))


def _compare(
    claimed: Decimal, ours: Unit, number: Decimal, theirs: Unit, share: Decimal
) -> Agreement:
    found = (number * theirs.factor + theirs.offset - ours.offset) / ours.factor
    gap, size = abs(claimed - found), abs(found)
    is_whole = claimed == claimed.to_integral_value() and found == found.to_integral_value()
    allowed = min(_half_step(claimed), size * _MOST_ROUNDED)
    # Counts and years have no tolerance.
    if not (ours.is_plain and ours.factor == theirs.factor == 1 and is_whole):
        allowed = max(size * share, allowed) + (size + ours.offset / ours.factor) * _NOISE
    if gap <= allowed:
        return "same"
    # 1,200 may be 1,234 rounded, and 12.34 may be what a tool rounded to 12.3.
    coarse = _half_step(claimed)
    if claimed.as_tuple().exponent == 0:
        coarse = max(coarse, min(_half_step(claimed.normalize()), size * _MOST_ROUNDED))
    blur = _half_step(number) * theirs.factor / ours.factor
    return "unclear" if gap <= max(coarse, blur) else "different"


def _half_step(number: Decimal) -> Decimal:
    return Decimal(5).scaleb(int(number.as_tuple().exponent) - 1)
