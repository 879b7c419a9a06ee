"""Holding the conversations of checks and replays, in sessions that are purged afterwards."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from msgspec import Struct

from treadle.core.entries import Question
from treadle.core.errors import TreadleError
from treadle.core.identity import TRIAL_USER
from treadle.core.records import SessionKey, SessionRecord, agent_id
from treadle.core.tasks import uninterrupted
from treadle.runtime.endings import CANCELLED
from treadle.runtime.managing.sessions import Sessions
from treadle.runtime.releasing.trial import Trial
from treadle.runtime.runtime import Runtime, end_turns
from treadle.runtime.turn import Turn
from treadle.store.removal import Choice

AT_ONCE = 4  # conversations of one revision, so that a model that hangs holds up no other
_IN_ALL = 64


class Talk(Struct, frozen=True):
    _runtime: Runtime
    key: SessionKey
    trial: Trial

    async def say(self, question: Question) -> Turn:
        """Returns once the turn has ended, however it did."""
        agent = agent_id(self.trial.built.name)
        turn = await self._runtime.submit(
            *self.key, agent, question, watched=False, trial=self.trial
        )
        try:
            await turn.wait()
        finally:
            await uninterrupted(end_turns([turn], CANCELLED))
        return turn


class Trials:
    def __init__(self, runtime: Runtime, sessions: Sessions) -> None:
        self._runtime, self._sessions = runtime, sessions
        self._room = asyncio.Semaphore(_IN_ALL)
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def talking(
        self, trial: Trial, after: tuple[SessionRecord, int] | None = None
    ) -> AsyncIterator[Talk]:
        """`after` is a session and the last of its entries with which the talk begins."""
        share = self._shares.setdefault(trial.built.revision.digest, asyncio.Semaphore(AT_ONCE))
        async with share, self._room:
            key = SessionKey(TRIAL_USER, f"trial_{secrets.token_hex(8)}")
            try:
                if after and after[1]:
                    await uninterrupted(self._copy(*after, key))
                yield Talk(self._runtime, key, trial)
            finally:
                await uninterrupted(self._purge(key))

    async def _copy(self, source: SessionRecord, last: int, key: SessionKey) -> None:
        async with self._sessions.making(*key) as session:
            blank = session.blank_record(source.agent_id)
            async with self._sessions.store.copying(source, last, blank):
                pass
            await session.load(afresh=True)

    async def _purge(self, key: SessionKey) -> None:
        with suppress(TreadleError):  # retention takes what is left
            found = await self._sessions.find(key, with_deleted=True)
            await self._sessions.take_away(found, Choice(*key), purge=True)
            self._sessions.store.removal.is_behind.set()
