"""Ranking and grouping the rows of a value in shared memory. Everything here blocks."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

import msgspec

from treadle.core.tool import ToolError

MOST_ROWS = 1_000
Row = dict[str, Any]
_FUNCTIONS: dict[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "avg": fmean,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Aggregate:
    function: Literal["count", "sum", "avg", "min", "max"]
    column: str = ""


def top(data: bytes, n: int, column: str, is_descending: bool) -> Row:
    """Numbers come before texts, and rows with neither come last."""
    rows = _rows(data, [column])
    numbers = [(number, row) for row in rows if (number := _number(row.get(column))) is not None]
    others = [row for row in rows if _number(row.get(column)) is None]
    texts = [row for row in others if isinstance(row.get(column), str)]
    ranked = [row for _, row in sorted(numbers, key=lambda pair: pair[0], reverse=is_descending)]
    ranked += sorted(texts, key=lambda row: row[column], reverse=is_descending)
    ranked += [row for row in others if not isinstance(row.get(column), str)]
    return {"total_rows": len(rows), "rows": ranked[:n]}


def grouped(data: bytes, columns: Sequence[str], aggregates: Sequence[Aggregate]) -> Row:
    """The largest groups first. As in SQL, an aggregate leaves nulls out."""
    wanted = [a for a in aggregates if a.function != "count" or a.column not in ("", "*")]
    groups: dict[str, list[Row]] = {}
    for row in _rows(data, [*columns, *(each.column for each in wanted)]):
        groups.setdefault(json.dumps([row.get(each) for each in columns]), []).append(row)
    results = [
        {each: rows[0].get(each) for each in columns}
        | {"count_rows" if "count" in columns else "count": len(rows)}
        | {f"{each.function}_{each.column}": _aggregate(each, rows) for each in wanted}
        for rows in sorted(groups.values(), key=len, reverse=True)[:MOST_ROWS]
    ]
    return {"total_groups": len(groups), "groups": results}


def _aggregate(aggregate: Aggregate, rows: Sequence[Row]) -> float | None:
    cells = [cell for row in rows if (cell := row.get(aggregate.column)) is not None]
    if aggregate.function == "count":
        return len(cells)
    numbers = [number for cell in cells if (number := _number(cell)) is not None]
    if len(numbers) < len(cells):
        raise ToolError(f'invalid_data: not every "{aggregate.column}" is a number.')
    try:
        return _FUNCTIONS[aggregate.function](numbers) if numbers else None
    except OverflowError:
        raise ToolError(f'invalid_data: the numbers in "{aggregate.column}" are too big.') from None


def _number(cell: Any) -> float | None:
    """Also one that is written as text, as in rows that came from CSV."""
    if isinstance(cell, str):
        with suppress(ValueError):
            return number if math.isfinite(number := float(cell)) else None
    return cell if isinstance(cell, int | float) and not isinstance(cell, bool) else None


def _rows(data: bytes, columns: Sequence[str]) -> list[Row]:
    try:
        value = msgspec.json.decode(data)
        if isinstance(value, dict):  # such as {"rows": [...]}
            (value,) = (each for each in value.values() if isinstance(each, list))
        rows = msgspec.convert(value, list[Row])
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise ToolError("invalid_data: the value is no JSON list of objects.") from None
    known = {name: None for row in rows for name in row}
    if rows and (missing := [each for each in columns if each not in known]):
        names = ", ".join(list(known)[:50])[:2_000]
        raise ToolError(f'not_found: no row has "{missing[0][:100]}". The columns are: {names}.')
    return rows
