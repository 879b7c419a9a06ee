"""Searching sessions on PostgreSQL: in its index, or without one in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.tasks import all_of
from treadle.store.corpus import EVERYTHING, Vector
from treadle.store.database import Database
from treadle.store.hits import TRIES_PER_MESSAGE, Hit, gathered, passages_of, snippet, start_of
from treadle.store.passages import unprepared
from treadle.store.postgres import index_upkeep
from treadle.store.postgres.corpus import PostgresCorpus
from treadle.store.postgres.session_indexer import SessionIndexer
from treadle.store.rows import read_page, row_id
from treadle.store.search import OF_OWNER, Passages, SearchIndex, session_span
from treadle.store.sql import Connection, Listed
from treadle.store.word_index import WordIndex, WordIndexes

_MOST_RANKED, _READ_AT_ONCE = 50_000, 50
_BYTES_IN_MEMORY = 32_000_000  # of one session
_ONE_AT_A_TIME = (
    "This server searches one session at a time. Name a session, or have its operator set "
    "storage.postgres.search_indexes: true, which lets the database read the words of messages."
)


@dataclass(frozen=True)
class _Indexed(Passages):
    corpus: PostgresCorpus

    def ranked(self, terms: list[str], limit: int, db: Connection) -> dict[int, Hit]:
        scored, values = self.corpus.scored(self, terms)
        order = "ORDER BY has_all DESC, score DESC, id DESC"
        placed = (
            f"SELECT hit.*, seq, row_number() OVER (PARTITION BY rowid >> 32, seq {order}) AS place"
            f" FROM ({scored}) hit JOIN passages ON rowid = id"
        )
        query = f"SELECT id, seq FROM ({placed}) placed WHERE place <= ? {order} LIMIT ?"
        found = db.execute(query, (*values, TRIES_PER_MESSAGE, _MOST_RANKED))
        rows, index = [row for row, seq in found if self.is_wanted(seq)], WordIndex.of()

        def best() -> Iterator[tuple[int, Hit]]:
            for start in range(0, len(rows), _READ_AT_ONCE):
                some = rows[start : start + _READ_AT_ONCE]
                whole = _whole(db, some)
                index.add({row: (hit.passage,) for row, hit in whole.items()})
                yield from ((row, whole[row]) for row in some if row in whole)

        return gathered(best(), partial(snippet, index.db, "texts", terms), limit, self.is_wanted)

    def starts(self, rows: list[int], db: Connection) -> dict[int, Hit]:
        whole = _whole(db, rows)
        return {row: hit._replace(passage=start_of(hit.passage)) for row, hit in whole.items()}


def _whole(db: Connection, rows: list[int]) -> dict[int, Hit]:
    query = (
        "SELECT rowid, id, seq, speaker, at, text FROM passages "
        "JOIN sessions ON number = rowid >> 32 WHERE rowid = ANY(?)"
    )
    return {
        row: Hit(session_id, seq, who, at, text.decode())
        for row, session_id, seq, who, at, text in db.execute(query, [Listed(rows)])
    }


@dataclass(frozen=True, kw_only=True)
class _InMemory(Passages):
    """Of one session."""

    indexes: WordIndexes
    whole: dict[int, str]

    def ranked(self, terms: list[str], limit: int, db: Connection) -> dict[int, Hit]:
        session = self.span[0] >> 32
        query = (
            "SELECT id, last_seq FROM sessions "
            "WHERE number = ? AND owner = ? AND deleted_at IS NULL"
        )
        if not (found := db.execute(query, (session, *self.values)).fetchone()):
            return {}
        ranking = (
            "SELECT rowid, seq, speaker, at FROM texts(?) ORDER BY "
            "rowid IN (SELECT rowid FROM texts(?)) DESC, bm25(texts), rowid DESC"
        )
        with self.indexes.using(session) as index:
            _bring_up_to(found[1], session, index, db)
            rows = index.db.execute(ranking, (" OR ".join(terms), " AND ".join(terms))).fetchall()
            best = ((row, Hit(found[0], *place)) for row, *place in rows)
            hits = gathered(best, partial(snippet, index.db, "texts", terms), limit, self.is_wanted)
            for row in hits:
                (text,) = index.db.execute(
                    "SELECT text FROM texts WHERE rowid = ?", [row]
                ).fetchone()
                self.whole[row] = unprepared(text)
        return hits

    async def by_vector(self, vector: Vector, limit: int) -> list[tuple[int, float]]:
        return []

    async def texts(self, ids: Sequence[int]) -> dict[int, str]:
        return {row: self.whole[row] for row in ids}


def _bring_up_to(last: int, session: int, index: WordIndex, db: Connection) -> None:
    later = "sum(length(body)) OVER (ORDER BY id DESC) - length(body) AS later"
    sized = f"SELECT id, {later} FROM entries WHERE id BETWEEN ? AND ?"
    if index.mark >= last:
        return
    span = row_id(session, index.mark + 1), row_id(session, last)
    query = f"SELECT min(id) FROM ({sized}) sized WHERE later < {_BYTES_IN_MEMORY}"
    if skipped := (db.execute(query, span).fetchone()[0] or span[0]) - span[0]:
        log.warning("a session is too large to search whole without search_indexes")
        index.mark += skipped
    while entries := read_page(db, session, index.mark + 1, last, messages=False):
        added = (each for entry in entries for each in passages_of(entry))
        index.add(dict(enumerate(added, max(index.sizes, default=0) + 1)))
        index.mark = entries[-1].seq
        index.drop_oldest(2 * _BYTES_IN_MEMORY)  # passages overlap


class PostgresSearchIndex(SearchIndex):
    corpus: PostgresCorpus

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.corpus = PostgresCorpus(database, "passages")
        self._indexer = SessionIndexer(self.corpus)
        self._in_memory = WordIndexes("text, seq UNINDEXED, speaker UNINDEXED, at UNINDEXED")

    async def note_backlog(self) -> None:
        """The backlog is nobody's own, and one replica looks for it all the time."""
        if self._database.indexes_words:
            await index_upkeep.claim(self._database)

    async def keep_up(self) -> None:
        await all_of([super().keep_up(), index_upkeep.keep(self._database, self._indexer)])

    async def _among(
        self, owner: str, session: int | None, is_wanted: Callable[[int], bool]
    ) -> Passages:
        span = session_span(session) if session else EVERYTHING
        if self._database.indexes_words:
            await self._indexer.catch_up(owner, session)
            # The user's own rows are found by an index, also where the server acts for nobody.
            return _Indexed(
                self.corpus, f"owner = ? AND {OF_OWNER}", (owner, owner), span, is_wanted
            )
        if not session:
            raise TreadleError(Code.FAILED_PRECONDITION, _ONE_AT_A_TIME, "search_indexes_off")
        return _InMemory(
            self.corpus, OF_OWNER, (owner,), span, is_wanted, indexes=self._in_memory, whole={}
        )

    async def _index(self, sessions: list[int]) -> set[int]:
        for session in sessions:
            await self._indexer.index(session)
        return set()
