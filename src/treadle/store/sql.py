"""The SQL that both databases take, and the values that PostgreSQL treats specially.

Statements are written as for SQLite, in the part of its language that PostgreSQL shares or that
postgres/dialect.py translates. A flag is a bool, and never 0 or 1. All `bytes` are encrypted on
their way to PostgreSQL, so no statement may look into them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol, Self, TypeVar

import msgspec

T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]
_PAGE_BYTES = 4 * 1024 * 1024


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    @property
    def description(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...

    def fetchone(self) -> Any: ...

    def close(self) -> None: ...

    def __iter__(self) -> Iterator[Any]: ...


class Connection(Protocol):
    def execute(self, query: str, values: Values = ..., /) -> Cursor: ...

    def executemany(self, query: str, rows: Iterable[Values], /) -> Cursor: ...

    def rollback(self) -> None: ...


Work = Callable[[Connection], T]


class Secret(str):
    """Text that is content. PostgreSQL gets it encrypted, and can only compare it with another."""


class Listed(str):
    """For `IN (SELECT value FROM json_each(?))`, which takes any number of values as one."""

    items: list[Any]

    def __new__(cls, items: Iterable[Any]) -> Self:
        listed = super().__new__(cls, msgspec.json.encode(items := list(items)).decode())
        listed.items = items
        return listed


def is_postgres(db: Connection) -> bool:
    return hasattr(db, "sealer")


def hidden(db: Connection, text: str) -> str | bytes:
    """For content that is never looked up. Unlike with `Secret`, equal texts do not look equal."""
    return text.encode() if is_postgres(db) else text


def revealed(value: str | bytes) -> str:
    """What was stored as `hidden`."""
    return value if isinstance(value, str) else value.decode()


def page(
    db: Connection, query: str, values: Sequence[Any], large: str, rows: int = 200
) -> list[Any]:
    """The first rows of an ordered query whose last column, called `large`, may be."""
    query = f"{query} LIMIT {rows}"
    if is_postgres(db):  # which sends all that it finds
        before = f"sum(length({large})) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
        sized = f"SELECT *, {before} AS bytes_before FROM ({query}) wanted"
        query = f"SELECT * FROM ({sized}) sized WHERE coalesce(bytes_before, 0) < {_PAGE_BYTES}"
        return [row[:-1] for row in db.execute(query, values)]
    found, size = [], 0
    with closing(db.execute(query, values)) as cursor:
        for row in cursor:
            found.append(row)
            if (size := size + len(row[-1])) >= _PAGE_BYTES:
                break
    return found
