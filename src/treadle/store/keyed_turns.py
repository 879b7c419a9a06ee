"""Listing the turns whose idempotency keys begin alike."""

from collections.abc import Sequence
from typing import Any

from treadle.core.records import SessionKey, TurnRecord
from treadle.store.database import Database
from treadle.store.rows import LAST_SEQ
from treadle.store.sql import Connection, Listed

_FROM = """
    FROM turns t JOIN sessions s ON s.number = t.id >> 32 JOIN entries e ON e.id = t.id
    WHERE t.owner = ?1 AND t.idempotency_key >= ?2 AND t.idempotency_key < ?3
    AND s.deleted_at IS NULL AND ?4 IN ('', s.id)
    AND (?5 OR t.outcome IN (SELECT value FROM json_each(?6)))
"""


async def keyed_turns(
    database: Database,
    owner: str,
    prefix: str,
    session_id: str,
    outcomes: Sequence[str],
    *,
    offset: int,
    limit: int,
) -> tuple[list[TurnRecord], int]:
    """The newest first, and how many match in all. With no `outcomes`, turns in any state."""
    beyond = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    values = owner, prefix, beyond, session_id, not outcomes, Listed(outcomes)

    def read(db: Connection) -> tuple[list[Any], int]:
        page = f"SELECT s.id, t.id {_FROM} ORDER BY e.at DESC, t.id DESC LIMIT ?7 OFFSET ?8"
        rows = db.execute(page, (*values, limit, offset)).fetchall()
        return rows, db.execute(f"SELECT count(*) {_FROM}", values).fetchall()[0][0]

    rows, total = await database.read(read)
    return [TurnRecord(SessionKey(owner, name), row & LAST_SEQ) for name, row in rows], total
