"""The named numbers in a tool's result."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from treadle.knowledge.checks.amounts import AMOUNT, Amount, amount_in, amount_of
from treadle.knowledge.checks.names import Words, name_of, words_of

_SEPARATOR = re.compile(r"""(?<=[\w)\]%'"*]) {0,40}(?:[=:≈]|(?<= )(?:is|was|are|were)\b)[ \t*]*""")
_VALUE = re.compile(rf"""(?:np\.\w+\(|Decimal\(['"]|['"])?{AMOUNT}""")
_NAME = re.compile(r"[\w ()\[\]%$€£°/-]*$")
_RULE = re.compile(r"[|:\s-]+")
_UNIT_KEYS = ("unit", "units", "uom", "currency")
_NAME_KEYS = ("name", "metric", "key", "label", "measure")
_VALUE_KEYS = ("value", "amount", "result")
_MONEY = words_of("amount price total cost balance revenue fee tax subtotal value profit refund")
_LONGEST_LINE, _LONGEST_KEY, _DEEPEST = 4000, 80, 16


class Fact(NamedTuple):
    key: str
    name: Words
    around: Words  # the keys above it, and the labels of its row or line
    amount: Amount


def facts_in(text: str, tool: str) -> Iterator[Fact]:
    """Blocks. A result that is only a number has the name of its tool."""
    return _of_value(text, tool, frozenset(), "", 0)


def _of_value(value: Any, key: str, around: Words, units: str, depth: int) -> Iterator[Fact]:
    if depth > _DEEPEST:
        return
    if isinstance(value, str):
        value = amount_of(value) or _parsed(value)
    match value:
        case Amount():
            yield _fact(key, around, value, units)
        case Decimal() if abs(value.adjusted()) < 400:
            yield _fact(key, around, Amount(value), units)
        case str():
            yield from _of_text(value, around | words_of(key), depth + 1)
        case {"columns": list(columns), "rows": list(rows)}:
            names = [str(each.get("name") if isinstance(each, dict) else each) for each in columns]
            for row in rows:
                cells = dict(zip(names, row, strict=False)) if isinstance(row, list) else row
                yield from _of_value(cells, key, around, units, depth + 1)
            rest = {name: each for name, each in value.items() if name not in ("columns", "rows")}
            yield from _of_record(rest, key, around, units, depth + 1)
        case dict():
            yield from _of_record(value, key, around, units, depth + 1)
        case list():
            for item in value:
                yield from _of_value(item, key, around, units, depth + 1)


def _of_record(
    record: dict[str, Any], key: str, around: Words, units: str, depth: int
) -> Iterator[Fact]:
    texts = {
        name.lower(): value
        for name, value in record.items()
        if isinstance(value, str) and len(value) <= _LONGEST_KEY and not amount_of(value)
    }
    labels = [key, *list(texts.values())[:20]]
    labels += [f"{n} {v}" for n, v in list(record.items())[:20] if _is_label(n, v)]
    around |= words_of(" ".join(labels))
    shared = next((texts[name] for name in _UNIT_KEYS if name in texts), "")
    is_alone = sum(isinstance(value, Decimal) for value in record.values()) == 1
    for name, value in record.items():
        name = name[:_LONGEST_KEY]
        lower = name.lower()
        own = next(filter(None, (texts.get(f"{lower}_{each}") for each in _UNIT_KEYS)), "")
        # A record's unit is not that of its id or its count.
        is_money = "currency" in texts and not _MONEY.isdisjoint(name_of(name).words)
        if lower in _VALUE_KEYS or is_money or (is_alone and "currency" not in texts):
            own = own or shared
        own = own or name_of(key).units or units
        if lower in _VALUE_KEYS and not isinstance(value, dict):
            called = next((texts[each] for each in _NAME_KEYS if each in texts), key)
            yield from _of_value(value, called, around | {lower}, own, depth)
        yield from _of_value(value, name, around, own, depth)


def _is_label(name: str, value: Any) -> bool:
    """A number that says which row this is."""
    last = name.lower().rpartition("_")[2]
    return isinstance(value, Decimal | str) and last in ("id", "year", "month", "quarter", "week")


def _of_text(text: str, around: Words, depth: int) -> Iterator[Fact]:
    heading: list[str] = []
    for line in map(str.strip, text.splitlines()):
        if not isinstance(value := _parsed(line), str):
            yield from _of_value(value, "", around, "", depth)
        elif line.startswith("|"):
            cells = [cell.strip(" *") for cell in line.strip("|").split("|")]
            if heading and not _RULE.fullmatch(line):
                yield from _of_record(
                    dict(zip(heading, cells, strict=False)), "", around, "", depth
                )
            heading = heading or cells
        else:
            heading = []
            yield from _of_line(line[:_LONGEST_LINE], around)


def _of_line(line: str, around: Words) -> Iterator[Fact]:
    start, labels = 0, None
    for separator in _SEPARATOR.finditer(line):
        if separator.start() < start:
            continue
        before = line[max(start, separator.start() - _LONGEST_KEY) : separator.start()]
        start = separator.end()
        if value := _VALUE.match(line, start):
            name = _NAME.search(before.rstrip("'\"*"))
            assert name is not None
            if any(map(str.isalpha, name[0])) and not re.search(r"\d:$", line[:start]):
                if labels is None:  # what the line says before its first number
                    labels = around | words_of(line[: separator.start()][:200])
                yield _fact(name[0].strip(" -"), labels, amount_in(value), "")
            start = value.end()


def _fact(key: str, around: Words, amount: Amount, units: str) -> Fact:
    name = name_of(key[:_LONGEST_KEY])
    return Fact(key, name.words, around, amount._replace(units=amount.units or name.units or units))


def _parsed(text: str) -> Any:
    if text.lstrip()[:1] not in ("{", "["):
        return text
    try:
        return json.loads(text, parse_float=Decimal, parse_int=Decimal)
    except (ValueError, ArithmeticError, RecursionError):
        return text
