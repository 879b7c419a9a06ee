"""Keeping up with the sessions that other replicas write to, and reaching their turns."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from treadle.core.entries import Ended, Stopping
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.records import SessionKey
from treadle.core.tasks import all_of
from treadle.runtime.drafts import Drafts
from treadle.runtime.session import Session
from treadle.runtime.session_cache import SessionCache
from treadle.runtime.turn import Turn
from treadle.store.fleet import SESSIONS
from treadle.store.sessions import SessionStore

_LOOK_SECONDS = 0.5  # a notice only makes it sooner
_AT_ONCE = 32


class Heir(Protocol):
    @property
    def takes_turns(self) -> bool: ...

    async def take_up(self, sessions: Sequence[SessionKey]) -> None:
        """Their open turns are this replica's, and nobody runs them."""


class Replicas:
    """It does nothing for a server that is alone with its store."""

    def __init__(self, store: SessionStore, sessions: SessionCache) -> None:
        self._store, self._sessions = store, sessions
        self._followed: dict[SessionKey, Session] = {}  # each held, for as long as it is here
        self._readers: Counter[SessionKey] = Counter()
        self._stops: list[tuple[Session, int, Ended]] = []
        self._told: set[int] = set()  # the sessions that others have written to
        self._has_work, self._is_closed = asyncio.Event(), False
        self._is_look_due = True
        self._drafts = Drafts(store.fleet, sessions.held)
        store.fleet.hear(SESSIONS, self._hear)

    def mirror(self, session: Session, turn: Turn) -> None:
        """From here on, the turn shows what another replica does. It must be up to date."""
        turn.ask_to_stop, turn.home = self._ask_to_stop, session
        session.mirrors.add(turn)
        self._drafts.has_mirrors.set()
        self._follow(session)
        if turn.stopped_by and turn.stopped_by.outcome != "interrupted":
            self._ask_to_stop(turn, turn.stopped_by)
        if self._is_closed:
            session.drop_mirror(turn, _stopping())

    @contextmanager
    def following(self, session: Session) -> Iterator[None]:
        """Its `changed` fires also for what other replicas write."""
        self._readers[session.key] += 1
        self._follow(session)
        try:
            yield
        finally:
            self._readers -= Counter([session.key])

    async def stop_all(self, session: Session, ending: Ended) -> None:
        """Asks for that, and does not wait."""
        for number in list(session.conversation.open_turns):
            await _write_stop(session, number, ending)

    async def serve(self, heir: Heir) -> None:
        """Runs until cancelled."""
        if self._store.leases:
            await all_of([self._keep_up(heir), self._drafts.keep_asking(self._followed)])

    async def _keep_up(self, heir: Heir) -> None:
        due = 0.0
        try:
            while True:
                self._has_work.clear()
                try:
                    await self._pass_stops_on()
                    await self._catch_up(self._told)
                    if self._is_look_due or time.monotonic() >= due:
                        self._is_look_due, due = False, time.monotonic() + _LOOK_SECONDS
                        await self._look(heir)
                except TreadleError as error:
                    if error.cause != "store_failed":  # which the health check logs, once
                        log.error("cannot keep up with the replicas", why=error.loggable)
                except Exception as error:
                    log_bug("cannot keep up with the replicas", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_SECONDS):
                        await self._has_work.wait()
        finally:
            self._is_closed = True
            for session in self._followed.values():
                for mirror in list(session.mirrors):
                    session.drop_mirror(mirror, _stopping())

    async def _look(self, heir: Heir) -> None:
        leases = self._store.leases
        assert leases is not None
        for key, session in list(self._followed.items()):
            if not (session.mirrors or self._readers[key]):
                self._sessions.release(self._followed.pop(key))
        await leases.follow([s.record.number for s in self._followed.values() if s.record])
        known = {number: each.record for number, each in self._of_interest().items()}
        heads = await leases.heads(known.keys())
        moved = {n for n, was in known.items() if was and heads.get(n) != (was.last_seq, was.epoch)}
        await self._catch_up(moved)
        running = [n for n, session in self._of_interest().items() if session.is_held_here]
        if heir.takes_turns and (orphans := await leases.adopt(running)):
            await heir.take_up(orphans)

    async def _catch_up(self, numbers: set[int]) -> None:
        known = self._of_interest() if numbers else {}
        sessions = [known[number] for number in numbers if number in known]
        numbers.clear()

        async def load(key: SessionKey) -> None:
            with self._sessions.holding(key) as session:
                await session.load()

        for first in range(0, len(sessions), _AT_ONCE):
            await all_of(load(each.key) for each in sessions[first : first + _AT_ONCE])

    async def _pass_stops_on(self) -> None:
        while self._stops:
            session, number, ending = self._stops[0]
            with self._sessions.holding(session.key) as held:
                await held.load()
                await _write_stop(held, number, ending)
            del self._stops[0]

    def _of_interest(self) -> dict[int, Session]:
        held = (each for each in self._sessions.held() if each.is_held_here)
        every = (*held, *self._followed.values())
        return {each.record.number: each for each in every if each.record}

    def _follow(self, session: Session) -> None:
        if session.is_shared and session.key not in self._followed:
            self._followed[session.key] = self._sessions.acquire(session.key)
            self._is_look_due = True
            self._has_work.set()

    def _ask_to_stop(self, turn: Turn, ending: Ended) -> None:
        if turn.home:
            self._stops.append((turn.home, turn.number, ending))
            self._has_work.set()

    def _hear(self, name: str | None) -> None:
        if name:
            self._told.add(int(name))
            self._has_work.set()


async def _write_stop(session: Session, number: int, ending: Ended) -> None:
    def unless_over() -> list[Stopping]:
        progress = session.conversation.open_turns.get(number)
        return [Stopping(ending)] if progress and not progress.stopping else []

    await session.append_these(number, unless_over)


def _stopping() -> TreadleError:
    message = "This replica is stopping, and the turn goes on at another. Send the request again."
    return TreadleError(Code.UNAVAILABLE, message, "suspended")
