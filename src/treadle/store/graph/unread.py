"""The durable mark of extraction: which of the users' messages are still to be read."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from treadle.core.entries import Entry
from treadle.core.errors import Code, TreadleError
from treadle.store.database import Database
from treadle.store.graph.records import ANY_OF, Origin, Scope
from treadle.store.rows import LAST_SEQ, read_page, row_id
from treadle.store.sql import Connection, Listed

_PAGE = 500
_READY = """
unread_messages u JOIN turns t ON t.id = u.turn JOIN sessions s ON s.number = u.id >> 32
WHERE t.outcome IS NOT NULL AND s.deleted_at IS NULL
"""


class Waiting(NamedTuple):
    seq: int
    tool_calls: int
    tries: int


class Unread:
    """Only a turn that is taken adds a row, so what a fork or an import copied is never read."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, scope: Scope, message: Origin, turn: int) -> None:
        query = "INSERT INTO unread_messages VALUES (?, ?, ?, ?, ?, 0, 0) ON CONFLICT DO NOTHING"
        row = _id(message), *scope, row_id(message.session, turn), time.time()
        await self._database.write(lambda db: db.execute(query, row).rowcount)

    async def count_calls(self, message: Origin, calls: int) -> None:
        query, values = (
            "UPDATE unread_messages SET tool_calls = ? WHERE id = ?",
            (calls, _id(message)),
        )
        await self._database.write(lambda db: db.execute(query, values).rowcount)

    async def count_try(self, messages: Sequence[Origin]) -> None:
        query = f"UPDATE unread_messages SET tries = tries + 1 WHERE id {ANY_OF}"
        ids = Listed(map(_id, messages))
        await self._database.write(lambda db: db.execute(query, (ids,)).rowcount)

    async def give_up(self, session: int, agent_id: str, tries: int = 0) -> int:
        """On those that had so many tries. Returns how many they were."""
        query = (
            "DELETE FROM unread_messages WHERE id BETWEEN ? AND ? AND agent_id = ? AND tries >= ?"
        )
        values = *_span(session), agent_id, tries
        return await self._database.write(lambda db: int(db.execute(query, values).rowcount))

    async def waiting(self, session: int, agent_id: str) -> list[Waiting]:
        """Of turns that have ended, the oldest first."""
        query = (
            f"SELECT u.id & {LAST_SEQ}, u.tool_calls, u.tries FROM {_READY} "
            f"AND u.id BETWEEN ? AND ? AND u.agent_id = ? ORDER BY u.id LIMIT {_PAGE}"
        )
        values = *_span(session), agent_id
        rows = await self._database.read(lambda db: db.execute(query, values).fetchall())
        return [Waiting(*row) for row in rows]

    async def sessions(self, quiet_since: float, after: tuple[int, str]) -> list[tuple[int, Scope]]:
        """A page of those whose messages have all waited since then, by session and agent.

        Among replicas, also those whose last turn was taken by one that is gone.
        """
        is_left = " OR NOT is_alive(max(s.holder))" * self._database.fleet.is_shared
        query = (
            f"SELECT s.number, u.owner, u.agent_id FROM {_READY} "
            "AND (s.number, u.agent_id) > (?, ?) "
            f"GROUP BY 1, 2, 3 HAVING max(u.at) <= ?{is_left} ORDER BY 1, 3 LIMIT {_PAGE}"
        )
        values = *after, quiet_since
        rows = await self._database.read(lambda db: db.execute(query, values).fetchall())
        return [(session, Scope(owner, agent_id)) for session, owner, agent_id in rows]

    async def with_previous(self, session: int, seq: int) -> list[Entry]:
        """That message, after the one before it. Empty if the session was purged."""
        query = (
            f"SELECT id & {LAST_SEQ} FROM entries WHERE id BETWEEN ? AND ? AND is_message "
            "ORDER BY id DESC LIMIT 2"
        )

        def read(db: Connection) -> list[Entry]:
            rows = db.execute(query, (row_id(session, 0), row_id(session, seq))).fetchall()
            pages = (read_page(db, session, at, at, messages=True) for (at,) in reversed(rows))
            found = [entry for page in pages for entry in page]
            return found if found and found[-1].seq == seq else []

        return await self._database.read(read)


def mark_read(db: Connection, messages: Sequence[Origin]) -> None:
    if drop(db, messages) != len(messages):
        raise TreadleError(Code.ABORTED, "A message was withdrawn while it was being read.")


def drop(db: Connection, messages: Sequence[Origin]) -> int:
    ids = Listed(map(_id, messages))
    return int(db.execute(f"DELETE FROM unread_messages WHERE id {ANY_OF}", (ids,)).rowcount)


def _id(message: Origin) -> int:
    return row_id(message.session, message.seq)


def _span(session: int) -> tuple[int, int]:
    return row_id(session, 0), row_id(session, LAST_SEQ)
