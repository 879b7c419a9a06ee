"""A corpus on PostgreSQL, in the tables that schema/05 describes.

What is left to index or to embed is marked in the tables, so any replica can do it.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from treadle.core.errors import Code, TreadleError
from treadle.store.corpus import EVERYTHING, Corpus, Embed, Selection, Span, Vector
from treadle.store.database import Database
from treadle.store.passages import unprepared
from treadle.store.postgres import vectors
from treadle.store.postgres.words import Words, scored, words_of
from treadle.store.sql import Connection, Listed, revealed
from treadle.store.word_index import MOST_IN_MEMORY, WordIndexes

_ROWS_A_COMMIT = 200
_OTHER_MODEL = (
    "a replica that started later has another embedding model. Give all the same, and restart "
    "this one."
)


class NewRow(NamedTuple):
    rowid: int
    owner: str
    text: str
    words: Words | None
    columns: Mapping[str, object]
    wants_vector: bool = True


class PostgresCorpus(Corpus):
    def __init__(self, database: Database, table: str) -> None:
        super().__init__(database, table)
        self._model, self._notes, self._notes_met = "", 1, 0
        self._in_memory = WordIndexes()
        # Nobody tells of it: this is for the regular call, as a replica may have died.
        database.fleet.hear("vectors", lambda _: self.note(*EVERYTHING))

    def put(self, db: Connection, rowid: int, text: str, owner: str = "", **columns: Any) -> None:
        self.delete(db, [rowid])
        self.add(db, [NewRow(rowid, owner, text, self.words_of(text), columns)])

    def words_of(self, text: str) -> Words | None:
        return words_of(text) if self.database.indexes_words else None

    def add(self, db: Connection, rows: Sequence[NewRow]) -> None:
        """They have the same columns."""
        names = ["size", "rowid", "owner", "text", *(rows[0].columns if rows else ())]
        db.executemany(
            f"INSERT INTO {self.table} (words, {', '.join(names)}) "
            f"VALUES (?::text::tsvector{', ?' * len(names)})",
            [
                (*(words or (None, 0)), rowid, owner, text.encode(), *columns.values())
                for rowid, owner, text, words, columns, _ in rows
            ],
        )
        wanting = [(row.rowid, row.owner) for row in rows if row.wants_vector]
        db.executemany(f"INSERT INTO {self.table}_signs VALUES (?, ?)", wanting)

    def delete(self, db: Connection, rowids: Sequence[int]) -> None:
        db.execute(f"DELETE FROM {self.table} WHERE rowid = ANY(?)", [Listed(rowids)])

    @property
    def is_embedded(self) -> bool:
        return self._notes_met == self._notes

    def note(self, first: int, last: int) -> None:
        self._notes += 1
        self.has_work.set()

    async def adopt(self, model: str) -> None:
        await super().adopt(model)
        self._model = model

    def _drop_some_vectors(self, db: Connection) -> bool:
        return vectors.drop_some(db, self.table)

    async def embed_some(self, embed: Embed, limit: int) -> None:
        notes = self._notes
        if await self.database.read(partial(self._without_vectors, 1)):
            async with self.database.fleet.holding(f"vectors of {self.table}"):
                await self._embed_alone(embed, limit)
        else:
            self._notes_met = notes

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
        return _stored(db, self.table, ids)

    async def by_words(self, among: Selection, terms: list[str], limit: int) -> list[int]:
        if not self.database.indexes_words:
            return await self.database.read(partial(self._by_words_in_memory, among, terms, limit))
        await index_words(self.database, self.table, among.span)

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
        still_there = f"SELECT rowid FROM {self.table} WHERE rowid = ANY(?)"
        wanted = {row for (row,) in db.execute(newest, (*among.span, *among.values))}
        with self._in_memory.using(self._home(among)) as index:
            unwanted = index.sizes.keys() - wanted
            if unwanted and len(unwanted) + len(wanted) <= MOST_IN_MEMORY:  # the next may want them
                unwanted -= {row for (row,) in db.execute(still_there, [Listed(unwanted)])}
            index.remove(unwanted)
            missing = sorted(wanted - index.sizes.keys())
            for start in range(0, len(missing), 1_000):
                texts = self.stored(db, missing[start : start + 1_000])
                index.add({row: (text,) for row, text in texts.items()})
            query = "SELECT rowid FROM texts(?) ORDER BY bm25(texts)"
            ranked = index.db.execute(query, [" OR ".join(terms)]).fetchall()
        return [row for (row,) in ranked if row in wanted][:limit]

    def _home(self, among: Selection) -> Hashable:
        """Selections with the same one share an index in memory."""
        return among.span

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


async def index_words(database: Database, table: str, span: Span = EVERYTHING) -> None:
    """Of the rows that were written while the indexes were off."""
    lacking = (
        f"SELECT rowid FROM {table} WHERE words IS NULL AND rowid BETWEEN ? AND ? "
        f"ORDER BY rowid LIMIT {_ROWS_A_COMMIT}"
    )
    query = f"UPDATE {table} SET words = ?::tsvector, size = ? WHERE rowid = ?"

    def index_some(db: Connection) -> None:
        texts = _stored(db, table, [row for (row,) in db.execute(lacking, span)])
        db.executemany(query, [(*words_of(text), row) for row, text in texts.items()])

    while await database.read(lambda db: db.execute(lacking, span).fetchall()):
        await database.write(index_some)


def _stored(db: Connection, table: str, ids: Sequence[int]) -> dict[int, str]:
    query = f"SELECT rowid, text FROM {table} WHERE rowid = ANY(?) ORDER BY rowid"
    return {row: revealed(text) for row, text in db.execute(query, [Listed(ids)])}
