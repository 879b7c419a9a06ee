"""What each user has written about themselves, for all agents."""

import time
from typing import NamedTuple

from treadle.store.database import Database
from treadle.store.graph.records import bounded
from treadle.store.sql import Secret

PROFILE_LENGTH = 4_000


class Profile(NamedTuple):
    text: str = ""
    updated_at: float = 0


class Profiles:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, owner: str) -> Profile:
        query = "SELECT text, updated_at FROM profiles WHERE owner = ?"
        rows = await self._database.read(lambda db: db.execute(query, (owner,)).fetchall())
        return Profile(*rows[0]) if rows else Profile()

    async def set(self, owner: str, text: str) -> Profile:
        """A blank text clears it."""
        if not (text := bounded("A profile", text, PROFILE_LENGTH)):
            clear = "DELETE FROM profiles WHERE owner = ?"
            await self._database.write(lambda db: db.execute(clear, (owner,)).rowcount)
            return Profile()
        profile = Profile(text, time.time())
        query = (
            "INSERT INTO profiles VALUES (?, ?, ?) ON CONFLICT (owner) "
            "DO UPDATE SET text = excluded.text, updated_at = excluded.updated_at"
        )
        row = owner, Secret(text), profile.updated_at
        await self._database.write(lambda db: db.execute(query, row).rowcount)
        return profile
