"""What an operator asks of the store: which turns need attention, and how much room is left."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.core.entries import Ended
from treadle.core.records import SessionKey
from treadle.store.connection import wal_of
from treadle.store.rows import BODY, LAST_SEQ, OF_SESSION, row_id
from treadle.store.sql import Connection

_FULL_BYTES, _LOW_BYTES = 16 * 2**20, 512 * 2**20
# CROSS JOIN fixes the order, so that neither query reads the turns that went well long ago.
_OPEN = """
    SELECT s.owner, s.id, t.id, t.agent_id
    FROM turns t INDEXED BY open_turns CROSS JOIN sessions s ON s.number = t.id >> 32
    WHERE t.outcome IS NULL AND s.deleted_at IS NULL ORDER BY t.id
"""
_FAILED = f"""
    SELECT s.owner, s.id, t.id, t.agent_id FROM sessions s CROSS JOIN turns t ON {OF_SESSION}
    WHERE s.updated_at >= ? AND s.deleted_at IS NULL AND t.outcome = 'failed'
    ORDER BY t.id DESC LIMIT 2000
"""
_OF_TURN = "e.id BETWEEN ? AND ? AND e.turn = ?"
_LAST_AT = f"SELECT at FROM entries e WHERE {_OF_TURN} ORDER BY e.id DESC LIMIT 1"
_LAST_BODY = f"SELECT at, body FROM entries e WHERE {_OF_TURN} ORDER BY e.id DESC LIMIT 1"
_WAITING = """
    SELECT a.id, e.turn, a.name FROM approvals a CROSS JOIN entries e USING (id)
    WHERE a.decision IS NULL ORDER BY a.id DESC
"""


class TurnSighting(NamedTuple):
    session: SessionKey
    number: int
    agent_id: str
    last_entry_at: float
    approval: str  # that it waits for


class TurnCensus(NamedTuple):
    running: int = 0
    queued: int = 0
    waiting: tuple[TurnSighting, ...] = ()
    stuck: tuple[TurnSighting, ...] = ()
    set_aside: tuple[TurnSighting, ...] = ()


class Room(NamedTuple):
    size: int
    free: int

    @property
    def is_full(self) -> bool:
        return self.free < _FULL_BYTES

    @property
    def is_low(self) -> bool:
        """A backup, as before a migration, needs the store's size again."""
        return self.free < max(_LOW_BYTES, self.size)


def count_turns(db: Connection, *, stuck_before: float, set_aside_since: float) -> TurnCensus:
    """Of a session's open turns, the first runs and the others queue."""
    first: dict[SessionKey, TurnSighting] = {}
    opened = list(_open(db))
    for turn in opened:
        first.setdefault(turn.session, turn)
    oldest_first = sorted(first.values(), key=lambda turn: turn.last_entry_at)
    waiting = tuple(turn for turn in oldest_first if turn.approval)
    stuck = tuple(t for t in oldest_first if not t.approval and t.last_entry_at < stuck_before)
    return TurnCensus(
        running=len(first) - len(waiting) - len(stuck),
        queued=len(opened) - len(first),
        waiting=waiting,
        stuck=stuck,
        set_aside=tuple(sorted(_set_aside(db, set_aside_since), key=lambda t: -t.last_entry_at)),
    )


def room_for(database: Path) -> Room:
    """Blocks. Neither the file nor its folder need exist."""
    size, free = 0, 0
    for file in (database, wal_of(database)):
        with suppress(OSError):
            size += file.stat().st_size
    for folder in database.absolute().parents:
        with suppress(OSError):
            free = shutil.disk_usage(folder).free
            break
    return Room(size, free)


def _open(db: Connection) -> Iterator[TurnSighting]:
    asked = {row_id(row >> 32, turn): name for row, turn, name in db.execute(_WAITING).fetchall()}
    for owner, name, row, agent_id in db.execute(_OPEN).fetchall():
        for (at,) in db.execute(_LAST_AT, _span(row)).fetchall():
            yield TurnSighting(
                SessionKey(owner, name), row & LAST_SEQ, agent_id, at, asked.get(row, "")
            )


def _set_aside(db: Connection, since: float) -> Iterator[TurnSighting]:
    for owner, name, row, agent_id in db.execute(_FAILED, (since,)).fetchall():
        for at, body in db.execute(_LAST_BODY, _span(row)).fetchall():
            if (
                at >= since
                and isinstance(end := BODY.decode(body), Ended)
                and end.cause == "crash_loop"
            ):
                yield TurnSighting(SessionKey(owner, name), row & LAST_SEQ, agent_id, at, "")


def _span(turn_row: int) -> tuple[int, int, int]:
    return turn_row, turn_row | LAST_SEQ, turn_row & LAST_SEQ
