"""From the store's SQL to PostgreSQL's. What the two cannot share is written for each."""

import re
from functools import lru_cache
from typing import NamedTuple

_LITERAL = re.compile(r"('[^']*')")
_PARAMETER = re.compile(r"\?(\d*)|(?<![:\w]):([a-z_]+)")
_RULES = tuple(
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in (
        (r"^BEGIN$", "BEGIN ISOLATION LEVEL REPEATABLE READ"),
        (r"NOT IN \(SELECT value FROM json_each\((\$\d+)\)\)", r"<> ALL(\1)"),
        (r"IN \(SELECT value FROM json_each\((\$\d+)\)\)", r"= ANY(\1)"),
        (r"json_group_array\((\w+)\)", r"coalesce(json_agg(\1), '[]')::text"),
        (r"rowid IN \(SELECT rowid FROM", "ctid IN (SELECT ctid FROM"),
        (r"VALUES \(NULL\b", "VALUES (DEFAULT"),
        (r"CROSS JOIN (?=\w+( \w+)?\s+(ON|USING)\b)", "JOIN "),  # which fixes SQLite's order
        (r" INDEXED BY \w+", ""),
        # Under row-level security no index serves a shift, so those tables have it as a column.
        (r"\bid >> 32", "id_session"),
        (r"\buser\b", '"user"'),
    )
)
_UPSERT = re.compile(r"(INSERT INTO (\w+).*ON CONFLICT) DO UPDATE", re.DOTALL)


class Statement(NamedTuple):
    text: str
    names: tuple[str, ...]  # of its parameters, if they have any


@lru_cache(4_096)
def translated(query: str) -> Statement:
    names: list[str] = []
    highest = 0

    def numbered(found: re.Match[str]) -> str:
        nonlocal highest
        if name := found[2]:
            names.extend([name] * (name not in names))
            return f"${names.index(name) + 1}"
        number = int(found[1] or highest + 1)
        highest = max(highest, number)
        return f"${number}"

    parts = _LITERAL.split(query)
    for at in range(0, len(parts), 2):
        parts[at] = _PARAMETER.sub(numbered, parts[at])
        for rule, replacement in _RULES:
            parts[at] = rule.sub(replacement, parts[at])
    text = _UPSERT.sub(r"\1 ON CONSTRAINT \2_pkey DO UPDATE", "".join(parts))
    return Statement(text, tuple(names))
