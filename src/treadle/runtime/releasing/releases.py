"""What operators do with revisions: look at them, compare them, roll back and promote."""

import time
from typing import NamedTuple

from msgspec import Struct

from treadle.core.agents import AgentRecord, RevisionEvent
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import all_of, in_daemon_thread
from treadle.registry.compiler import Built
from treadle.registry.diffing import FileDiff, diff_files
from treadle.registry.history import previous, revision_called, was_live
from treadle.registry.registry import Registry
from treadle.registry.revisions import Revision, load_revision
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.releasing.canary import Canaries
from treadle.runtime.releasing.gatekeeper import Gatekeeper
from treadle.runtime.releasing.widening import widenings
from treadle.spec.limits import Limits
from treadle.store.agents import SqlAgentStore


class Diff(NamedTuple):
    before: str
    after: str
    files: list[FileDiff]
    widenings: list[str]


class Releases(Struct, frozen=True):
    registry: Registry[Deployment]
    store: SqlAgentStore
    gatekeeper: Gatekeeper
    canaries: Canaries
    limits: Limits

    async def serve(self) -> None:
        """Runs until cancelled."""
        try:
            await all_of([self.gatekeeper.run(), self.canaries.watch()])
        finally:
            self.registry.close()

    async def diff(self, reference: str, first: str, second: str) -> Diff:
        record, events = await self._history(reference)
        if not (first or second):
            newer = record.candidate or record.disk_revision
            has_newer = newer not in ("", record.revision)
            pair = (
                (record.revision, newer)
                if has_newer
                else (previous(events, record.revision), record.revision)
            )
        else:
            pair = (
                _called(record, events, first or "live"),
                _called(record, events, second or "live"),
            )
        before = await load_revision(self.store, pair[0]) if pair[0] else None
        after = await load_revision(self.store, pair[1])
        try:
            old = await self.registry.built(record.id, pair[0]) if before else None
            wider = widenings(old, await self.registry.built(record.id, pair[1]))
        except TreadleError as error:
            wider = [f"Tools and permissions were not compared. {error.message}"]
        return await self._diff(before, after, wider)

    async def diff_from_live(self, built: Built[Deployment]) -> Diff:
        live = next((s.live for s in self.registry.listed() if s.name == built.name), None)
        return await self._diff(
            live.revision if live else None, built.revision, widenings(live, built)
        )

    async def roll_back(self, reference: str, revision: str, by: str) -> Slot[Deployment]:
        record, events = await self._history(reference)
        if record.stage and record.revision:  # the newest change is the candidate, so that goes
            revision = revision or "live"
        digest = (
            _called(record, events, revision) if revision else previous(events, record.revision)
        )
        if record.stage == "canary" and digest == record.revision:
            return await self._end_canary(record, by, promote=False)
        if not digest:
            message = f'"{record.name}" has no earlier revision. `treadle agents stop` stops it.'
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        if not was_live(events, digest):
            message = f"Revision {digest[:12]} was never live. To try it again, save or apply it."
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        built = await self.registry.built(record.id, digest)

        def restored(slot: Slot[Deployment]) -> Slot[Deployment]:
            if not (slot.record and slot.is_deployed and slot.record.revision == record.revision):
                raise TreadleError(
                    Code.ABORTED, "Another revision went live meanwhile. Look again."
                )
            if digest == record.revision and not slot.stage:
                return slot
            return slot.restored(built, time.time(), by)

        return await self.registry.change(record.name, restored)

    async def promote(self, reference: str, revision: str, by: str) -> Slot[Deployment]:
        record, events = await self._history(reference)
        if revision and _called(record, events, revision) != record.candidate:
            raise TreadleError(Code.ABORTED, "That revision is not the canary. Look again.")
        return await self._end_canary(record, by, promote=True)

    async def _end_canary(self, record: AgentRecord, by: str, *, promote: bool) -> Slot[Deployment]:
        def ended(slot: Slot[Deployment]) -> Slot[Deployment]:
            built, now = slot.candidate, time.time()
            if not (built and slot.stage == "canary" and built.revision.digest == record.candidate):
                message = f'"{slot.name}" has no canary. `treadle agents history` shows its state.'
                raise TreadleError(Code.FAILED_PRECONDITION, message)
            if promote:
                return slot.promoted(built, now, by, "Promoted before its canary had ended.")
            return slot.staged(built, "withdrawn", now, by, f"The canary was rolled back by {by}.")

        return await self.registry.change(record.name, ended)

    async def _history(self, reference: str) -> tuple[AgentRecord, list[RevisionEvent]]:
        await self.registry.catch_up_with_replicas()
        record = self.registry.deployed(reference).record
        assert record is not None
        return record, await self.store.events(record.id)

    async def _diff(self, before: Revision | None, after: Revision, wider: list[str]) -> Diff:
        files = await in_daemon_thread(lambda: list(diff_files(before, after, self.limits)))
        return Diff(before.digest if before else "", after.digest, files, wider)


def _called(record: AgentRecord, events: list[RevisionEvent], name: str) -> str:
    named = {"live": record.revision, "disk": record.disk_revision}
    if name not in named:
        return revision_called(events, name)
    if not named[name]:
        lack = "no file" if name == "disk" else "no live revision"
        raise TreadleError(Code.NOT_FOUND, f'"{record.name}" has {lack}.')
    return named[name]
