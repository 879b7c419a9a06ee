"""Schedules and their histories. Each change reads and writes in one transaction."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.core.schedules import Firing, Schedule
from treadle.store.database import Database
from treadle.store.scope import as_server
from treadle.store.sql import Connection

# Given a schedule and how many of its runs are under way: what it becomes, and its new entries.
Decision = Callable[[Schedule, int], tuple[Schedule, Sequence[Firing]]]
_SCHEDULE, _FIRING = msgspec.json.Decoder(Schedule), msgspec.json.Decoder(Firing)
_PAGE = 50


class ScheduleStore(Struct, frozen=True):
    database: Database

    async def get(self, schedule_id: str) -> Schedule | None:
        found = await self.database.read(lambda db: _get(db, schedule_id))
        return found if found and not found.removed_at else None

    async def each(
        self,
        owner: str | None,
        *,
        every_file: bool = False,
        removed_too: bool = False,
        after: str = "",
    ) -> AsyncIterator[Schedule]:
        """By id. One owner's, or with None everyone's; and if asked, also those of all files."""
        whose = "CAST(?1 AS TEXT) IS NULL" if owner is None else "owner = ?1"
        files = " OR source != ''" * every_file
        query = (
            f"SELECT body FROM schedules WHERE ({whose}{files}) AND id > ?2 ORDER BY id LIMIT ?3"
        )
        while True:
            with as_server() if every_file else nullcontext():
                rows = await self._rows(query, owner, after, _PAGE)
            for (body,) in rows:
                after = (schedule := _SCHEDULE.decode(body)).id
                if removed_too or not schedule.removed_at:
                    yield schedule
            if len(rows) < _PAGE:
                return

    async def due(self, now: float) -> list[str]:
        query = "SELECT id FROM schedules WHERE next_at <= ? ORDER BY next_at"
        return [name for (name,) in await self._rows(query, now)]

    async def next_at(self) -> int | None:
        query = "SELECT min(next_at) FROM schedules WHERE next_at IS NOT NULL"
        soonest: int | None = (await self._rows(query))[0][0]
        return soonest

    async def add(self, schedule: Schedule, most: int) -> Schedule | None:
        """The one that has its id now. None if its owner has made `most` by RPC already."""

        def write(db: Connection) -> Schedule | None:
            if known := _get(db, schedule.id):
                return known
            query = "SELECT count(*) FROM schedules WHERE owner = ? AND source = ''"
            if db.execute(query, (schedule.owner,)).fetchall()[0][0] >= most:
                return None
            return _put(db, schedule)

        return await self.database.write(write)

    async def change(
        self, schedule_id: str, changed: Callable[[Schedule | None], Schedule | None]
    ) -> Schedule | None:
        """None stands for no schedule. One with another nonce starts with no history."""

        def write(db: Connection) -> Schedule | None:
            new = changed(old := _get(db, schedule_id))
            if old and not (new and new.nonce == old.nonce):
                db.execute("DELETE FROM schedules WHERE id = ?", (schedule_id,))
            return _put(db, new) if new and new != old else new

        return await self.database.write(write)

    async def fire(self, schedule_id: str, decide: Decision, keep: int) -> list[Firing]:
        """Returns the entries that are new: one whose cause is in the history is dropped."""

        def write(db: Connection) -> list[Firing]:
            if (old := _get(db, schedule_id)) is None:
                return []
            query = "SELECT count(*) FROM firings WHERE schedule = ? AND is_open"
            schedule, firings = decide(old, db.execute(query, (schedule_id,)).fetchall()[0][0])
            added = [firing for firing in firings if _insert(db, old, firing)]
            schedule = schedule if added else replace(schedule, wakes=old.wakes)
            for firing in added:
                schedule = _counted(schedule, firing)
            _put(db, schedule)
            db.execute(
                "DELETE FROM firings WHERE schedule = ?1 AND NOT is_open AND number <= (SELECT "
                "number FROM firings WHERE schedule = ?1 ORDER BY number DESC LIMIT 1 OFFSET ?2)",
                (schedule_id, keep),
            )
            return added

        return await self.database.write(write)

    async def record(self, schedule_id: str, firing: Firing) -> None:
        """What an open entry has become. One that has ended stays as it is."""
        query = (
            "UPDATE firings SET is_open = ?, body = ? WHERE schedule = ? AND cause = ? AND is_open"
        )
        values = firing.is_open, msgspec.json.encode(firing), schedule_id, firing.cause

        def write(db: Connection) -> None:
            has_ended = db.execute(query, values).rowcount and not firing.is_open
            if has_ended and (schedule := _get(db, schedule_id)):
                _put(db, _counted(schedule, firing))

        await self.database.write(write)

    async def firing(self, schedule_id: str, cause: str) -> Firing | None:
        query = "SELECT body FROM firings WHERE schedule = ? AND cause = ?"
        rows = await self._rows(query, schedule_id, cause)
        return _FIRING.decode(rows[0][0]) if rows else None

    async def history(self, schedule_id: str, limit: int) -> list[Firing]:
        """The newest first."""
        query = "SELECT body FROM firings WHERE schedule = ? ORDER BY number DESC LIMIT ?"
        return [_FIRING.decode(body) for (body,) in await self._rows(query, schedule_id, limit)]

    async def open_firings(self, owner: str | None = None) -> list[tuple[str, Firing]]:
        """Each with its schedule's id, the oldest first."""
        whose = "CAST(?1 AS TEXT) IS NULL" if owner is None else "owner = ?1"
        query = f"SELECT number, schedule, body FROM firings WHERE is_open AND {whose}"
        rows = sorted(await self._rows(query, owner))
        return [(name, _FIRING.decode(body)) for _, name, body in rows]

    async def is_key_active(self, key_id: str, now: float) -> bool:
        query = (
            "SELECT 1 FROM api_keys WHERE id = ? AND revoked_at IS NULL "
            "AND (expires_at IS NULL OR expires_at > ?)"
        )
        return bool(await self._rows(query, key_id, now))

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self.database.read(lambda db: db.execute(query, values).fetchall())


def _get(db: Connection, schedule_id: str) -> Schedule | None:
    rows = db.execute("SELECT body FROM schedules WHERE id = ?", (schedule_id,)).fetchall()
    return _SCHEDULE.decode(rows[0][0]) if rows else None


def _put(db: Connection, schedule: Schedule) -> Schedule:
    body = msgspec.json.encode(schedule)
    db.execute(
        "INSERT INTO schedules VALUES (?1, ?2, ?3, ?4, ?5) "
        "ON CONFLICT (id) DO UPDATE SET source = ?3, next_at = ?4, body = ?5",
        (schedule.id, schedule.owner, schedule.source, schedule.next_at, body),
    )
    return schedule


def _insert(db: Connection, schedule: Schedule, firing: Firing) -> bool:
    query = (
        "INSERT INTO firings (schedule, owner, cause, is_open, body) VALUES (?, ?, ?, ?, ?) "
        "ON CONFLICT DO NOTHING"
    )
    values = schedule.id, schedule.owner, firing.cause, firing.is_open, msgspec.json.encode(firing)
    return bool(db.execute(query, values).rowcount)


def _counted(schedule: Schedule, firing: Firing) -> Schedule:
    if firing.is_open:
        return schedule
    count = schedule.counts.get(firing.status, 0) + 1
    return replace(schedule, counts={**schedule.counts, firing.status: count})
