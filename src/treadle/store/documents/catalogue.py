"""Which files each index has seen, and which version of their passages counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from treadle.store.corpus import as_json
from treadle.store.database import Database
from treadle.store.sql import Connection

Metadata = dict[str, tuple[str, ...]]
_COLUMNS = "path, signature, problem, line, digest, version, passages, note, metadata"
_ROWS_A_COMMIT = 500


class Document(msgspec.Struct, frozen=True):
    path: str  # in its folder
    signature: str = ""
    problem: str = ""  # why the file as it is now was skipped
    line: int = 0  # of the problem, if it has one
    # These are of its last good version:
    digest: str = ""
    version: int = 0  # 0 if it has no passages
    passages: int = 0
    note: str = ""  # what was assumed or left out
    metadata: Metadata = {}


def _document(row: Sequence[Any]) -> Document:
    metadata = msgspec.json.decode(row[-1], type=Metadata)
    return msgspec.structs.replace(Document(*row[:-1]), metadata=metadata)


class Catalogue:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def touch(self, holders: Mapping[str, str], now: float) -> None:
        """These indexes, by key, are in use."""
        query = (
            "INSERT INTO document_indexes VALUES (?, ?, ?) "
            "ON CONFLICT (key) DO UPDATE SET used_at = excluded.used_at"
        )
        rows = [(key, holder, now) for key, holder in holders.items()]
        await self._database.write(lambda db: db.executemany(query, rows).rowcount)

    async def unused(self, since: float) -> dict[str, str]:
        """The holder of each such index."""
        query = "SELECT key, holder FROM document_indexes WHERE used_at < ?"
        return dict(await self._database.read(lambda db: db.execute(query, (since,)).fetchall()))

    async def has_any(self, holder: str) -> bool:
        query = "SELECT 1 FROM document_indexes WHERE holder = ? LIMIT 1"
        return bool(await self._database.read(lambda db: db.execute(query, (holder,)).fetchall()))

    async def versions(self, holder: str) -> set[int]:
        query = (
            "SELECT version FROM documents JOIN document_indexes ON key = index_key "
            "WHERE holder = ?"
        )
        return await self._database.read(lambda db: {v for (v,) in db.execute(query, (holder,))})

    async def documents(self, key: str) -> dict[str, Document]:
        query = f"SELECT {_COLUMNS} FROM documents WHERE index_key = ?"

        def read(db: Connection) -> dict[str, Document]:
            rows = db.execute(query, (key,))
            return {row[0]: _document(row) for row in rows}

        return await self._database.read(read)

    async def change(self, key: str, saved: Sequence[Document], gone: Sequence[str] = ()) -> None:
        paths = [(key, path) for path in (*gone, *(each.path for each in saved))]
        rows = [(key, *msgspec.structs.astuple(d)[:-1], as_json(d.metadata)) for d in saved]
        insert = f"INSERT INTO documents (index_key, {_COLUMNS}) VALUES ({', '.join('?' * 10)})"

        def write(db: Connection) -> None:
            db.executemany("DELETE FROM documents WHERE index_key = ? AND path = ?", paths)
            db.executemany(insert, rows)

        await self._database.write(write)

    async def drop(self, key: str) -> None:
        some = f"SELECT path FROM documents WHERE index_key = ?1 LIMIT {_ROWS_A_COMMIT}"
        query = f"DELETE FROM documents WHERE index_key = ?1 AND path IN ({some})"

        def drop_some(db: Connection) -> bool:
            if db.execute(query, (key,)).rowcount:
                return False
            db.execute("DELETE FROM document_indexes WHERE key = ?", (key,))
            return True

        while not await self._database.write(drop_some):
            pass
