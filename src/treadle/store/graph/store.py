"""All graphs: their parts, and what concerns a whole user or the whole store."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import msgspec

from treadle.store.database import Database
from treadle.store.graph.entities import Entities
from treadle.store.graph.memories import Memories, select
from treadle.store.graph.profiles import Profiles
from treadle.store.graph.unread import Unread
from treadle.store.separators import renew_separators
from treadle.store.sql import Connection

_ERASED_A_COMMIT = 16  # cutting words out of the index is slow, and turns wait for the commit
_PAGE = 200
_WAL_PAUSE_SECONDS = 1
_AGENT = "(SELECT name FROM agents WHERE id = {}.agent_id) AS agent"
_EXPORTED = {
    "entities": (
        f"SELECT number, id, {_AGENT.format('e')}, name, kind, properties, created_at, updated_at "
        "FROM entities e WHERE owner = ? AND number > ?"
    ),
    "relations": (
        f"SELECT r.number, r.id, {_AGENT.format('a')}, a.name AS source, r.relation, "
        "b.name AS target, r.properties, r.created_at, r.updated_at FROM entities a "
        "JOIN relations r ON a.number = r.source JOIN entities b ON b.number = r.target "
        "WHERE a.owner = ? AND r.number > ?"
    ),
}


class GraphStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.memories, self.entities = Memories(database), Entities(database)
        self.unread, self.profiles = Unread(database), Profiles(database)

    async def erase(self, owner: str) -> None:
        for table in ("memories", "entities", "graphs", "profiles"):
            await self._erase(table, "owner = ?", owner)

    async def erase_expired(self) -> None:
        await self._erase("memories", "expires_at <= ?", int(time.time()))

    async def clear_remains(self) -> None:
        """Of what was erased: in the separators of the index, and in the WAL."""
        await renew_separators(self._database, [self.memories.corpus.table])
        while not await self._database.empty_wal():  # noqa: ASYNC110 (another process may read)
            await asyncio.sleep(_WAL_PAUSE_SECONDS)

    async def everything(self, owner: str) -> AsyncIterator[tuple[str, list[dict[str, Any]]]]:
        """Pages of rows, each with the name of its table. Hidden rows too."""
        for table in ("memories", *_EXPORTED):
            after = 0
            while page := await self._database.read(partial(_page, table, owner, after)):
                after = max(row.pop("number") for row in page)
                yield table, page

    async def _erase(self, table: str, where: str, value: object) -> None:
        some = f"SELECT rowid FROM {table} WHERE {where} LIMIT {_ERASED_A_COMMIT}"
        query = f"DELETE FROM {table} WHERE rowid IN ({some})"
        left = f"SELECT 1 FROM {table} WHERE {where} LIMIT 1"
        while await self._database.read(lambda db: db.execute(left, (value,)).fetchall()):
            await self._database.write(lambda db: db.execute(query, (value,)).rowcount)
            self.memories.has_remains.set()


def _page(table: str, owner: str, after: int, db: Connection) -> list[dict[str, Any]]:
    if table == "memories":
        names = dict(db.execute("SELECT id, name FROM agents").fetchall())
        where = f"owner = ? AND number > ? ORDER BY number LIMIT {_PAGE}"
        found = select(db, table, where, owner, after)
        return [msgspec.structs.asdict(m) | {"agent": names.get(m.agent_id)} for m in found]
    rows = db.execute(f"{_EXPORTED[table]} ORDER BY 1 LIMIT {_PAGE}", (owner, after))
    columns = [column[0] for column in rows.description]
    return [dict(zip(columns, row, strict=True)) for row in rows]
