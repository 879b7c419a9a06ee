"""The full-text index over messages and tool results.

It is filled in batches behind the journal, which keeps it out of every turn's commits. A search
first lets it catch up, so it always finds everything.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.store.corpus import EVERYTHING, Corpus, Find, Selection, Span, Vector
from treadle.store.database import Database
from treadle.store.hits import (
    EMBEDDED_PER_MESSAGE,
    PER_MESSAGE,
    Hit,
    gathered,
    passages_of,
    snippet,
    start_of,
)
from treadle.store.passages import match_terms
from treadle.store.rows import DOOMED, LAST_SEQ, read_page, row_id
from treadle.store.sql import Connection

_GATHER_SECONDS = 1.0
_SESSIONS_AT_ONCE = 64
_PASSAGES_AT_ONCE = 256  # in one commit, which turns have to wait for
_AMONG_THE_FIRST = (
    "NOT EXISTS (SELECT 1 FROM passages AS earlier "
    f"WHERE earlier.rowid = passages.rowid - {EMBEDDED_PER_MESSAGE} AND earlier.seq = passages.seq)"
)
# Others' passages are left out before the ranking, unless listing one's own sessions costs more.
_MAY_BE_THEIRS = (
    "(EXISTS (SELECT 1 FROM sessions WHERE owner = ?5 LIMIT 1 OFFSET 2000) "
    "OR rowid >> 32 IN (SELECT number FROM sessions WHERE owner = ?5))"
)
OF_OWNER = "({id}) >> 32 IN (SELECT number FROM sessions WHERE owner = ? AND deleted_at IS NULL)"


@dataclass
class _Backlog:
    rows: list[tuple[int, str, int, str, float]] = field(default_factory=list)
    marks: list[tuple[int, int, int]] = field(default_factory=list)  # seq, passages, session
    unfinished: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Passages(Selection):
    """For one search, whose hits it gathers."""

    is_wanted: Callable[[int], bool] = bool
    hits: dict[int, Hit] = field(default_factory=dict)

    async def by_words(self, query: str, limit: int) -> list[int]:
        """Those with every word first, then by BM25."""
        if not (terms := match_terms(query)):
            return []
        found = await self.corpus.database.read(partial(self.ranked, terms, limit))
        self.hits.update(found)
        return list(found)

    async def by_vector(self, vector: Vector, limit: int) -> list[tuple[int, float]]:
        nearest = await super().by_vector(vector, limit)
        found = await self.corpus.database.read(partial(self.starts, [row for row, _ in nearest]))
        self.hits.update(found | self.hits)
        return [pair for pair in nearest if pair[0] in found and self.is_wanted(found[pair[0]].seq)]

    def ranked(self, terms: list[str], limit: int, db: Connection) -> dict[int, Hit]:
        among = _MAY_BE_THEIRS if self.span == EVERYTHING else "TRUE"
        # A session's row costs a page to decrypt, so it is read only for the rows that are taken.
        # The LIMIT, which limits nothing, keeps SQLite from joining before it sorts.
        best = db.execute(
            "SELECT best.row, sessions.id FROM (SELECT rowid AS row FROM passages(?1) "
            f"WHERE rowid BETWEEN ?2 AND ?3 AND {among} ORDER BY "
            # By BM25 alone, a short text that repeats two words beats a longer one with all three.
            "rowid IN (SELECT rowid FROM passages(?4) WHERE rowid BETWEEN ?2 AND ?3) DESC, "
            "bm25(passages), rowid DESC LIMIT -1) AS best "
            "CROSS JOIN sessions ON number = best.row >> 32 "
            "WHERE owner = ?5 AND deleted_at IS NULL",
            (" OR ".join(terms), *self.span, " AND ".join(terms), *self.values),
        )
        query = "SELECT seq, speaker, at FROM passages WHERE rowid = ?"
        placed = (
            (row, Hit(session_id, *place))
            for row, session_id in best
            for place in db.execute(query, (row,)).fetchall()  # none if purged meanwhile
        )
        with closing(best):
            return gathered(placed, partial(snippet, db, "passages", terms), limit, self.is_wanted)

    def starts(self, rows: list[int], db: Connection) -> dict[int, Hit]:
        query = (
            "SELECT id, seq, speaker, at, text FROM passages "
            "CROSS JOIN sessions ON number = passages.rowid >> 32 WHERE passages.rowid = ?"
        )
        return {
            row: Hit(session_id, seq, who, at, start_of(text))
            for row in rows
            for session_id, seq, who, at, text in db.execute(query, (row,)).fetchall()
        }


def session_span(session: int) -> Span:
    return row_id(session, 0), row_id(session, LAST_SEQ)


def search_index(database: Database) -> "SearchIndex":
    if not database.fleet.is_shared:
        return SearchIndex(database)
    from treadle.store.postgres.search import PostgresSearchIndex

    return PostgresSearchIndex(database)


class SearchIndex:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.corpus = Corpus(database, "passages", _AMONG_THE_FIRST)
        self._behind: set[int] = set()
        self._has_work = asyncio.Event()
        self._indexing = asyncio.Lock()

    def note(self, session: int) -> None:
        """The session has new entries."""
        if not self._database.indexes_words:
            return
        self._behind.add(session)
        self._has_work.set()

    async def note_backlog(self) -> None:
        """What the last process left undone."""
        query = "SELECT number FROM sessions WHERE indexed_seq < last_seq"
        for (session,) in await self._database.read(lambda db: db.execute(query).fetchall()):
            self.note(session)

    async def keep_up(self) -> None:
        """Runs until cancelled."""
        while await self._has_work.wait():
            await asyncio.sleep(_GATHER_SECONDS)
            self._has_work.clear()
            try:
                await self._catch_up(self._behind)
            except TreadleError as error:
                log.error("cannot index; will try again", why=error.loggable)

    async def search(
        self,
        owner: str,
        session: int | None,
        query: str,
        limit: int,
        find: Find,
        is_wanted: Callable[[int], bool] = bool,
    ) -> list[Hit]:
        """In one session, or in all of the owner's."""
        among = await self._among(owner, session, is_wanted)
        hits: list[Hit] = []
        for match in await find(among, query, limit * PER_MESSAGE):
            hit = among.hits[match.id]
            if sum(other[:2] == hit[:2] for other in hits) < PER_MESSAGE:
                hits.append(hit)
        return hits[:limit]

    async def _among(
        self, owner: str, session: int | None, is_wanted: Callable[[int], bool]
    ) -> Passages:
        await self._catch_up(self._behind if session is None else [session])
        span = session_span(session) if session else EVERYTHING
        return Passages(self.corpus, OF_OWNER, (owner,), span, is_wanted)

    async def _catch_up(self, sessions: Iterable[int]) -> None:
        async with self._indexing:  # waits for a batch that is under way
            waiting = sorted(self._behind.intersection(sessions))
        while waiting:
            batch, waiting = waiting[:_SESSIONS_AT_ONCE], waiting[_SESSIONS_AT_ONCE:]
            async with self._indexing:
                self._behind.difference_update(batch)
                try:
                    unfinished = await self._index(batch)
                except BaseException:
                    for session in batch:
                        self.note(session)
                    raise
                for session in unfinished:
                    self.note(session)
            waiting += unfinished

    async def _index(self, sessions: list[int]) -> set[int]:
        backlog = await self._database.read(lambda db: _read_backlog(db, sessions))
        while len(backlog.rows) > _PASSAGES_AT_ONCE:
            await self._write(backlog.rows[:_PASSAGES_AT_ONCE], [])
            del backlog.rows[:_PASSAGES_AT_ONCE]
        await self._write(backlog.rows, backlog.marks)
        return backlog.unfinished

    async def _write(
        self, rows: list[tuple[int, str, int, str, float]], marks: list[tuple[int, int, int]]
    ) -> None:
        def write(db: Connection) -> None:
            numbers = {row[0] >> 32 for row in rows}
            query = (
                f"SELECT number FROM sessions WHERE deleted_at IS NOT {DOOMED} "
                f"AND number IN ({', '.join('?' * len(numbers))})"
            )
            unpurged = {number for (number,) in db.execute(query, list(numbers))}
            # After a crash, passages past the mark are made again, under the same ids.
            db.executemany(
                "REPLACE INTO passages (rowid, text, seq, speaker, at) VALUES (?, ?, ?, ?, ?)",
                [row for row in rows if row[0] >> 32 in unpurged],
            )
            db.executemany(
                "UPDATE sessions SET indexed_seq = ?, passage_count = ? WHERE number = ?", marks
            )

        if rows or marks:
            await self._database.write(write)
        for _, of_session in groupby((row[0] for row in rows), lambda row: row >> 32):
            ids = list(of_session)
            self.corpus.note(ids[0], ids[-1])


def _read_backlog(db: Connection, sessions: list[int]) -> _Backlog:
    backlog = _Backlog()
    marks = db.execute(
        "SELECT number, indexed_seq, last_seq, passage_count FROM sessions "
        f"WHERE indexed_seq < last_seq AND deleted_at IS NOT {DOOMED} "
        f"AND number IN ({', '.join('?' * len(sessions))}) ORDER BY number",
        sessions,
    )
    for session, done, last, count in marks.fetchall():
        if len(backlog.rows) < 8 * _PASSAGES_AT_ONCE:
            for entry in read_page(db, session, done + 1, last, messages=False):
                for passage in passages_of(entry):
                    count += 1
                    backlog.rows.append((row_id(session, count), *passage))
                done = entry.seq
            backlog.marks.append((done, count, session))
        if done < last:
            backlog.unfinished.add(session)
    return backlog
