"""Seeing that each revision with checks gets a verdict, and acting on it."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.core.agents import CheckResult, Stage
from treadle.core.errors import TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.tasks import all_of, cancel_and_wait
from treadle.registry.compiler import Built
from treadle.registry.registry import Registry
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.releasing.checking import Checker, failure_of
from treadle.runtime.releasing.grounds import Grounds, grounds_of
from treadle.store.agents import SqlAgentStore

_RETRY_SECONDS = 5


class _Job(NamedTuple):
    name: str
    revision: str
    stage: Stage  # empty for the live revision, whose grounds may have changed since it passed
    grounds: Grounds
    since: float


class Gatekeeper:
    def __init__(
        self, registry: Registry[Deployment], store: SqlAgentStore, checker: Checker
    ) -> None:
        self._registry, self._store, self._checker = registry, store, checker

    async def run(self) -> None:
        """Runs until cancelled. A job that is no longer wanted is stopped."""
        jobs: dict[_Job, asyncio.Task[None]] = {}
        try:
            while True:
                changed = self._registry.changed.next()
                wanted = dict(pair for slot in self._registry.listed() for pair in self._jobs(slot))
                await cancel_and_wait([jobs.pop(job) for job in jobs.keys() - wanted.keys()])
                for job in wanted.keys() - jobs.keys():
                    jobs[job] = asyncio.create_task(self._keep_trying(job, wanted[job]))
                del wanted  # which would keep old revisions alive
                await changed.wait()
        finally:
            await cancel_and_wait(jobs.values())

    async def results(self, built: Built[Deployment]) -> list[CheckResult]:
        """Those that are stored."""
        grounds = grounds_of(built, self._registry)
        stored = await self._store.verdicts(built.revision.digest, grounds.key)
        return [stored[position] for position in sorted(stored)]

    def _jobs(self, slot: Slot[Deployment]) -> Iterator[tuple[_Job, Built[Deployment]]]:
        record, live, candidate = slot.record, slot.live, slot.candidate
        if record and live and live.definition.spec.checks:
            grounds = grounds_of(live, self._registry)
            yield _Job(slot.name, record.revision, "", grounds, record.updated_at), live
        if record and candidate and slot.stage in ("checking", "failed"):
            grounds = grounds_of(candidate, self._registry)
            yield (
                _Job(slot.name, record.candidate, slot.stage, grounds, record.staged_at),
                candidate,
            )

    async def _keep_trying(self, job: _Job, built: Built[Deployment]) -> None:
        if job.grounds.lacking:  # another job takes over once that has changed
            self._note_delay(job, f'its member "{job.grounds.lacking}" is not ready.')
            return
        while True:
            try:
                async with self._store.fleet.holding(f"checks {job.revision}"):  # one replica pays
                    failure = failure_of(await self._verdicts(job, built))
                while not failure and job.stage and self._registry.find(job.name).is_held:
                    await self._registry.changed.next().wait()
                await self._registry.change(job.name, partial(self._settled, job, failure))
                return
            except TreadleError as error:
                log.error("cannot check a revision; will try again", why=error.loggable)
            except Exception as error:
                log_bug("cannot check a revision; will try again", error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _verdicts(self, job: _Job, built: Built[Deployment]) -> list[CheckResult]:
        stored = await self._store.verdicts(job.revision, job.grounds.key)

        def on_outage(error: TreadleError) -> None:
            self._note_delay(job, error.loggable, is_stalled=error.cause == "model_setup")

        async def verdict(position: int) -> CheckResult:
            if position in stored:
                return stored[position]
            result = await self._checker.check(built, position, on_outage)
            await self._store.save_verdict(job.revision, job.grounds.key, position, result)
            if not result.passed:  # by its place, as its name may quote a conversation
                place = built.definition.place("checks", position)
                log.error(f"{place}: this check failed", agent=job.name)
            return result

        return await all_of(map(verdict, range(len(built.definition.spec.checks))))

    def _note_delay(self, job: _Job, why: str, *, is_stalled: bool = False) -> None:
        delay = f"The checks wait, and are tried again: {why}"
        if job.stage == "checking" and self._registry.note_delay(
            job.name, job.revision, delay, is_stalled=is_stalled
        ):
            log.warning("checks wait", agent=job.name, why=why)

    def _settled(self, job: _Job, failure: str, slot: Slot[Deployment]) -> Slot[Deployment]:
        """The slot may have moved on since the job began."""
        if not (built := dict(self._jobs(slot)).get(job)):
            return slot
        if not job.stage:
            doubt = failure and f"The live revision serves, but fails now. {failure}"
            return slot if doubt == slot.doubt else replace(slot, doubt=doubt)
        if not failure:
            return slot.passed(built, time.time())
        is_known = job.stage == "failed"
        return slot if is_known else slot.staged(built, "failed", time.time(), note=failure)
