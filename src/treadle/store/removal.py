"""Taking sessions out of sight, bringing them back, and purging them.

A purge first marks, which is quick and final. Then it erases in short commits, between which
other sessions go on. Whatever a crash leaves marked is erased after the next start.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from treadle.core.errors import TreadleError
from treadle.core.records import SessionKey
from treadle.store.database import Database
from treadle.store.fleet import SESSIONS
from treadle.store.rows import DELETED, DOOMED, LAST_SEQ, UNFINISHED, row_id
from treadle.store.scope import as_server
from treadle.store.separators import renew_separators
from treadle.store.sql import Connection, is_postgres

_COMMIT_SECONDS = 0.01  # of erasing in one commit, which turns have to wait for
_CALLER_SECONDS = 5
_COPY_SECONDS = 3_600  # for which another replica may still be at work on one
_PAGE = 500
_WAL_TRIES, _WAL_PAUSE_SECONDS = 5, 0.05
# No caller has an empty name, so the id is free at once. A new epoch fails any late append.
_DOOM = (
    f"UPDATE sessions SET deleted_at = {DOOMED}, owner = '', id = CAST(number AS TEXT), name = '', "
    "metadata = '{}', epoch = epoch + 1"
)
_HAS_OPEN_TURN = "number IN (SELECT id >> 32 FROM turns WHERE outcome IS NULL)"
_DOOMED_UPLOAD = f"id IS NULL AND updated_at = {DOOMED}"


def _some(table: str, where: str, rows: int) -> str:
    chosen = f"SELECT rowid FROM {table} WHERE {where} LIMIT {rows}"
    return f"DELETE FROM {table} WHERE rowid IN ({chosen})"


def _artifact_steps(where: str) -> tuple[str, ...]:
    chunks = f"artifact IN (SELECT number FROM artifacts WHERE {where})"
    return _some("artifact_chunks", chunks, 1), _some("artifacts", where, 1)


_SPAN = "id BETWEEN :first AND :last"
_DERIVED = "number IN (SELECT memory FROM memory_sources WHERE session = :number)"
_CUT_OUT = _some("passages", f"row{_SPAN}", 1)  # slow in FTS5, which cuts out each word
_ON_POSTGRES = {_CUT_OUT: _some("passages", f"row{_SPAN}", 256)}
_SESSION_STEPS = (
    _some("unread_messages", _SPAN, 256),
    _some("memories", _DERIVED, 1),  # the schema erases what only they supported
    _some("approvals", _SPAN, 256),
    _some("turns", _SPAN, 256),
    _some("entries", f"{_SPAN} ORDER BY id DESC", 16),  # so that a reader sees no gap
    _CUT_OUT,
    _some("passages_signs", _SPAN, 64),
    *_artifact_steps("session = :number"),
    "DELETE FROM participation WHERE session = :number",
    "DELETE FROM sessions WHERE number = :number",
)


class Found(NamedTuple):
    number: int
    key: SessionKey
    messages: int
    deleted_at: float | None


class Choice(Struct, frozen=True):
    """Sessions that meet all of these."""

    owner: str | None = None
    id: str | None = None
    idle_since: float | None = None  # in sight, with no open turn and no change after this
    deleted_before: float | None = None
    root: int | None = None  # the session that began them; 0 for those that users began

    @property
    def takes_busy_sessions(self) -> bool:
        return self.idle_since is None and self.deleted_before is None

    def condition(self) -> tuple[str, list[object]]:
        terms = {
            "owner = ?": self.owner,
            "id = ?": self.id,
            "root = ?": self.root,
            f"deleted_at IS NULL AND updated_at < ? AND NOT {_HAS_OPEN_TURN}": self.idle_since,
            f"{DELETED} AND deleted_at < ?": self.deleted_before,
        }
        given = {term: value for term, value in terms.items() if value is not None}
        return " AND ".join([f"deleted_at IS DISTINCT FROM {DOOMED}", *given]), list(given.values())


class Removal:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._erasing = asyncio.Lock()  # or many purges would share one long commit
        self.is_behind = asyncio.Event()  # says to call `finish_purges` soon
        self._finishing = asyncio.Lock()
        self._wal_has_remains = self._index_has_remains = True  # for all we know after a start

    async def find(self, choice: Choice) -> AsyncIterator[Found]:
        """The newest first, so sessions that are made meanwhile do not prolong it."""
        below = 2**63 - 1
        while page := await self._page(choice, below):
            for found in page:
                yield found
            below = page[-1].number

    async def hide(self, number: int, choice: Choice) -> bool:
        """This and the next two return False if the session is no longer one of `choice`."""
        change = "UPDATE sessions SET deleted_at = coalesce(deleted_at, ?), epoch = epoch + 1"
        return await self._mark(change, [time.time()], number, choice)

    async def bring_back(self, number: int, choice: Choice) -> bool:
        """It counts as changed now, or retention would take it again at once."""
        change = "UPDATE sessions SET deleted_at = NULL, updated_at = ?"
        return await self._mark(change, [time.time()], number, choice)

    async def doom(self, number: int, choice: Choice) -> bool:
        return await self._mark(_DOOM, [], number, choice)

    async def recover_copies(self, older_than: float = _COPY_SECONDS) -> None:
        """Dooms the forks that a process was making when it died."""
        if await self._numbers(UNFINISHED):
            query = f"{_DOOM} WHERE deleted_at = {UNFINISHED} AND created_at < ?"
            before = time.time() - older_than
            await self._database.write(lambda db: db.execute(query, (before,)).rowcount)

    async def recover(self) -> None:
        """At the start of a server that is alone: ends what the last process left undone."""
        await self.recover_copies(-math.inf)
        with suppress(TreadleError):  # a full disk must not stop the start; a later call does it
            await self.clear_wal()

    async def doom_uploads(self, owner: str) -> None:
        query = (
            f"UPDATE artifacts SET id = NULL, updated_at = {DOOMED} "
            "WHERE owner = ? AND session IS NULL"
        )
        await self._database.write(lambda db: db.execute(query, (owner,)).rowcount)

    async def erase_soon(self, number: int) -> bool:
        """A doomed session. False if that takes long, and the rest is left to `finish_purges`."""
        try:
            async with asyncio.timeout(_CALLER_SECONDS):
                query = "SELECT number FROM sessions WHERE root > 0 AND root = ?"
                under = await self._database.read(lambda db: db.execute(query, [number]).fetchall())
                for (each,) in (*under, (number,)):
                    await self.erase(each)
        except TimeoutError:
            self.is_behind.set()
            return False
        return await self.clear_wal()

    async def erase(self, number: int) -> None:
        """A doomed session. The WAL still has its pages, until `clear_wal`."""
        span = {"number": number, "first": row_id(number, 0), "last": row_id(number, LAST_SEQ)}
        await self._in_short_commits(_SESSION_STEPS, span)

    async def finish_purges(self) -> bool:
        """Erases all that is doomed, and its last traces. Returns what `clear_wal` does."""
        async with self._finishing:
            for number in await self._numbers(DOOMED):
                await self.erase(number)
            query = f"SELECT 1 FROM artifacts WHERE {_DOOMED_UPLOAD} LIMIT 1"
            if await self._database.read(lambda db: db.execute(query).fetchall()):
                await self._in_short_commits(_artifact_steps(_DOOMED_UPLOAD), {})
            if self._index_has_remains:
                await self._renew_separators()
            return await self.clear_wal()

    def note_remains(self) -> None:
        """Something else was erased, which the WAL and the separators may still hold."""
        self._wal_has_remains = self._index_has_remains = True

    async def clear_wal(self) -> bool:
        """False if a long reader, such as a backup, is in the way. Then a later call does it."""
        for _ in range(_WAL_TRIES):
            async with self._erasing:
                if not self._wal_has_remains or await self._database.empty_wal():
                    self._wal_has_remains = False
                    return True
            await asyncio.sleep(_WAL_PAUSE_SECONDS)
        return False

    async def _renew_separators(self) -> None:
        self._index_has_remains = False  # first, so that a purge meanwhile earns another pass
        try:
            if await renew_separators(self._database):
                self._wal_has_remains = True
        except BaseException:
            self._index_has_remains = self._wal_has_remains = True
            raise

    async def _in_short_commits(self, steps: Sequence[str], values: dict[str, int]) -> None:
        is_done = False
        while not is_done:
            async with self._erasing:
                try:
                    with as_server():  # or another user's rows would outlive their session
                        is_done = await self._database.write(partial(_erase_some, steps, values))
                finally:
                    self._wal_has_remains = self._index_has_remains = True

    async def _mark(self, change: str, values: list[object], number: int, choice: Choice) -> bool:
        where, wanted = choice.condition()
        query, given = f"{change} WHERE number = ? AND {where}", [*values, number, *wanted]
        under = f"{change} WHERE root > 0 AND root = ? AND deleted_at IS DISTINCT FROM {DOOMED}"

        def mark(db: Connection) -> bool:
            if is_marked := db.execute(query, given).rowcount == 1:
                db.execute(under, [*values, number])  # the sessions that it began share its fate
            return is_marked

        is_marked = await self._database.write(mark)
        self._database.fleet.tell(SESSIONS, str(number))
        return is_marked

    async def _page(self, choice: Choice, below: int) -> list[Found]:
        where, values = choice.condition()
        query = (
            "SELECT number, owner, id, messages, deleted_at FROM sessions "
            f"WHERE number < ? AND {where} ORDER BY number DESC LIMIT {_PAGE}"
        )
        rows = await self._database.read(lambda db: db.execute(query, [below, *values]).fetchall())
        return [Found(row[0], SessionKey(row[1], row[2]), row[3], row[4]) for row in rows]

    async def _numbers(self, mark: int) -> list[int]:
        query = "SELECT number FROM sessions WHERE deleted_at = ?"
        rows = await self._database.read(lambda db: db.execute(query, (mark,)).fetchall())
        return [number for (number,) in rows]


def _erase_some(steps: Sequence[str], values: dict[str, int], db: Connection) -> bool:
    """True if nothing is left."""
    deadline = time.monotonic() + _COMMIT_SECONDS
    for step in [_ON_POSTGRES.get(s, s) for s in steps] if is_postgres(db) else steps:
        while db.execute(step, values).rowcount:
            if time.monotonic() > deadline:
                return False
    return True
