"""What callers do with sessions, other than taking turns."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from treadle.context.meter import Meter
from treadle.core.entries import Entry
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, SessionRecord
from treadle.core.tasks import uninterrupted
from treadle.runtime.afterwork import Afterwork
from treadle.runtime.endings import DELETED
from treadle.runtime.memory import Memory
from treadle.runtime.replicas import Replicas
from treadle.runtime.runtime import end_turns
from treadle.runtime.session import Session
from treadle.runtime.session_cache import SessionCache
from treadle.store.removal import Choice, Found
from treadle.store.sessions import SessionStore

_STOP_SECONDS = 3


class Sessions:
    def __init__(
        self,
        store: SessionStore,
        cache: SessionCache,
        memory: Memory,
        afterwork: Afterwork,
        replicas: Replicas,
        keep_deleted_days: float,
    ) -> None:
        self.store, self._cache, self._memory = store, cache, memory
        self._afterwork, self.keep_deleted_days = afterwork, keep_deleted_days
        self._closers: WeakValueDictionary[SessionKey, asyncio.Lock] = WeakValueDictionary()
        self._replicas, self._is_closed = replicas, False

    @asynccontextmanager
    async def using(self, key: SessionKey) -> AsyncIterator[tuple[Session, SessionRecord]]:
        with self._cache.holding(key) as session:
            await session.load()
            if session.record is None or session.is_closed:
                raise _missing(key)
            yield session, session.record

    @asynccontextmanager
    async def making(self, owner: str, session_id: str = "") -> AsyncIterator[Session]:
        """A session that does not exist yet, and takes no turn until the block ends."""
        key = SessionKey(owner, session_id or await self._cache.unused_id(owner))
        with self._cache.holding(key) as session:
            await session.load()
            if session.record or session.turns or session.is_closed:
                raise TreadleError(Code.ALREADY_EXISTS, f'The session "{key.id}" already exists.')
            async with self._closing(session):
                yield session

    async def create(
        self, owner: str, agent_id: str, name: str, backend: str, metadata: dict[str, str]
    ) -> SessionRecord:
        async with self.making(owner) as session:
            return await session.create(session.blank_record(agent_id, name, backend, metadata))

    async def get(self, key: SessionKey) -> SessionRecord:
        if record := await self.store.get(key):
            return record
        raise _missing(key)

    async def find(self, key: SessionKey, *, with_deleted: bool) -> Found:
        """Reads no entry, so it finds a damaged session too."""
        async for found in self.store.removal.find(Choice(*key)):
            if with_deleted or found.deleted_at is None:
                return found
        raise _missing(key)

    async def delete(self, key: SessionKey, *, purge: bool = False) -> bool:
        """Ends its turns. Returns False if a purge goes on in the background."""
        found = await self.find(key, with_deleted=purge)
        if not await self.take_away(found, Choice(*key), purge=purge):
            raise _missing(key)
        return self._keeps(purge) or await self.store.removal.erase_soon(found.number)

    async def take_away(self, found: Found, choice: Choice, *, purge: bool) -> bool:
        """Hides or dooms the session, unless it is no longer one of `choice`."""
        removal = self.store.removal
        mark = removal.hide if self._keeps(purge) else removal.doom

        async def take(session: Session) -> bool:
            if session.is_shared and choice.takes_busy_sessions:
                await self._end_elsewhere(session)
            for each in (session, *self._cache.under(found.number)):
                await end_turns(list(each.turns), DELETED)
                await self._memory.cancel([each])
                await self._afterwork.cancel(each)
            if is_taken := await mark(found.number, choice):
                await _reload(session)
                for key in [each.key for each in self._cache.under(found.number)]:
                    with self._cache.holding(key) as each:
                        await _reload(each)
            return is_taken

        with self._cache.holding(found.key) as session:
            async with self._closing(session):
                # Only a request for this very session, or for all of its user's, ends a turn.
                is_spared = session.turns and not choice.takes_busy_sessions
                return not is_spared and await uninterrupted(take(session))

    async def restore(self, key: SessionKey) -> None:
        choice = Choice(*key, deleted_before=math.inf)

        async def bring_back(session: Session, number: int) -> bool:
            if is_back := await self.store.removal.bring_back(number, choice):
                await _reload(session)
                self._cache.forget_missing()
            return is_back

        async for found in self.store.removal.find(choice):
            with self._cache.holding(key) as session:
                async with self._closing(session):
                    if await uninterrupted(bring_back(session, found.number)):
                        return
        message = f'There is no deleted session "{key.id}". `treadle sessions deleted` lists them.'
        raise TreadleError(Code.NOT_FOUND, message)

    async def follow(self, key: SessionKey) -> AsyncGenerator[Entry, None]:
        """Its messages, old and new. Ends when the session is deleted."""
        async with self.using(key) as (session, first):
            number, cursor = first.number, 0
            with self._replicas.following(session):
                while (record := session.record) and record.number == number:
                    changed = session.changed.next()
                    async for entry in self.store.entries(record, cursor + 1, messages=True):
                        yield entry
                    cursor = record.last_seq
                    if not changed.is_set():
                        self.refuse_if_closed()
                    await changed.wait()

    def refuse_if_closed(self) -> None:
        if self._is_closed:
            raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.")

    def close(self) -> None:
        self._is_closed = True
        for session in self._cache.held():
            session.changed.fire()

    async def _end_elsewhere(self, session: Session) -> None:
        """If that replica does not answer, the new epoch stops it."""
        with suppress(TimeoutError, TreadleError), self._replicas.following(session):
            await session.load()
            if session.is_busy_elsewhere:
                await self._replicas.stop_all(session, DELETED)
            async with asyncio.timeout(_STOP_SECONDS):
                while session.is_busy_elsewhere:
                    await session.changed.next().wait()

    def _keeps(self, purge: bool) -> bool:
        return bool(self.keep_deleted_days) and not purge

    @asynccontextmanager
    async def _closing(self, session: Session) -> AsyncIterator[None]:
        """To new turns, for one caller at a time."""
        async with self._closers.setdefault(session.key, asyncio.Lock()):
            session.is_closed = True
            try:
                yield
            finally:
                session.is_closed = False


async def _reload(session: Session) -> None:
    session.meter = Meter()
    try:
        await session.load(afresh=True)
    finally:
        session.changed.fire()


def _missing(key: SessionKey) -> TreadleError:
    return TreadleError(Code.NOT_FOUND, f'There is no session "{key.id}".')
