"""Cutting sessions into passages, which any replica may do at any time.

Each commit moves a session's mark on from where its maker found it, so none is written twice.
"""

import asyncio
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.tasks import in_daemon_thread
from treadle.store.corpus import EVERYTHING
from treadle.store.hits import EMBEDDED_PER_MESSAGE, passages_of
from treadle.store.postgres.corpus import NewRow, PostgresCorpus
from treadle.store.postgres.words import words_of
from treadle.store.rows import DOOMED, read_page, row_id
from treadle.store.sql import Connection, Secret

_PASSAGES_A_COMMIT, _SESSIONS_AT_ONCE = 256, 1_000
_MARKED = (
    "sessions s LEFT JOIN indexed_sessions i ON i.session = s.number "
    f"WHERE deleted_at IS DISTINCT FROM {DOOMED}"
)


class _Mark(NamedTuple):
    seq: int  # of the last entry that is done
    passages: int  # of the entries up to that one
    written: int  # with those of later entries


class _State(NamedTuple):
    owner: str
    last_seq: int
    mark: _Mark


class SessionIndexer:
    def __init__(self, corpus: PostgresCorpus) -> None:
        self._corpus, self._database = corpus, corpus.database
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def catch_up(self, owner: str | None = None, session: int | None = None) -> None:
        """On what any replica has written so far. With no owner, for everybody."""
        given = {"s.owner = ?": owner, "number = ?": session}
        terms = {term: value for term, value in given.items() if value is not None}
        where = " AND ".join([_MARKED, "coalesce(i.seq, 0) < last_seq", *terms, "number > ?"])
        query = f"SELECT number FROM {where} ORDER BY number LIMIT {_SESSIONS_AT_ONCE}"

        def behind(after: int, db: Connection) -> list[int]:
            return [number for (number,) in db.execute(query, (*terms.values(), after))]

        page = await self._database.read(partial(behind, 0))
        while page:
            for number in page:
                await self.index(number)
            is_full = len(page) == _SESSIONS_AT_ONCE
            page = await self._database.read(partial(behind, page[-1])) if is_full else []

    async def index(self, session: int) -> None:
        async with self._locks.setdefault(session, asyncio.Lock()):
            state = await self._database.read(partial(_state, session))
            goal = state.last_seq if state else 0
            while state and state.mark.seq < goal:
                try:
                    state = await self._index_page(session, state)
                except TreadleError as error:
                    if error.code != Code.DATA_LOSS:
                        raise
                    log.error("cannot index a session", why=error.loggable)
                    return

    async def _index_page(self, session: int, state: _State) -> _State | None:
        (owner, last, mark), database = state, self._database
        entries = await database.read(
            lambda db: read_page(db, session, mark.seq + 1, last, messages=False)
        )
        placed = await in_daemon_thread(
            lambda: [pair for entry in entries for pair in enumerate(passages_of(entry))]
        )

        def rows_from(start: int) -> list[NewRow]:
            some = placed[start - mark.passages :][:_PASSAGES_A_COMMIT]
            return [
                NewRow(
                    *(row_id(session, count), owner, each.text, words_of(each.text)),
                    {"seq": each.seq, "speaker": Secret(each.speaker), "at": each.at},
                    wants_vector=place < EMBEDDED_PER_MESSAGE,
                )
                for count, (place, each) in enumerate(some, start + 1)
            ]

        total, old = mark.passages + len(placed), mark
        while old.seq == mark.seq:
            rows = await in_daemon_thread(partial(rows_from, old.written))
            new = old._replace(written=old.written + len(rows))
            if new.written >= total:
                new = _Mark(entries[-1].seq if entries else last, total, new.written)
            if not await database.write(partial(self._write, session, old, new, rows)):
                return await database.read(partial(_state, session))
            self._corpus.note(*EVERYTHING)
            old = new
        return state._replace(mark=old)

    def _write(
        self, session: int, old: _Mark, new: _Mark, rows: list[NewRow], db: Connection
    ) -> bool:
        """False if another replica was quicker, or the session is being purged."""
        if not (state := _state(session, db)) or state.mark != old:
            return False
        db.execute(
            "INSERT INTO indexed_sessions VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET seq = excluded.seq, passages = excluded.passages, written = excluded.written",
            (session, state.owner, *new),
        )
        self._corpus.add(db, rows)
        return True


def _state(session: int, db: Connection) -> _State | None:
    mark = ", ".join(f"coalesce(i.{name}, 0)" for name in _Mark._fields)
    query = f"SELECT s.owner, last_seq, {mark} FROM {_MARKED} AND number = ?"
    row = db.execute(query, (session,)).fetchone()
    return _State(row[0], row[1], _Mark(*row[2:])) if row else None
