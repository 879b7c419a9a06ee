"""Reading and erasing rows that may be large, a bounded number at a time."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from treadle.store.connection import Connection
from treadle.store.database import Database

_PAGE_ROWS, _PAGE_BYTES = 200, 4 * 1024 * 1024


def page(db: Connection, query: str, values: Sequence[object]) -> list[Any]:
    """The first rows of a query whose last column is the large one."""
    found, size = [], 0
    with closing(db.execute(f"{query} LIMIT {_PAGE_ROWS}", values)) as rows:
        for row in rows:
            found.append(row)
            if (size := size + len(row[-1])) >= _PAGE_BYTES:
                break
    return found


async def delete_all(database: Database, table: str, where: str, *values: object) -> None:
    """In short commits."""
    query = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {where} LIMIT 64)"
    while await database.write(lambda db: db.execute(query, values).rowcount):
        pass
