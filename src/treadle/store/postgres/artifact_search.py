"""Searching artifacts on PostgreSQL: in its index, or without one in memory.

The index is filled behind the uploads. A search first lets it catch up.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import msgspec

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.store.artifact_content import CHUNK_BYTES, about, indexed, leading_text
from treadle.store.database import Database
from treadle.store.passages import passages
from treadle.store.postgres.words import scored, words_of
from treadle.store.sql import Connection, revealed
from treadle.store.word_index import WordIndexes

_FILES_IN_MEMORY, _BYTES_IN_MEMORY = 10_000, 32_000_000
_PAGE = 1_000


class ArtifactSearch:
    def __init__(self, database: Database) -> None:
        self._database, self._in_memory = database, WordIndexes("about, text")

    async def best(
        self, terms: list[str], among: str, values: Sequence[str], limit: int
    ) -> list[int]:
        """The numbers of artifacts `a` of `among`, whose first value is their owner."""
        if not self._database.indexes_words:
            return await self._database.read(
                partial(self._best_in_memory, terms, among, values, limit)
            )
        await index_artifacts(self._database, values[0])
        rows = (
            "SELECT artifact AS id, size, words FROM artifact_terms "
            f"WHERE artifact IN (SELECT a.number FROM {among})"
        )

        def search(db: Connection) -> list[int]:
            query, given = scored(terms, rows, values)
            ranked = db.execute(f"{query} ORDER BY score DESC, id DESC LIMIT ?", (*given, limit))
            return [row[0] for row in ranked]

        return await self._database.read(search)

    def _best_in_memory(
        self, terms: list[str], among: str, values: Sequence[str], limit: int, db: Connection
    ) -> list[int]:
        """The newest are searched whole, and the rest by what is said about them."""
        cost = f"CASE WHEN is_text THEN least(size, {CHUNK_BYTES}) ELSE 0 END"
        query = (
            f"SELECT a.number, {cost}, a.name, purpose, tags FROM {among} "
            f"ORDER BY 1 DESC LIMIT {_FILES_IN_MEMORY}"
        )
        files = db.execute(query, values).fetchall()
        totals = accumulate(file[1] for file in files)
        # A file has one rowid with its text, and another without.
        wanted = {
            2 * file[0] + (file[1] > 0 and total <= _BYTES_IN_MEMORY): file[2:]
            for file, total in zip(files, totals, strict=True)
        }
        ranked = "SELECT rowid FROM texts(?) ORDER BY bm25(texts, 4, 1), rowid DESC LIMIT ?"
        with self._in_memory.using(tuple(values)) as index:
            index.remove(index.sizes.keys() - wanted.keys())
            for row in wanted.keys() - index.sizes.keys():
                text = indexed(_text(db, row // 2)) if row % 2 else ""
                index.add({row: (_about(*wanted[row]), text)})
            return [row // 2 for (row,) in index.db.execute(ranked, (" OR ".join(terms), limit))]


async def index_artifacts(database: Database, owner: str | None = None) -> None:
    """Those that are not indexed yet. With no owner, everybody's."""
    whose = () if owner is None else (owner,)
    query = (
        "SELECT number FROM artifacts WHERE id IS NOT NULL AND NOT EXISTS "
        "(SELECT FROM artifact_terms WHERE artifact = number AND position = 0) "
        f"{'AND owner = ?' * len(whose)} AND number > ? ORDER BY number LIMIT {_PAGE}"
    )

    def lacking(after: int, db: Connection) -> list[int]:
        return [number for (number,) in db.execute(query, (*whose, after))]

    after = 0
    while page := await database.read(partial(lacking, after)):
        for after in page:
            try:
                rows = await database.read(partial(_terms, after))
            except TreadleError as error:
                if error.code != Code.DATA_LOSS:
                    raise
                log.error("cannot index an artifact", why=error.loggable)
            else:
                await database.write(partial(_put, rows))


def _terms(number: int, db: Connection) -> list[tuple[object, ...]]:
    """A row for each passage, as a tsvector holds too few positions for a whole file."""
    query = "SELECT is_text, name, purpose, tags FROM artifacts WHERE number = ?"
    if not (file := db.execute(query, (number,)).fetchone()):
        return []
    parts = [words_of(_about(*file[1:]), is_stressed=True)]
    parts += map(words_of, passages(_text(db, number))) if file[0] else ()
    size = sum(part.size for part in parts)
    return [(position, size, part.vector, number) for position, part in enumerate(parts)]


def _put(rows: list[tuple[object, ...]], db: Connection) -> None:
    db.executemany(
        "INSERT INTO artifact_terms SELECT number, ?, owner, ?, ?::tsvector FROM artifacts "
        "WHERE number = ? ON CONFLICT DO NOTHING",
        rows,
    )


def _about(name: str, purpose: bytes, tags: bytes) -> str:
    return about(name, revealed(purpose), msgspec.json.decode(tags))


def _text(db: Connection, number: int) -> str:
    query = "SELECT data FROM artifact_chunks WHERE artifact = ? AND position = 0"
    return "".join(leading_text(data) or "" for (data,) in db.execute(query, (number,)))
