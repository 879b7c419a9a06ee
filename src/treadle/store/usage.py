"""What was spent: a row for each call, and their sums by day."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from treadle.core.model import Usage
from treadle.core.records import Charge
from treadle.core.units import DAY
from treadle.store.database import Database
from treadle.store.sql import Connection

_KEYS = "day, owner, agent_id, purpose, provider, model"
_SUMS = ("calls", "failed", "unpriced", "input", "output", "cache_read", "cache_write", "cost")
_ADD_UP = (
    f"ON CONFLICT DO UPDATE SET {', '.join(f'{s} = usage_days.{s} + excluded.{s}' for s in _SUMS)}"
)
_ADD_CALL = f"INSERT INTO usage_calls VALUES (NULL{', ?' * 12})"
_ADD_DAY = f"INSERT INTO usage_days VALUES (?{', ?' * 13}) {_ADD_UP}"
_ROWS_A_COMMIT = 2_000
GROUPS = {
    "day": f"day * {DAY}",
    "user": "owner",
    "agent": "agent_id",
    "purpose": "purpose",
    "model": "provider || '/' || model",
}


class Total(NamedTuple):
    """What it is not grouped by is empty."""

    at: float
    owner: str
    agent_id: str
    purpose: str
    model: str
    calls: int
    failed: int
    unpriced: int
    usage: Usage
    cost: float  # of the calls that have a price


class UsageFilter(Struct, frozen=True):
    first_day: int = 0
    last_day: int = 2**31
    owner: str | None = None
    agent_id: str | None = None
    model: str | None = None

    def condition(self, *, of_calls: bool = False) -> tuple[str, list[object]]:
        terms = {"owner": self.owner, "agent_id": self.agent_id, GROUPS["model"]: self.model}
        given = {f"{term} = ?": value for term, value in terms.items() if value is not None}
        when, days = "day BETWEEN ? AND ?", [self.first_day, self.last_day]
        if of_calls:
            when, days = "at >= ? AND at < ?", [self.first_day * DAY, (self.last_day + 1) * DAY]
        elif self.first_day == self.last_day:  # so that the key's second column serves too
            when, days = "day = ?", [self.first_day]
        return " AND ".join([when, *given]), [*days, *given.values()]


def add_charge(db: Connection, charge: Charge) -> None:
    at, *names, is_failed, usage, cost = charge
    counts = usage.input, usage.output, usage.cache_read, usage.cache_write
    db.execute(_ADD_CALL, (at, *names, is_failed, *counts, cost))
    db.execute(
        _ADD_DAY, (int(at // DAY), *names, 1, int(is_failed), int(cost is None), *counts, cost or 0)
    )


class UsageStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, charge: Charge) -> None:
        """Of a call outside any session. A session's go into the commit of their entries."""
        await self._database.write(lambda db: add_charge(db, charge))

    async def totals(
        self, wanted: UsageFilter, by: Collection[str] = (), offset: int = 0, limit: int = 2**62
    ) -> list[Total]:
        """The latest day first, and in it the dearest."""
        columns = ", ".join(
            column if name in by else "CAST(NULL AS TEXT)" for name, column in GROUPS.items()
        )
        sums, (where, values) = ", ".join(f"sum({each})" for each in _SUMS), wanted.condition()
        return await self._select(
            f"SELECT {columns}, {sums} FROM usage_days WHERE {where} GROUP BY 1, 2, 3, 4, 5 "
            "ORDER BY 1 DESC, sum(cost) DESC, 2, 3, 4, 5 LIMIT ? OFFSET ?",
            [*values, limit, offset],
        )

    async def calls(self, wanted: UsageFilter, offset: int, limit: int) -> list[Total]:
        """The newest first."""
        where, values = wanted.condition(of_calls=True)
        return await self._select(
            f"SELECT at, owner, agent_id, purpose, {GROUPS['model']}, 1, "
            "CAST(failed AS INTEGER), CAST(cost IS NULL AS INTEGER), "
            "input, output, cache_read, cache_write, coalesce(cost, 0) "
            f"FROM usage_calls WHERE {where} ORDER BY number DESC LIMIT ? OFFSET ?",
            [*values, limit, offset],
        )

    async def drop_calls(self, before: float) -> None:
        """Their sums stay."""
        await self._database.drop_older("usage_calls", before)

    async def disown(self, owner: str) -> None:
        """What the user spent still counts for the agents, under no name."""

        def own_rows(db: Connection, after: int) -> list[Any]:
            query = (
                "SELECT number FROM usage_calls WHERE number > ? AND owner = ? ORDER BY 1 LIMIT ?"
            )
            return list(db.execute(query, (after, owner, _ROWS_A_COMMIT)))

        def merge(db: Connection) -> None:
            columns = ", ".join([_KEYS.replace("owner", "''"), *(f"sum({each})" for each in _SUMS)])
            query = f"INSERT INTO usage_days SELECT {columns} FROM usage_days WHERE owner = ?"
            db.execute(f"{query} GROUP BY {_KEYS} {_ADD_UP}", (owner,))
            db.execute("DELETE FROM usage_days WHERE owner = ?", (owner,))

        rows, query = [(0,)], "UPDATE usage_calls SET owner = '' WHERE number = ?"
        while rows := await self._database.read(lambda db: own_rows(db, rows[-1][0])):
            await self._database.write(lambda db: db.executemany(query, rows).rowcount)
        await self._database.write(merge)

    async def _select(self, query: str, values: Sequence[object]) -> list[Total]:
        rows = await self._database.read(lambda db: db.execute(query, values).fetchall())
        return list(map(_total, rows))


def _total(row: Sequence[Any]) -> Total:
    owner, agent_id, purpose, model = (name or "" for name in row[1:5])
    calls, failed, unpriced, *counts, cost = row[5:]
    return Total(
        row[0] or 0, owner, agent_id, purpose, model, calls, failed, unpriced, Usage(*counts), cost
    )
