"""Watching the turns of agents that have a canary, and ending it one way or the other."""

import asyncio
import time
from collections import deque
from contextlib import suppress

from treadle.core.agents import AgentRecord, TurnSample
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.registry.compiler import Built
from treadle.registry.registry import Registry
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.models.budgets import is_spent_for_today
from treadle.runtime.releasing.traffic import Decision, Traffic, decide, traffic_of
from treadle.runtime.turn import Turn
from treadle.spec.rollout import WINDOW
from treadle.store.agents import SqlAgentStore

_GATHER_SECONDS, _LOOK_SECONDS = 0.05, 1.0
_UNWRITTEN = 10_000


class Canaries:
    def __init__(self, registry: Registry[Deployment], store: SqlAgentStore) -> None:
        self._registry, self._store = registry, store
        self._unwritten: deque[TurnSample] = deque(maxlen=_UNWRITTEN)
        self._has_news = asyncio.Event()

    def note(self, turn: Turn, built: Built[Deployment], began: float | None) -> None:
        """Of a turn that has ended. `began` is by the monotonic clock."""
        if turn.is_trial or not (slot := self._registry.with_canary(turn.agent_id)):
            return
        progress, error = turn.progress, turn.error
        stopped = turn.stopped_by.outcome if error and turn.stopped_by else ""
        if stopped == "interrupted" or (error and _says_nothing(error, slot)):
            return
        has_failed = error or turn.has_fallen_back  # which would hide a model that is dead
        self._unwritten.append(
            TurnSample(
                turn.agent_id,
                built.revision.digest,
                "cancelled" if stopped == "cancelled" else "failed" if has_failed else "completed",
                None if progress.unpriced else progress.cost,
                None if began is None or turn.clock.was_paused else time.monotonic() - began,
            )
        )
        self._has_news.set()

    async def traffic(self, record: AgentRecord) -> tuple[Traffic, Traffic]:
        """Of the candidate, and of the live revision."""
        samples = await self._store.samples(record.id)
        return traffic_of(samples, record.candidate), traffic_of(samples, record.revision)

    async def watch(self) -> None:
        """Runs until cancelled."""
        while True:
            changed = self._registry.changed.next()
            if not (slots := [each for each in self._registry.listed() if each.stage == "canary"]):
                self._unwritten.clear()
                await changed.wait()
                continue
            self._has_news.clear()
            try:
                await self._write()
                for slot in slots:
                    await self._decide(slot)
            except TreadleError as error:
                log.error("cannot judge a canary; will try again", why=error.loggable)
            await asyncio.sleep(_GATHER_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await self._has_news.wait()

    async def _write(self) -> None:
        if samples := list(self._unwritten):
            self._unwritten.clear()
            await self._store.add_samples(samples, WINDOW)

    async def _decide(self, slot: Slot[Deployment]) -> None:
        record, built = slot.record, slot.candidate
        spec = built.definition.spec.rollout if built else None
        assert record and spec
        decision = decide(spec, *await self.traffic(record), time.time() - record.staged_at)
        if slot.broken:
            decision = Decision("promote", "the live revision can no longer be built")

        def settled(now: Slot[Deployment]) -> Slot[Deployment]:
            if not (now.candidate and now.record and now.record.staged_at == record.staged_at):
                return now
            if decision.action == "withdraw":
                note = f"The canary was rolled back: {decision.why}."
                log.warning("canary rolled back", agent=now.name, why=decision.why)
                return now.staged(now.candidate, "withdrawn", time.time(), note=note)
            if now.is_held:
                return now
            note = f"Promoted after its canary: {decision.why}."
            return now.promoted(now.candidate, time.time(), note=note)

        if decision.action != "wait":
            await self._registry.change(slot.name, settled)


def _says_nothing(error: TreadleError, slot: Slot[Deployment]) -> bool:
    """Of the revision: the server, the caller, or a daily budget that both have is the cause."""
    budgets = [each.definition.spec.budget for each in (slot.live, slot.candidate) if each]
    is_shared = is_spent_for_today(error) and budgets[0] == budgets[-1]
    return error.settles_nothing or error.code is Code.INVALID_ARGUMENT or is_shared
