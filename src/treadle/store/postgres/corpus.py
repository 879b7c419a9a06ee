"""A corpus on PostgreSQL, in the tables that schema/05 describes.

What is left to index or to embed is marked in the tables, so any replica can do it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle.core.errors import Code, TreadleError
from treadle.store.corpus import EVERYTHING, Corpus, Embed, Selection, Span, Vector
from treadle.store.database import Database
from treadle.store.passages import unprepared
from treadle.store.postgres import vectors
from treadle.store.postgres.words import scored, words_of
from treadle.store.sql import Connection, Listed
from treadle.store.word_index import WordIndexes

MOST_IN_MEMORY = 50_000  # rows of a selection
_ROWS_A_COMMIT = 200
_OTHER_MODEL = (
    "a replica that started later has another embedding model. Give all the same, and restart "
    "this one."
)


class PostgresCorpus(Corpus):
    def __init__(self, database: Database, table: str) -> None:
        super().__init__(database, table)
        self._model, self._may_lack_vectors = "", True
        self._in_memory = WordIndexes()
        # Nobody tells of it: this is for the regular call, as a replica may have died.
        database.fleet.hear("vectors", lambda _: self.note(*EVERYTHING))

    def put(self, db: Connection, rowid: int, text: str, owner: str = "", **columns: Any) -> None:
        words, size = words_of(text) if self.database.indexes_words else (None, 0)
        self.delete(db, [rowid])
        db.execute(
            f"INSERT INTO {self.table} (words, {', '.join(['size, rowid, owner, text', *columns])})"
            f" VALUES (?::text::tsvector, ?, ?, ?, ?{', ?' * len(columns)})",
            (words, size, rowid, owner, text.encode(), *columns.values()),
        )
        db.execute(f"INSERT INTO {self.table}_signs VALUES (?, ?)", (rowid, owner))

    def delete(self, db: Connection, rowids: Sequence[int]) -> None:
        db.execute(f"DELETE FROM {self.table} WHERE rowid = ANY(?)", [Listed(rowids)])

    @property
    def is_embedded(self) -> bool:
        return not self._may_lack_vectors

    def note(self, first: int, last: int) -> None:
        self._may_lack_vectors = True
        self.has_work.set()

    async def adopt(self, model: str) -> None:
        await super().adopt(model)
        self._model = model

    def _drop_some_vectors(self, db: Connection) -> bool:
        return vectors.drop_some(db, self.table)

    async def embed_some(self, embed: Embed, limit: int) -> None:
        self._may_lack_vectors = False  # first, so that a note meanwhile is not lost
        try:
            if await self.database.read(partial(self._without_vectors, 1)):
                self._may_lack_vectors = True
                async with self.database.fleet.holding(f"vectors of {self.table}"):
                    await self._embed_alone(embed, limit)
        except BaseException:
            self._may_lack_vectors = True
            raise

    async def _embed_alone(self, embed: Embed, limit: int) -> None:
        def write(db: Connection) -> None:
            self._require_own_model(db)
            vectors.put(db, self.table, dict(zip(texts, made, strict=True)))

        if texts := await self.database.read(partial(self._without_vectors, limit)):
            made = await embed(list(map(unprepared, texts.values())))
            await self.database.write(write)

    def _without_vectors(self, limit: int, db: Connection) -> dict[int, str]:
        self._require_own_model(db)
        query = f"SELECT id FROM {self.table}_signs WHERE signs IS NULL ORDER BY id LIMIT ?"
        ids = [row for (row,) in db.execute(query, (limit,))]
        return self.stored(db, ids) if ids else {}

    def _require_own_model(self, db: Connection) -> None:
        if not self._has_model(db, self._model):
            raise TreadleError(Code.FAILED_PRECONDITION, _OTHER_MODEL)

    def stored(self, db: Connection, ids: Sequence[int]) -> dict[int, str]:
        query = f"SELECT rowid, text FROM {self.table} WHERE rowid = ANY(?) ORDER BY rowid"
        return {row: text.decode() for row, text in db.execute(query, [Listed(ids)])}

    async def index_words(self, span: Span = EVERYTHING) -> None:
        """Of the rows that were written while the indexes were off."""
        lacking = (
            f"SELECT rowid FROM {self.table} WHERE words IS NULL AND rowid BETWEEN ? AND ? "
            f"ORDER BY rowid LIMIT {_ROWS_A_COMMIT}"
        )
        query = f"UPDATE {self.table} SET words = ?::tsvector, size = ? WHERE rowid = ?"

        def index_some(db: Connection) -> None:
            texts = self.stored(db, [row for (row,) in db.execute(lacking, span)])
            db.executemany(query, [(*words_of(text), row) for row, text in texts.items()])

        while await self.database.read(lambda db: db.execute(lacking, span).fetchall()):
            await self.database.write(index_some)

    async def by_words(self, among: Selection, terms: list[str], limit: int) -> list[int]:
        if not self.database.indexes_words:
            return await self.database.read(partial(self._by_words_in_memory, among, terms, limit))
        await self.index_words(among.span)

        def search(db: Connection) -> list[int]:
            query, values = self.scored(among, terms)
            ranked = f"{query} ORDER BY score DESC, id LIMIT ?"
            return [row[0] for row in db.execute(ranked, (*values, limit))]

        return await self.database.read(search)

    def scored(self, among: Selection, terms: list[str]) -> tuple[str, tuple[object, ...]]:
        """As `words.scored`."""
        rows = f"SELECT rowid AS id, size, words FROM {self._where(among)}"
        return scored(terms, rows, (*among.span, *among.values))

    def _by_words_in_memory(
        self, among: Selection, terms: list[str], limit: int, db: Connection
    ) -> list[int]:
        newest = f"SELECT rowid FROM {self._where(among)} ORDER BY 1 DESC LIMIT {MOST_IN_MEMORY}"
        ranked = "SELECT rowid FROM texts(?) ORDER BY bm25(texts) LIMIT ?"
        wanted = {row for (row,) in db.execute(newest, (*among.span, *among.values))}
        with self._in_memory.using(among.span) as index:
            index.remove(index.sizes.keys() - wanted)
            missing = sorted(wanted - index.sizes.keys())
            for start in range(0, len(missing), 1_000):
                texts = self.stored(db, missing[start : start + 1_000])
                index.add({row: (text,) for row, text in texts.items()})
            return [row for (row,) in index.db.execute(ranked, (" OR ".join(terms), limit))]

    async def by_vector(
        self, among: Selection, vector: Vector, limit: int
    ) -> list[tuple[int, float]]:
        def search(db: Connection) -> list[tuple[int, float]]:
            if not (self.database.indexes_words and self._has_model(db, self._model)):
                return []
            return vectors.nearest(db, among, vector, limit)

        return await self.database.read(search)

    def _where(self, among: Selection) -> str:
        condition = among.condition.format(id=f"{self.table}.rowid")
        return f"{self.table} WHERE rowid BETWEEN ? AND ? AND ({condition})"
