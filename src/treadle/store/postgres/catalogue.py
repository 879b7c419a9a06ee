"""The store's tables as PostgreSQL describes them, and reading all of one. It blocks."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from treadle.store.sql import Connection, Values

_COLUMNS = """
    SELECT c.relname::text, a.attname::text, format_type(a.atttypid, NULL),
        a.attgenerated <> '', a.attidentity <> ''
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
    WHERE c.relnamespace = current_schema()::regnamespace AND c.relkind = 'r'
        AND a.attnum > 0 AND NOT a.attisdropped AND EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = c.oid AND atttypid = 'plain'::regtype
            UNION ALL SELECT FROM pg_policy WHERE polrelid = c.oid AND polname = 'own_rows'
        )
    ORDER BY c.oid, a.attnum
"""
_cursor_numbers = count()


class Column(NamedTuple):
    type: str
    is_generated: bool
    is_identity: bool


def tables_in(db: Connection) -> dict[str, dict[str, Column]]:
    """Ours have a `plain` column or our policy. That leaves out another program's, and data_key."""
    tables: dict[str, dict[str, Column]] = {}
    for table, name, *facts in db.execute(_COLUMNS):
        tables.setdefault(table, {})[name] = Column(*facts)
    return tables


def streamed(db: Connection, query: str, values: Values = (), rows: int = 100) -> Iterator[Any]:
    """Inside a transaction. Only so many `rows` are in memory at once."""
    name = f"rows_{next(_cursor_numbers)}"
    db.execute(f"DECLARE {name} NO SCROLL CURSOR FOR {query}", values)
    while True:
        yield from (fetched := db.execute(f"FETCH {rows} FROM {name}").fetchall())
        if len(fetched) < rows:
            break
    db.execute(f"CLOSE {name}")
