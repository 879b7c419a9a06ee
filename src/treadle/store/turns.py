"""Finding turns, and their questions to people, without reading journals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from treadle.core.entries import Asked, Decided
from treadle.core.identity import TRIAL_USER
from treadle.core.records import ApprovalRecord, SessionKey, TurnRecord
from treadle.store.database import Database
from treadle.store.rows import LAST_SEQ, OF_SESSION, row_id

_TURNS = "SELECT s.owner, s.id, t.id FROM turns t JOIN sessions s ON s.number = t.id >> 32"
_APPROVALS = """
    SELECT s.owner, s.id, asked.turn, t.agent_id, a.at, asked.body, decided.body, r.agent_id
    FROM approvals a
    JOIN sessions s ON s.number = a.id >> 32
    JOIN entries asked ON asked.id = a.id
    JOIN turns t ON t.id = (s.number << 32) + asked.turn AND t.id >> 32 = s.number
    LEFT JOIN sessions r ON r.number = s.root
    LEFT JOIN entries decided ON decided.id = a.decision
"""


class RunFilter(NamedTuple):
    workflow: str = ""
    type: str = ""
    outcomes: Sequence[str] = ()  # with "" for a run that has not ended


class TurnIndex:
    """An owner of None means every user."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def with_key(self, owner: str, key: str) -> TurnRecord | None:
        where = "WHERE t.owner = ? AND idempotency_key = ? AND s.deleted_at IS NULL"
        rows = await self._rows(f"{_TURNS} {where}", owner, key)
        return _turn(*rows[0]) if rows else None

    async def page(
        self, owner: str | None, session: int, *, only_open: bool, offset: int, limit: int
    ) -> list[TurnRecord]:
        """Newer sessions first, and in each its newer turns. Session 0 means all."""
        span = (row_id(session, 0), row_id(session, LAST_SEQ)) if session else (0, 2**63 - 1)
        rows = await self._rows(
            f"{_TURNS} WHERE t.id BETWEEN ? AND ? AND coalesce(t.owner = ?, TRUE) "
            f"AND s.deleted_at IS NULL {'AND outcome IS NULL' if only_open else ''} "
            "ORDER BY t.id DESC LIMIT ? OFFSET ?",
            *(*span, owner, limit, offset),
        )
        return [_turn(*row) for row in rows]

    async def is_open(self, session: SessionKey, number: int) -> bool:
        where = f"s.owner = ? AND s.id = ? AND {OF_SESSION} AND t.id & {LAST_SEQ} = ?"
        return bool(
            await self._rows(f"{_TURNS} WHERE {where} AND outcome IS NULL", *session, number)
        )

    async def open_of(self, agent_id: str, owner: str | None = None) -> list[TurnRecord]:
        where = "t.agent_id = ? AND coalesce(t.owner = ?, TRUE) AND outcome IS NULL"
        query = f"{_TURNS} WHERE {where} AND s.deleted_at IS NULL ORDER BY t.id"
        return [_turn(*row) for row in await self._rows(query, agent_id, owner)]

    async def last_completed(self, agent_id: str, limit: int) -> list[TurnRecord]:
        """Of every user, the newest first. Those that a fork copied count in the original."""
        own = (
            f"{OF_SESSION} AND t.agent_id = ?1 AND t.outcome = 'completed' AND e.at >= s.created_at"
        )
        turns = f"turns t JOIN entries e ON e.id = t.id WHERE {own}"
        latest = (
            "SELECT number, owner, id, created_at FROM sessions s WHERE deleted_at IS NULL "
            "AND owner != ?3 AND number IN (SELECT session FROM participation WHERE agent_id = ?1) "
            f"AND EXISTS (SELECT 1 FROM {turns}) ORDER BY updated_at DESC LIMIT ?2"
        )
        query = f"SELECT s.owner, s.id, t.id FROM ({latest}) s, {turns}"
        rows = await self._rows(f"{query} ORDER BY e.at DESC LIMIT ?2", agent_id, limit, TRIAL_USER)
        return [_turn(*row) for row in rows]

    async def runs(
        self, owner: str | None, wanted: RunFilter, offset: int, limit: int
    ) -> tuple[list[TurnRecord], int]:
        """The newest first, and how many match in all."""
        outcomes = ", ".join("?" * len(wanted.outcomes))
        rest = (
            "JOIN runs r ON r.id = t.id WHERE coalesce(r.owner = ?, TRUE) AND s.deleted_at IS NULL "
            "AND ? IN ('', r.workflow) AND ? IN ('', r.type)"
        ) + (outcomes and f" AND coalesce(t.outcome, '') IN ({outcomes})")
        values = owner, wanted.workflow, wanted.type, *wanted.outcomes
        order = "ORDER BY r.at DESC, r.id DESC LIMIT ? OFFSET ?"
        rows = await self._rows(f"{_TURNS} {rest} {order}", *values, limit, offset)
        counted = await self._rows(f"SELECT count(*) FROM ({_TURNS} {rest}) found", *values)
        return [_turn(*row) for row in rows], counted[0][0]

    async def approval(self, owner: str | None, name: str) -> ApprovalRecord | None:
        """A fork holds closed copies of the original's, so the oldest is the one."""
        clauses = "a.name = ? ORDER BY a.id LIMIT 1"
        return next(iter(await self._approvals(owner, clauses, name)), None)

    async def approvals(
        self,
        owner: str | None,
        agent_ids: Sequence[str],
        session_id: str,
        *,
        only_open: bool,
        offset: int,
        limit: int,
    ) -> list[ApprovalRecord]:
        """The newest first. With no `agent_ids`, those of every agent. A session's include those
        of the sessions that it began."""
        state = "AND a.decision IS NULL" if only_open else ""
        listed = ", ".join("?" * len(agent_ids))
        state += listed and f" AND (t.agent_id IN ({listed}) OR r.agent_id IN ({listed}))"
        clauses = f"? IN ('', s.id, r.id) {state} ORDER BY a.at DESC, a.id DESC LIMIT ? OFFSET ?"
        return await self._approvals(
            owner, clauses, session_id, *agent_ids, *agent_ids, limit, offset
        )

    async def _approvals(
        self, owner: str | None, clauses: str, *values: str | int
    ) -> list[ApprovalRecord]:
        where = "WHERE coalesce(a.owner = ?, TRUE) AND s.deleted_at IS NULL"
        rows = await self._rows(f"{_APPROVALS} {where} AND {clauses}", owner, *values)
        return [
            ApprovalRecord(
                SessionKey(user, session_id),
                turn,
                agent_id,
                at,
                msgspec.json.decode(asked, type=Asked),
                decided and msgspec.json.decode(decided, type=Decided),
                root_agent_id,
            )
            for user, session_id, turn, agent_id, at, asked, decided, root_agent_id in rows
        ]

    async def _rows(self, query: str, *values: str | int | None) -> list[Any]:
        return await self._database.read(lambda db: db.execute(query, values).fetchall())


def _turn(owner: str, session_id: str, row: int) -> TurnRecord:
    return TurnRecord(SessionKey(owner, session_id), row & LAST_SEQ)
