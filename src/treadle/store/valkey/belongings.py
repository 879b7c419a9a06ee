"""Removing from Valkey what goes with a purged session.

A purge does not wait for a Valkey that is away. Valkey lists the sessions that it holds anything
of, and a sweep compares that list with the database.
"""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.store.database import Database
from treadle.store.removal import Removal
from treadle.store.rows import DOOMED
from treadle.store.scope import as_server
from treadle.store.sql import Listed
from treadle.store.valkey.cipher import Cipher
from treadle.store.valkey.link import AWAY, Link, lua

_SWEEP_SECONDS = 600
_MARK_SECONDS = 60  # it stops the writes that were under way. A later one is left to the sweep
_FORGET = f"""{lua("belongings")}
for _, key in ipairs(redis.call('SMEMBERS', belongings)) do redis.call('UNLINK', key) end
redis.call('UNLINK', belongings)
redis.call('ZREM', sessions, entry)
redis.call('SET', purge_mark, '', 'EX', {_MARK_SECONDS})
"""
_LIST = f"""{lua()}
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', whole(now))
return redis.call('ZSCAN', KEYS[1], ARGV[1], 'COUNT', 500)
"""


class Home(NamedTuple):
    """A session. Its number alone may be another's, once a backup has been restored."""

    number: int = 0  # for no session
    created_at: float = 0

    def keys(self, cipher: Cipher) -> list[str]:
        return [cipher.name("sessions"), cipher.name("of", *self), cipher.name("purged", *self)]

    def entry(self, cipher: Cipher) -> bytes:
        return cipher.mask(f"{self.number} {self.created_at!r}") if self.number else b""


class RemovalWithValkey(Removal):
    def __init__(self, database: Database, link: Link) -> None:
        super().__init__(database)
        self._link = link
        self._missed = self._made_up_for = 0  # counts of purges that did not reach Valkey

    async def erase(self, number: int) -> None:
        for _, created_at, _ in await self._sessions([number]):
            try:
                await self._forget(Home(number, created_at))
            except TreadleError:
                self._missed += 1
        await super().erase(number)

    async def clear_wal(self) -> bool:
        """So a purge counts as unfinished while Valkey may hold some of it."""
        return await super().clear_wal() and self._missed == self._made_up_for

    async def keep_sweeping(self) -> None:
        while True:
            came_back, missed = self._link.came_back.next(), self._missed
            try:
                await self._sweep()
                self._made_up_for = missed
            except TreadleError as error:
                if error.cause != AWAY:
                    log.error("cannot sweep Valkey; will try again", why=error.loggable)
            with suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    await came_back.wait()

    async def _sweep(self) -> None:
        cipher, cursor = self._link.cipher, None
        while cursor != b"0":
            cursor, found = await self._link.run(_LIST, [cipher.name("sessions")], cursor or 0)
            entries = (cipher.unmask(each).split() for each in found[::2])
            listed = {Home(int(number), float(created_at)) for number, created_at in entries}
            rows = await self._sessions([home.number for home in listed]) if listed else []
            for home in listed - {Home(*row[:2]) for row in rows if row[2] != DOOMED}:
                await self._forget(home)

    async def _forget(self, home: Home) -> None:
        cipher = self._link.cipher
        await self._link.run(_FORGET, home.keys(cipher), home.entry(cipher))

    async def _sessions(self, numbers: list[int]) -> list[Any]:
        query = (
            "SELECT number, created_at, deleted_at FROM sessions "
            "WHERE number IN (SELECT value FROM json_each(?))"
        )
        with as_server():  # a doomed session is no user's
            return await self._database.read(
                lambda db: db.execute(query, (Listed(numbers),)).fetchall()
            )
