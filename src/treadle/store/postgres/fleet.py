"""A replica among others, as PostgreSQL sees to it.

A replica is alive while one of its connections holds the advisory lock of its number. The database
ends that connection if the replica dies, or is silent for `lease_seconds`.
"""

import asyncio
import base64
import os
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import psycopg

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log_bug
from treadle.core.tasks import all_of, cancel_and_wait, uninterrupted
from treadle.store.database import Database
from treadle.store.fleet import LOCK_LOST, Fleet, Hearer
from treadle.store.postgres.address import Address
from treadle.store.postgres.census import LIVE_REPLICAS
from treadle.store.postgres.sealing import Sealer

Link = psycopg.AsyncConnection[Any]
_RECONNECT_SECONDS, _LOCK_SECONDS = 0.25, 0.5
_RECHECK_SECONDS = 5  # as a replica may die between a commit and its notice
_BROKEN = (psycopg.Error, TimeoutError, OSError)
_HAS_ELDERS = f"SELECT EXISTS (SELECT {LIVE_REPLICAS} AND objid::bigint < ?)"
_NAMED_LOCK = "hashtextextended(current_schema() || ' ' || $1::text, 0)"


class PostgresFleet(Fleet):
    is_shared = True

    def __init__(self, address: Address, sealer: Sealer, database: Database) -> None:
        self._sealer, self._database = sealer, database
        self._address, self._pulse = address, min(address.lease_seconds / 5, 1)
        self.problem = ""
        self._link: Link | None = None  # which holds the locks
        self._hearers: dict[str, list[Hearer]] = {}
        self._untold: set[str] = set()
        self._has_news, self._has_tried = asyncio.Event(), asyncio.Event()
        self._held: set[asyncio.Timeout] = set()
        self._own_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._tasks: list[asyncio.Task[None]] = []
        self._patient_until = 0.0

    @property
    def is_present(self) -> bool:
        return self._link is not None

    @property
    def knows_who_lives(self) -> bool:
        """After losing its own connection, it gives the others their lease to come back too."""
        return self.is_present and time.monotonic() >= self._patient_until

    async def is_alive(self, replica: int) -> bool:
        return await self._holds("SELECT is_alive(?)", replica)

    async def has_elders(self) -> bool:
        return await self._holds(_HAS_ELDERS, self.number)

    async def join(self) -> None:
        self._tasks.append(asyncio.create_task(self._stay()))
        await self._has_tried.wait()
        if self.problem:
            raise TreadleError(Code.UNAVAILABLE, self.problem, "store_failed")

    async def leave(self) -> None:
        await cancel_and_wait(self._tasks)

    def tell(self, topic: str, name: str = "") -> None:
        if self._link:
            self._untold.add(f"{self.number} {topic} {name}")
            self._has_news.set()

    def hear(self, topic: str, hearer: Hearer) -> None:
        self._hearers.setdefault(topic, []).append(hearer)

    def hidden(self, content: bytes) -> str:
        return base64.b64encode(self._sealer.seal(content)).decode()

    def revealed(self, name: str) -> bytes:
        content = self._sealer.unseal(base64.b64decode(name))
        assert isinstance(content, bytes)
        return content

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[None]:
        async with self._own_locks.setdefault(name, asyncio.Lock()), AsyncExitStack() as stack:
            while not await uninterrupted(self._try_to_lock(name, stack)):  # noqa: ASYNC110
                await asyncio.sleep(_LOCK_SECONDS)
            try:
                async with asyncio.timeout(None if self._link else 0) as tenure:
                    self._held.add(tenure)
                    yield
            except TimeoutError:
                if not tenure.expired():
                    raise
                message = "The replica lost its connection to the database."
                raise TreadleError(Code.UNAVAILABLE, message, LOCK_LOST) from None
            finally:
                self._held.discard(tenure)

    async def _holds(self, query: str, value: int) -> bool:
        """Of a query for someone alive. In doubt, they are."""
        found = await self._database.read(lambda db: db.execute(query, [value]).fetchone()[0])
        return bool(found) or not self.knows_who_lives

    async def _try_to_lock(self, name: str, stack: AsyncExitStack) -> bool:
        link = self._link

        async def ask(function: str) -> bool:
            with suppress(*_BROKEN):
                if link and link is self._link:
                    answer = await link.execute(f"SELECT {function}({_NAMED_LOCK})", [name])
                    return bool((await answer.fetchall())[0][0])
            return False

        if is_taken := await ask("pg_try_advisory_lock"):
            stack.push_async_callback(lambda: uninterrupted(ask("pg_advisory_unlock")))
        return is_taken

    async def _stay(self) -> None:
        """Comes back under the same number, so it keeps the turns that nobody took meanwhile."""
        while True:
            try:
                async with self._linked() as link, self._linked() as listener:
                    await self._arrive(link, listener)
                    await all_of([self._keep_telling(link), self._keep_hearing(listener)])
            except _BROKEN as error:
                if self._link is None:  # or else it tries again at once, and nobody need know
                    self.problem = self._address.failure(error).message
                    self._has_tried.set()
                    await asyncio.sleep(_RECONNECT_SECONDS)
            finally:
                self._link = None
                while self._held:
                    if not (tenure := self._held.pop()).expired():
                        tenure.reschedule(0)

    @asynccontextmanager
    async def _linked(self) -> AsyncIterator[Link]:
        link = await Link.connect(
            autocommit=True, cursor_factory=psycopg.AsyncRawCursor, **self._address.parameters
        )
        try:
            lease = int(self._address.lease_seconds * 1000)
            await self._ask(link, *self._address.setup(idle_session_timeout=lease))
            yield link
        finally:
            await link.close()

    async def _arrive(self, link: Link, listener: Link) -> None:
        if self.number:
            self._patient_until = time.monotonic() + self._address.lease_seconds
        self.number = self.number or await self._ask(link, "SELECT nextval('replica_numbers')", [])
        await self._ask(link, "SELECT pg_advisory_lock(replica_lock($1))", [self.number])
        await listener.execute(f'LISTEN "treadle_{self._address.schema}"')
        self._link, self.problem = link, ""
        self._has_tried.set()

    async def _keep_telling(self, link: Link) -> None:
        """With nothing to tell, it shows that it is alive."""
        query = "SELECT count(tell_replicas(notice)) FROM unnest($1::text[]) notice"
        while True:
            self._has_news.clear()
            notices, self._untold = list(self._untold), set()
            await self._ask(link, query, [notices])
            with suppress(TimeoutError):
                async with asyncio.timeout(self._pulse):
                    await self._has_news.wait()

    async def _keep_hearing(self, listener: Link) -> None:
        due = 0.0
        while True:
            if time.monotonic() >= due:
                due = time.monotonic() + _RECHECK_SECONDS
                for topic in list(self._hearers):
                    self._pass_on(topic, None)
            async for notice in listener.notifies(timeout=self._pulse):
                sender, _, rest = notice.payload.partition(" ")
                if sender != str(self.number):
                    self._pass_on(*rest.partition(" ")[::2])
            await self._ask(listener, "SELECT 1", [])

    def _pass_on(self, topic: str, name: str | None) -> None:
        for hearer in self._hearers.get(topic, ()):
            try:
                hearer(name)
            except Exception as error:
                log_bug("a notice was not heard", error)

    async def _ask(self, link: Link, query: str, values: list[Any]) -> Any:
        """Cancelling a statement waits for the database, so a silent one has its socket shut."""
        asking = asyncio.ensure_future(link.execute(query, values))
        try:
            if not (await asyncio.wait([asking], timeout=self._address.lease_seconds))[0]:
                raise TimeoutError("it does not answer")
            return (await asking.result().fetchall())[0][0]
        finally:
            if not asking.done():
                with (
                    suppress(OSError, psycopg.Error),
                    socket.socket(fileno=os.dup(link.fileno())) as end,
                ):
                    end.shutdown(socket.SHUT_RDWR)
            await uninterrupted(asyncio.gather(asking, return_exceptions=True))
