"""Storing, finding and erasing memories."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from treadle.store.corpus import Selection, corpus_in
from treadle.store.database import Database
from treadle.store.graph import unread, writing
from treadle.store.graph.records import ANY_OF, MINE, Draft, Memory, Origin, Scope
from treadle.store.rows import LAST_SEQ, row_id
from treadle.store.sifting import opened
from treadle.store.sql import Connection, Listed, Secret, is_postgres

# Under row-level security no index would serve `number = coalesce(successor, merged_into)`.
_SHOWN = f"""
SELECT {", ".join(f"m.{name}" for name in Memory.__struct_fields__[:-5])},
    coalesce((SELECT id FROM sessions WHERE number = m.session), ''),
    CASE WHEN m.is_superseded THEN 'superseded'
        WHEN EXISTS (SELECT 1 FROM memories_in_sight WHERE number = m.merged_into)
        THEN 'consolidated' ELSE 'current' END,
    coalesce(CASE WHEN m.successor IS NULL
        THEN (SELECT id FROM memories_in_sight WHERE number = m.merged_into)
        ELSE (SELECT id FROM memories_in_sight WHERE number = m.successor) END, ''),
    m.tags,
    (SELECT json_group_array(id) FROM (
        SELECT e.id FROM mentions n JOIN entities e ON e.number = n.entity
        WHERE n.memory = m.number ORDER BY n.entity
    ) mentioned)
"""


class Filter(Struct, frozen=True):
    """Memories of that type, with all of the tags and any of the entities."""

    kind: str = ""
    tags: Sequence[str] = ()
    entities: Sequence[int] = ()

    def condition(self, db: Connection, scope: Scope) -> tuple[str, list[object]]:
        terms: list[tuple[str, object]] = []
        if self.kind:
            terms.append(("kind = ?", Secret(self.kind.lower())))
        if self.tags and is_postgres(db):
            every, wanted = opened(db, "tags", f"FROM memories t WHERE {MINE}", scope), {*self.tags}
            tagged = Listed(n for n, tags in every if wanted.issubset(msgspec.json.decode(tags)))
            terms.append((f"number {ANY_OF}", tagged))
        else:
            terms += [("? IN (SELECT value FROM json_each(tags))", tag) for tag in self.tags]
        if self.entities:
            mentioned = f"number IN (SELECT memory FROM mentions WHERE entity {ANY_OF})"
            terms.append((mentioned, Listed(self.entities)))
        return " AND ".join([MINE, *(t for t, _ in terms)]), [*scope, *(v for _, v in terms)]


class Stats(NamedTuple):
    entities: int
    relations: int
    memories: int  # the replaced ones too
    tokens: int  # of the current ones
    kinds: dict[str, int]  # likewise


class Memories:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.corpus = corpus_in(database, "memory_texts")
        self.has_remains = asyncio.Event()  # of something erased, in the index or the WAL

    async def add(
        self, scope: Scope, drafts: Sequence[Draft], read: Sequence[Origin] = ()
    ) -> list[Memory]:
        """All or none, together with the mark that those messages have been read."""

        def write(db: Connection) -> list[Memory]:
            unread.mark_read(db, read)
            numbers = [writing.add(db, self.corpus, scope, draft) for draft in drafts]
            return [select(db, "memories", "number = ?", number)[0] for number in numbers]

        added = await self._database.write(write)
        for memory in added:
            self.corpus.note(memory.number, memory.number)
        return added

    async def forget(self, scope: Scope, memory_id: str, asked_in: Origin | None = None) -> None:
        """No extractor reads the message that told it, or the one that asked for this."""

        def write(db: Connection) -> None:
            writing.forget(db, scope, memory_id)
            unread.drop(db, [asked_in] if asked_in else [])

        try:
            await self._database.write(write)
        finally:  # a write outlives a caller that is cancelled
            self.has_remains.set()

    async def with_ids(self, scope: Scope, ids: Collection[str]) -> dict[str, Memory]:
        """Of those in sight, replaced or not."""
        found = await self._select(
            "memories_in_sight", f"{MINE} AND id {ANY_OF}", *scope, Listed(ids)
        )
        return {memory.id: memory for memory in found}

    async def numbered(self, numbers: Collection[int]) -> list[Memory]:
        return await self._select("current_memories", f"number {ANY_OF}", Listed(numbers))

    async def page(
        self, scope: Scope, wanted: Filter, offset: int, limit: int, *, with_replaced: bool = False
    ) -> tuple[list[Memory], int]:
        """The newest first, and how many there are in all."""
        view = "memories_in_sight" if with_replaced else "current_memories"

        def read(db: Connection) -> tuple[list[Memory], int]:
            where, values = wanted.condition(db, scope)
            numbers = f"SELECT number FROM {view} WHERE {where} ORDER BY number DESC"
            every = [number for (number,) in db.execute(numbers, values)]
            some = Listed(every[offset : offset + limit])
            return select(db, view, f"number {ANY_OF} ORDER BY number DESC", some), len(every)

        return await self._database.read(read)

    async def selection(self, scope: Scope, wanted: Filter) -> Selection | None:
        """None if nothing was ever remembered."""
        query = f"SELECT number FROM graphs WHERE {MINE}"
        if not (rows := await self._database.read(lambda db: db.execute(query, scope).fetchall())):
            return None
        where, values = await self._database.read(lambda db: wanted.condition(db, scope))
        condition = f"EXISTS (SELECT 1 FROM current_memories WHERE number = {{id}} AND {where})"
        span = row_id(rows[0][0], 0), row_id(rows[0][0], LAST_SEQ)
        return Selection(self.corpus, condition, values, span)

    async def note_recalled(self, saliences: Mapping[int, float]) -> None:
        """By number."""
        query = (
            "UPDATE memories SET salience = ?, recalled_at = ?, recalls = recalls + 1 "
            "WHERE number = ?"
        )
        if rows := [
            (salience, time.time(), number) for number, salience in sorted(saliences.items())
        ]:
            await self._database.write(lambda db: db.executemany(query, rows).rowcount)

    async def stats(self, scope: Scope) -> Stats:
        entities = f"SELECT number FROM entities WHERE {MINE}"
        counted = (
            f"entities_in_sight WHERE {MINE}",
            f"current_relations WHERE source IN ({entities})",
            f"memories_in_sight WHERE {MINE}",
        )
        kinds = f"SELECT kind, count(*), sum(tokens) FROM current_memories WHERE {MINE} GROUP BY 1"

        def read(db: Connection) -> Stats:
            counts = [
                db.execute(f"SELECT count(*) FROM {c}", scope).fetchall()[0][0] for c in counted
            ]
            rows = db.execute(kinds, scope).fetchall()
            by_kind = {kind: count for kind, count, _ in sorted(rows)}
            return Stats(counts[0], counts[1], counts[2], sum(row[2] for row in rows), by_kind)

        return await self._database.read(read)

    async def _select(self, view: str, where: str, *values: object) -> list[Memory]:
        return await self._database.read(lambda db: select(db, view, where, *values))


def select(db: Connection, view: str, where: str, *values: object) -> list[Memory]:
    rows = db.execute(f"{_SHOWN} FROM {view} m WHERE {where}", values)
    return [Memory(*(*row[:-2], *map(msgspec.json.decode, row[-2:]))) for row in rows]
