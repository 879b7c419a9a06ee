"""A full-text table with a vector for each row, and searching a part of it.

Beside a table T stand T_signs and T_vectors, as schema/07 has them for passages. A rowid is never
used for another text. `corpus_in` gives the one for either database.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from treadle.store.connection import SqliteConnection, SqliteError
from treadle.store.database import Database
from treadle.store.passages import match_terms, unprepared
from treadle.store.sql import Connection, Listed

Vector = bytes  # little-endian 32-bit floats, of length 1, in a multiple of 8 dimensions
Span = tuple[int, int]  # the first and the last rowid
Embed = Callable[[list[str]], Awaitable[list[Vector]]]
EVERYTHING: Span = 0, 2**63 - 1
NEAREST_BY_SIGNS = 400
_SPANS_KEPT = 10_000
_ROWS_A_COMMIT = 500


class Searchable(Protocol):
    async def by_words(self, query: str, limit: int) -> list[int]:
        """The best first."""

    async def by_vector(self, vector: Vector, limit: int) -> list[tuple[int, float]]:
        """The nearest first, each with its cosine."""

    async def texts(self, ids: Sequence[int]) -> dict[int, str]:
        """Of those that are still there."""


class Match(NamedTuple):
    id: int
    text: str
    score: float  # from 0 to 1, and not what matches are ordered by


Find = Callable[[Searchable, str, int], Awaitable[list[Match]]]  # with a query and a limit


def corpus_in(database: Database, table: str) -> "Corpus":
    if not database.fleet.is_shared:
        return Corpus(database, table)
    from treadle.store.postgres.corpus import PostgresCorpus

    return PostgresCorpus(database, table)


class Corpus:
    """On SQLite."""

    def __init__(self, database: Database, table: str, worth_a_vector: str = "1") -> None:
        """`table` has a column `text`. `worth_a_vector` is a condition on its rows."""
        self.database, self.table, self._worth_a_vector = database, table, worth_a_vector
        self._unchecked: deque[Span] = deque([EVERYTHING])  # rows that may lack a vector
        self.has_work = asyncio.Event()

    def put(self, db: Connection, rowid: int, text: str, owner: str = "", **columns: Any) -> None:
        """Adds or replaces a row, whose text is `prepared`. `note` it after the commit."""
        names, marks = ", ".join(["rowid, text", *columns]), ", ?" * len(columns)
        query = f"REPLACE INTO {self.table} ({names}) VALUES (?, ?{marks})"
        db.execute(query, (rowid, text, *columns.values()))

    def delete(self, db: Connection, rowids: Sequence[int]) -> None:
        """With their vectors."""
        rows = [(row,) for row in rowids]
        db.executemany(f"DELETE FROM {self.table} WHERE rowid = ?", rows)
        db.executemany(f"DELETE FROM {self.table}_signs WHERE id = ?", rows)

    def stored(self, db: Connection, ids: Sequence[int]) -> dict[int, str]:
        """The texts as they were put."""
        wanted = "rowid IN (SELECT value FROM json_each(?))"
        query = f"SELECT rowid, text FROM {self.table} WHERE {wanted}"
        return dict(db.execute(query, [Listed(ids)]).fetchall())

    @property
    def is_embedded(self) -> bool:
        return not self._unchecked

    def note(self, first: int, last: int) -> None:
        """These rows are new."""
        if len(self._unchecked) < _SPANS_KEPT:
            self._unchecked.append((first, last))
        else:
            self._unchecked[-1] = EVERYTHING
        self.has_work.set()

    async def adopt(self, model: str) -> None:
        """Drops the vectors of any other model, which would mean nothing to this one's."""
        if await self.database.read(lambda db: self._has_model(db, model)):
            return

        def drop_some(db: Connection) -> bool:
            if self._has_model(db, model):  # by another replica's doing
                return True
            db.execute("DELETE FROM vector_spaces WHERE corpus = ?", (self.table,))
            if self._drop_some_vectors(db):
                return False
            db.execute("INSERT INTO vector_spaces VALUES (?, ?)", (self.table, model))
            return True

        while not await self.database.write(drop_some):
            pass

    def _has_model(self, db: Connection, model: str) -> bool:
        query = "SELECT 1 FROM vector_spaces WHERE corpus = ? AND model = ?"
        return bool(db.execute(query, (self.table, model)).fetchall())

    def _drop_some_vectors(self, db: Connection) -> bool:
        some = f"SELECT id FROM {self.table}_signs LIMIT {_ROWS_A_COMMIT}"
        return db.execute(f"DELETE FROM {self.table}_signs WHERE id IN ({some})").rowcount > 0

    async def embed_some(self, embed: Embed, limit: int) -> None:
        """One step towards `is_embedded`. If it fails, the next takes the same rows."""
        spans = [self._unchecked[at] for at in range(min(len(self._unchecked), limit))]
        rows, finished = await self.database.read(lambda db: self._lacking(db, spans, limit))
        if rows:
            vectors = await embed([unprepared(text) for _, text in rows])
            pairs = [(row, vector) for (row, _), vector in zip(rows, vectors, strict=True)]
            await self._store(pairs)
        for _ in range(finished):
            self._unchecked.popleft()
        if finished < len(spans):
            self._unchecked[0] = rows[-1][0] + 1, spans[finished][1]

    def _lacking(
        self, db: Connection, spans: list[Span], limit: int
    ) -> tuple[list[tuple[int, str]], int]:
        """The rows, and how many of the spans have no more."""
        table, rows = self.table, list[tuple[int, str]]()
        query = (  # FTS5's own table of sizes lists the rows without reading their texts
            f"SELECT id, text FROM {table}_docsize CROSS JOIN {table} ON {table}.rowid = id "
            f"WHERE id BETWEEN ? AND ? AND id NOT IN (SELECT id FROM {table}_signs) "
            f"AND {self._worth_a_vector} ORDER BY id LIMIT ?"
        )
        for finished, span in enumerate(spans):
            rows += db.execute(query, (*span, limit - len(rows))).fetchall()
            if len(rows) == limit:
                return rows, finished
        return rows, len(spans)

    async def _store(self, pairs: list[tuple[int, Vector]]) -> None:
        await self.database.write(lambda db: self._put(db, pairs))

    def _put(self, db: Connection, pairs: list[tuple[int, Vector]]) -> None:
        _load_extension(db)
        table = self.table
        signs = (  # unless the row was erased meanwhile
            f"INSERT OR IGNORE INTO {table}_signs "
            f"SELECT rowid, vec_quantize_binary(?2) FROM {table} WHERE rowid = ?1"
        )
        for pair in pairs:
            if db.execute(signs, pair).rowcount:
                db.execute(f"INSERT INTO {table}_vectors VALUES (?, ?)", pair)

    async def by_words(self, among: "Selection", terms: list[str], limit: int) -> list[int]:
        table = self.table
        # The plus keeps SQLite from matching once for each rowid of an IN.
        ranked = (
            f"SELECT rowid FROM {table} WHERE {table} MATCH ? AND rowid BETWEEN ? AND ? "
            f"AND ({among.condition.format(id=f'+{table}.rowid')}) ORDER BY bm25({table}) LIMIT ?"
        )
        given = " OR ".join(terms), *among.span, *among.values, limit
        rows = await self.database.read(lambda db: db.execute(ranked, given).fetchall())
        return [row for (row,) in rows]

    async def by_vector(
        self, among: "Selection", vector: Vector, limit: int
    ) -> list[tuple[int, float]]:
        near = (
            f"SELECT id FROM {self.table}_signs WHERE id BETWEEN ? AND ? "
            f"AND ({among.condition.format(id=f'{self.table}_signs.id')}) "
            "ORDER BY vec_distance_hamming(vec_bit(signs), vec_quantize_binary(?)) LIMIT ?"
        )
        given = *among.span, *among.values, vector, max(NEAREST_BY_SIGNS, limit)
        return await self.compared(vector, near, given, limit)

    async def compared(
        self, vector: Vector, near: str, values: Sequence[object], limit: int
    ) -> list[tuple[int, float]]:
        """The nearest of the rows that the query `near` lists."""
        nearest = (
            f"SELECT id, 1 - vec_distance_cosine(vector, ?) FROM {self.table}_vectors "
            f"WHERE id IN ({near}) ORDER BY 2 DESC LIMIT ?"
        )
        given = vector, *values, limit

        def search(db: Connection) -> list[tuple[int, float]]:
            _load_extension(db)
            return db.execute(nearest, given).fetchall()

        return await self.database.read(search)


@dataclass(frozen=True)
class Selection:
    """The rows of a corpus in `span` that meet `condition`, in which {id} stands for the rowid."""

    corpus: Corpus
    condition: str = "TRUE"
    values: Sequence[object] = ()
    span: Span = EVERYTHING

    async def by_words(self, query: str, limit: int) -> list[int]:
        terms = match_terms(query)
        return await self.corpus.by_words(self, terms, limit) if terms else []

    async def by_vector(self, vector: Vector, limit: int) -> list[tuple[int, float]]:
        return await self.corpus.by_vector(self, vector, limit)

    async def texts(self, ids: Sequence[int]) -> dict[int, str]:
        stored = await self.corpus.database.read(lambda db: self.corpus.stored(db, ids))
        return {row: unprepared(text) for row, text in stored.items()}


def as_json(values: object) -> str:
    return msgspec.json.encode(values).decode()


def _load_extension(db: Connection) -> None:
    assert isinstance(db, SqliteConnection)
    try:
        db.execute("SELECT vec_version()").fetchall()
    except SqliteError:
        db.enable_load_extension(True)
        try:
            db.load_extension(_extension())
        finally:
            db.enable_load_extension(False)


@cache
def _extension() -> str:
    found = find_spec("sqlite_vec")  # importing it would import numpy
    assert found is not None and found.origin is not None
    return str(Path(found.origin).with_name("vec0"))
