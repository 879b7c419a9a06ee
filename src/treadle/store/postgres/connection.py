"""One connection, which takes the store's SQL and values. Everything here blocks."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.adapt import Dumper
from psycopg.types.numeric import Int8BinaryDumper
from psycopg.types.string import StrBinaryDumper

from treadle.store.postgres.address import Address
from treadle.store.postgres.dialect import translated
from treadle.store.postgres.sealing import Sealer
from treadle.store.sql import Listed, Secret, Values

STATEMENT_SECONDS = 30
_ESCAPED = re.compile("\x01([\x01\x02])")


class Plain(bytes):
    """Sent as it is."""


class _Array(str):
    """An array's literal, whose type the statement decides."""


class _ArrayDumper(Dumper):
    def dump(self, obj: Any) -> bytes:
        return str.encode(obj)


@dataclass
class Rows:
    _rows: list[Any]
    rowcount: int
    description: Any = None

    def fetchall(self) -> list[Any]:
        return self._rows

    def fetchone(self) -> Any:
        return self._rows[0] if self._rows else None

    def close(self) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)


def connect(address: Address, **settings: object) -> psycopg.Connection[Any]:
    raw = psycopg.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **address.parameters)
    try:
        raw.execute(*address.setup(**settings))
    except BaseException:
        raw.close()
        raise
    return raw


class PostgresConnection:
    def __init__(self, address: Address, sealer: Sealer) -> None:
        self.raw = connect(address, statement_timeout=STATEMENT_SECONDS * 1000)
        self.sealer, self._scope = sealer, ""
        # Whatever its size, a value has one type, and so a statement one plan.
        for kind, dumper in (
            (int, Int8BinaryDumper),
            (str, StrBinaryDumper),
            (_Array, _ArrayDumper),
        ):
            self.raw.adapters.register_dumper(kind, dumper)

    def act_for(self, user: str | None) -> None:
        """Outside any transaction."""
        if (scope := scope_of(user)) != self._scope:
            self.raw.execute("SELECT set_config('treadle.user', $1, false)", [scope])
            self._scope = scope

    def execute(self, query: str, values: Values = (), /) -> Rows:
        text, names = translated(query)
        cursor = self.raw.execute(text, self._sent(values, names), binary=True)
        if cursor.rownumber is None:
            return Rows([], cursor.rowcount)
        rows = [tuple(map(self._received, row)) for row in cursor.fetchall()]
        return Rows(rows, cursor.rowcount, _Columns(cursor))

    def executemany(self, query: str, rows: Iterable[Values], /) -> Rows:
        text, names = translated(query)
        if not (sent := [self._sent(values, names) for values in rows]):
            return Rows([], 0)
        with self.raw.cursor() as cursor:
            cursor.executemany(text, sent)
            return Rows([], cursor.rowcount)

    def rollback(self) -> None:
        self.raw.rollback()

    def _sent(self, values: Values, names: tuple[str, ...]) -> list[Any]:
        given = [values[name] for name in names] if isinstance(values, Mapping) else values
        return [self._sendable(value) for value in given]

    def _sendable(self, value: Any) -> Any:
        if isinstance(value, Plain):
            return bytes(value)
        if isinstance(value, bytes | Secret):
            return self.sealer.seal(value)
        if isinstance(value, Listed):
            items = (
                escaped(str(each)).replace("\\", "\\\\").replace('"', '\\"') for each in value.items
            )
            return _Array("{" + ",".join(f'"{each}"' for each in items) + "}")
        return escaped(value) if isinstance(value, str) else value

    def _received(self, value: Any) -> Any:
        kind = type(value)
        if kind is str and "\x01" in value:
            return _ESCAPED.sub(lambda found: chr(ord(found[1]) - 1), value)
        if kind is bytes:
            return self.sealer.unseal(value)
        return int(value) if kind is Decimal else value  # a sum of whole numbers


class _Columns:
    """Worked out only if it is asked for."""

    def __init__(self, cursor: psycopg.Cursor[Any]) -> None:
        self._cursor = cursor

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cursor.description or ())


def scope_of(user: str | None) -> str:
    """As the policies read it."""
    return "*" if user is None else f"={user}"


def escaped(text: str) -> str:
    """PostgreSQL's text holds no NUL. This keeps the order of texts."""
    return str.replace(text, "\x01", "\x01\x02").replace("\0", "\x01\x01")
