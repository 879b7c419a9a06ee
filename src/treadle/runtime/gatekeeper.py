"""Seeing that each revision with checks gets a verdict, and acting on it."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from treadle.core.agents import CheckResult, Stage
from treadle.core.errors import TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.tasks import all_of, cancel_and_wait
from treadle.registry.compiler import Built
from treadle.registry.registry import Registry
from treadle.registry.slots import Slot
from treadle.runtime.checking import Checker, failure_of, models_of
from treadle.runtime.deployment import Deployment
from treadle.store.agents import SqliteAgentStore

_RETRY_SECONDS = 5


class _Job(NamedTuple):
    name: str
    revision: str
    stage: Stage  # empty for the live revision, whose model may have changed since it passed
    since: float


class Gatekeeper:
    def __init__(
        self, registry: Registry[Deployment], store: SqliteAgentStore, checker: Checker
    ) -> None:
        self._registry, self._store, self._checker = registry, store, checker

    async def run(self) -> None:
        """Runs until cancelled. A job that is no longer wanted is stopped."""
        jobs: dict[_Job, asyncio.Task[None]] = {}
        try:
            while True:
                changed = self._registry.changed.next()
                wanted = {
                    job: built for slot in self._registry.listed() for job, built in _jobs(slot)
                }
                await cancel_and_wait([jobs.pop(job) for job in jobs.keys() - wanted.keys()])
                for job in wanted.keys() - jobs.keys():
                    jobs[job] = asyncio.create_task(self._work(job, wanted[job]))
                del wanted  # which would keep old revisions alive
                await changed.wait()
        finally:
            await cancel_and_wait(jobs.values())

    async def results(self, built: Built[Deployment]) -> list[CheckResult]:
        """Those that are stored."""
        stored = await self._store.verdicts(built.revision.digest, models_of(built))
        return [stored[position] for position in sorted(stored)]

    async def _work(self, job: _Job, built: Built[Deployment]) -> None:
        while True:
            try:
                failure = failure_of(results := await self._verdicts(job, built))
                for result in results if job.stage != "failed" else ():
                    if not result.passed:
                        log.error("a check failed", agent=job.name, check=result.name)
                while not failure and job.stage and self._registry.find(job.name).is_held:
                    await self._registry.changed.next().wait()
                await self._registry.change(job.name, lambda slot: _settled(slot, job, failure))  # noqa: B023
                return
            except TreadleError as error:
                log.error("cannot check a revision; will try again", why=error.loggable)
            except Exception as error:
                log_bug("cannot check a revision; will try again", error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _verdicts(self, job: _Job, built: Built[Deployment]) -> list[CheckResult]:
        models = models_of(built)
        stored = await self._store.verdicts(job.revision, models)

        def on_outage(error: TreadleError) -> None:
            delay = f"The checks wait, and are tried again: {error.loggable}"
            if job.stage == "checking" and self._registry.note_delay(job.name, job.revision, delay):
                log.warning("checks wait", agent=job.name, why=error.loggable)

        async def verdict(position: int) -> CheckResult:
            if position in stored:
                return stored[position]
            result = await self._checker.check(built, position, on_outage)
            if result.is_final:
                await self._store.save_verdict(job.revision, models, position, result)
            return result

        return await all_of(map(verdict, range(len(built.definition.spec.checks))))


def _jobs(slot: Slot[Deployment]) -> Iterator[tuple[_Job, Built[Deployment]]]:
    if slot.live and slot.live.definition.spec.checks and not slot.doubt:
        yield _Job(slot.name, slot.live.revision.digest, "", 0), slot.live
    if slot.record and slot.candidate and slot.stage in ("checking", "failed"):
        since = slot.record.staged_at
        yield _Job(slot.name, slot.record.candidate, slot.stage, since), slot.candidate


def _settled(slot: Slot[Deployment], job: _Job, failure: str) -> Slot[Deployment]:
    """The slot may have moved on since the job began."""
    if not (built := dict(_jobs(slot)).get(job)):
        return slot
    if not job.stage:
        doubt = f"The live revision serves, but fails on {models_of(built)}. {failure}"
        return replace(slot, doubt=doubt) if failure else slot
    if not failure:
        return slot.passed(built, time.time())
    return (
        slot if job.stage == "failed" else slot.staged(built, "failed", time.time(), note=failure)
    )
