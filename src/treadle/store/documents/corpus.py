"""The corpus of documents. It can be far larger than the others, so it takes two short cuts."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from treadle.core.tasks import in_daemon_thread
from treadle.store.corpus import Corpus, Selection, Span, Vector, as_json
from treadle.store.database import Database
from treadle.store.passages import match_terms
from treadle.store.sql import Connection

if TYPE_CHECKING:
    from treadle.store.documents.signs import Signs

_LARGE = 2_000  # vectors, from which their signs are kept in memory
_COMPARED = 300  # whole vectors; the signs in memory rank better than those in the store
_COMMON = 3_000  # passages that have a word
_MATCHING = "SELECT rowid FROM chunks WHERE chunks MATCH ? AND rowid BETWEEN ? AND ?"
_SIGNS = "SELECT id, signs FROM chunks_signs"


class DocumentCorpus(Corpus):
    def __init__(self, database: Database) -> None:
        super().__init__(database, "chunks")
        self._signs: Signs | None = None
        self._unseen: list[tuple[int, bytes]] = []  # stored since `_signs` was made
        self._is_small = False
        self._changing = asyncio.Lock()

    async def signs(self) -> "Signs | None":
        """None if there are few, or numpy is not installed."""
        if self._is_small or (self._signs is not None and not self._unseen):
            return self._signs
        async with self._changing:
            if self._signs is None:
                self._signs = await self.database.read(_load)
                self._is_small = self._signs is None
            elif self._unseen:
                signs = self._signs
                self._signs = await in_daemon_thread(lambda: signs.joined(self._unseen))
            self._unseen = []
            return self._signs

    async def forget(self, spans: Sequence[Span]) -> None:
        """These rows were deleted."""
        async with self._changing:
            if (signs := self._signs) is not None:
                unseen = self._unseen
                self._signs = await in_daemon_thread(
                    lambda: (signs.joined(unseen) if unseen else signs).without(spans)
                )
                self._unseen = []

    async def _store(self, pairs: list[tuple[int, Vector]]) -> None:
        async with self._changing:
            await super()._store(pairs)
            self._is_small = False
            if self._signs is not None:
                query = f"{_SIGNS} WHERE id IN (SELECT value FROM json_each(?))"
                ids = [as_json([row for row, _ in pairs])]
                self._unseen += await self.database.read(
                    lambda db: db.execute(query, ids).fetchall()
                )


def _load(db: Connection) -> "Signs | None":
    is_large = db.execute(f"{_SIGNS} LIMIT 1 OFFSET {_LARGE}").fetchall()
    if not (is_large and find_spec("numpy")):
        return None
    from treadle.store.documents.signs import Signs

    return Signs.of(rows) if (rows := db.execute(_SIGNS).fetchall()) else None


@dataclass(frozen=True)
class DocumentSelection(Selection):
    corpus: DocumentCorpus

    async def by_words(self, query: str, limit: int) -> list[int]:
        """Scoring is what costs, so passages with only some of the common words are left out
        if there are enough others. The scores themselves are those of the whole query."""
        if telling := await self.corpus.database.read(lambda db: self._telling(db, query)):
            test, values = f"({self.condition}) AND {{id}} IN ({_MATCHING})", (telling, *self.span)
            fewer = replace(self, condition=test, values=(*self.values, *values))
            if len(found := await Selection.by_words(fewer, query, limit)) == limit:
                return found
        return await super().by_words(query, limit)

    async def by_vector(self, vector: Vector, limit: int) -> list[tuple[int, float]]:
        if (signs := await self.corpus.signs()) is not None:
            near, are_all = await in_daemon_thread(lambda: signs.nearest(vector, self.span))
            passing = (
                f"SELECT near.value FROM json_each(?) near "
                f"WHERE {self.condition.format(id='near.value')} LIMIT {_COMPARED}"
            )
            given = as_json(near), *self.values
            ids = await self.corpus.database.read(
                lambda db: [row for (row,) in db.execute(passing, given)]
            )
            if are_all or len(ids) == _COMPARED:  # a narrow filter leaves too few
                listed = "SELECT value FROM json_each(?)"
                return await self.corpus.compared(vector, listed, [as_json(ids)], limit)
        return await super().by_vector(vector, limit)

    def _telling(self, db: Connection, query: str) -> str:
        """Matches a rarer word, or all of several common ones. Empty if no word is common."""
        beyond = f"{_MATCHING} LIMIT 1 OFFSET {_COMMON}"
        terms = match_terms(query)
        common = [term for term in terms if db.execute(beyond, (term, *self.span)).fetchall()]
        if not 0 < len(common) < len(terms):
            return ""
        together = [f"({' AND '.join(common)})"] if len(common) > 1 else []
        return " OR ".join([*(term for term in terms if term not in common), *together])
