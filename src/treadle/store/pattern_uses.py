"""How often each agent used each pattern, and how often that turn went well. No user's data."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from treadle.store.database import Database


class Uses(NamedTuple):
    uses: int = 0
    successes: int = 0


class PatternUses(Struct, frozen=True):
    database: Database

    async def add(self, agent_id: str, patterns: Sequence[str], is_success: bool) -> None:
        query = (
            "INSERT INTO pattern_uses VALUES (?1, ?2, 1, ?3) "
            "ON CONFLICT DO UPDATE "
            "SET uses = pattern_uses.uses + 1, successes = pattern_uses.successes + ?3"
        )
        rows = [(agent_id, pattern, int(is_success)) for pattern in patterns]
        await self.database.write(lambda db: db.executemany(query, rows).rowcount)

    async def totals(self) -> dict[str, Uses]:
        query = "SELECT pattern, sum(uses), sum(successes) FROM pattern_uses GROUP BY pattern"
        rows = await self.database.read(lambda db: db.execute(query).fetchall())
        return {pattern: Uses(*counts) for pattern, *counts in rows}
