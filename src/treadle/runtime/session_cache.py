"""The sessions that are in memory."""

import secrets
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.core.records import SessionKey
from treadle.runtime.session import Hooks, Session
from treadle.spec.limits import Limits
from treadle.store.sessions import SessionStore


class SessionCache:
    """Sessions in use always stay. Idle ones leave when over a limit, the least recent first."""

    def __init__(self, store: SessionStore, limits: Limits) -> None:
        self._store, self._limits = store, limits
        self._held: dict[SessionKey, Session] = {}
        self._idle: OrderedDict[SessionKey, Session] = OrderedDict()
        self._idle_size = 0
        self.hooks = Hooks()

    def held(self) -> list[Session]:
        return list(self._held.values())

    def under(self, root: int) -> list[Session]:
        """Those in memory that the session of this number began."""
        every = (*self._held.values(), *self._idle.values())
        return [each for each in every if each.record and each.record.root == root]

    def forget_missing(self) -> None:
        """After a restore, which may have brought back more sessions than the one named."""
        for key in [key for key, each in self._idle.items() if each.record is None]:
            del self._idle[key]

    def acquire(self, key: SessionKey) -> Session:
        if idle := self._idle.pop(key, None):
            self._idle_size -= idle.size
        session = self._held[key] = (
            idle or self._held.get(key) or Session(key, self._store, self.hooks)
        )
        session.holders += 1
        return session

    def release(self, session: Session) -> None:
        session.holders -= 1
        if session.holders:
            return
        self._idle[session.key] = self._held.pop(session.key)
        self._idle_size += session.size
        limits = self._limits
        while len(self._idle) > limits.cached_sessions or self._idle_size > limits.cache_bytes:
            self._idle_size -= self._idle.popitem(last=False)[1].size

    @contextmanager
    def holding(self, key: SessionKey) -> Iterator[Session]:
        session = self.acquire(key)
        try:
            yield session
        finally:
            self.release(session)

    async def unused_id(self, owner: str) -> str:
        while True:  # ids have Loom's form, which is short enough to collide
            with self.holding(SessionKey(owner, f"sess_{secrets.token_hex(4)}")) as session:
                await session.load()
                if session.record is None and session.holders == 1:
                    session.take_as_empty()
                    return session.key.id
