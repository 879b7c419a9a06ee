"""The agents of a server: kept in step with the files, and changed by operators."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from treadle.core.agents import AgentsChanged, AgentStore
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait, in_daemon_thread, uninterrupted
from treadle.registry.compiler import A, Built, Compiler, Plan, Survey
from treadle.registry.directory import INLINE, Directory
from treadle.registry.folder import Folder, bytes_of, read_bounded
from treadle.registry.reconciling import RETIRE_AFTER_SECONDS, reconcile
from treadle.registry.revisions import Revision, load_revision
from treadle.registry.slots import Slot
from treadle.spec.problems import Problem, SpecError
from treadle.spec.workflow import INLINE_FILE
from treadle.spec.yaml_file import YAML_SUFFIXES

_INLINE_TEXT = b"""
kind: Workflow
metadata: {name: (inline)}
spec: {type: pipeline, initial_prompt: (inline), stages: [{agent_id: (inline)}]}
"""
_SLOW_BUILD_SECONDS = 0.25


class Registry(Directory[A]):
    """Changes take turns, and are stored before they are seen."""

    def __init__(
        self, root: Path, compiler: Compiler[A], store: AgentStore, file_bytes: int
    ) -> None:
        super().__init__()
        self.folder = Folder(root, file_bytes)
        self._compiler, self.store = compiler, store
        self.survey: Survey[A] = Survey()  # of the files, as they last were
        self._good_files: dict[str, bytes] = {}  # as the store has them
        self._surveyed: int | None = None  # which version of the folder
        self._logged: set[Problem] = set()
        self._changing = asyncio.Lock()
        self._retired: WeakValueDictionary[str, Built[A]] = WeakValueDictionary()

    async def revision(self, reference: str) -> Revision:
        """The live one, or the candidate if none is."""
        record = self.deployed(reference).record
        assert record is not None
        return await load_revision(self.store, record.revision or record.candidate)

    async def built(self, agent_id: str, digest: str) -> Built[A]:
        """The very revision that a turn began on, whether or not it is still live."""
        if agent_id == INLINE and self._inline:
            return self._inline
        slot = self._by_id.get(agent_id)
        for built in (slot.live, slot.candidate) if slot else ():
            if built and built.revision.digest == digest:
                return built
        revision = await load_revision(self.store, digest)
        async with self._changing:
            try:
                return self._retired.get(digest) or self._retired.setdefault(
                    digest,
                    await uninterrupted(in_daemon_thread(lambda: self._compiler.rebuild(revision))),
                )
            except SpecError as error:
                message = f"Revision {digest[:12]} can no longer be built. {_errors_in(error)}"
                raise TreadleError(Code.FAILED_PRECONDITION, message, "revision_lost") from None

    async def serve_inline(self) -> None:
        """Builds INLINE: the agent, in no list, whose turns bring their workflows with them."""
        if self._inline is None:
            async with self._changing:
                revision = Revision(
                    INLINE_FILE, 0, from_rpc=True, files={INLINE_FILE: _INLINE_TEXT}
                )
                built = await uninterrupted(
                    in_daemon_thread(lambda: self._compiler.rebuild(revision))
                )
                await self.store.save_agents([], built.revision.blobs())
                self._inline = built

    async def read_file(self, path: str) -> bytes:
        """An agent file that a caller names, anywhere on this machine."""
        if not path.lower().endswith(YAML_SUFFIXES) or not path.isprintable():
            raise TreadleError(Code.INVALID_ARGUMENT, "config_path must name a .yaml or .yml file.")
        file = str(self.folder.root / path)
        try:
            return bytes_of(
                await in_daemon_thread(lambda: read_bounded(file, self.folder.file_bytes))
            )
        except OSError as error:
            message = f"Cannot read {path} on the server: {error.strerror}."
            raise TreadleError(Code.INVALID_ARGUMENT, message) from None

    async def load(self) -> None:
        self._slots = {
            record.name: Slot(record.name, record, seen=None)
            for record in await self.store.agents()
        }
        self._good_files = await self.store.good_files()
        self._compiler.shelf.good = dict(self._good_files)
        await self.reload()

    async def catch_up(self, *, is_thorough: bool) -> float | None:
        """With every file, or with those that had yet to settle. Returns when to look again."""
        async with self._changing:
            await self._take_in_stored()
            look = self.folder.scan if is_thorough or self._is_any_missing() else self.folder.settle
            due = await in_daemon_thread(look)
            may_retire = self._is_any_unseen() and not await self.store.has_elders()
            if may_retire or self._surveyed != self.folder.version or self._is_any_missing():
                await self._reconcile()
        soon = time.monotonic() + RETIRE_AFTER_SECONDS / 4
        return due or (soon if self._is_any_missing() else None)

    async def reload(self, reference: str | None = None) -> None:
        """Build everything from disk again. The agent named also drops what an RPC gave it."""
        async with self._changing:
            await uninterrupted(self._reload(reference))

    async def refresh(self) -> None:
        """Returns once what is on disk now is live."""
        async with self._changing:
            await uninterrupted(in_daemon_thread(self.folder.scan_until_settled))
            await uninterrupted(self._reconcile())

    async def plan(self, files: Mapping[str, bytes]) -> Plan[A]:
        """The first file defines the agent. What they lack, the project has."""
        async with self._changing:
            return await uninterrupted(
                in_daemon_thread(lambda: self._compiler.plan(files, self.folder.content))
            )

    async def apply(
        self, files: Mapping[str, bytes], by: str, check: Callable[[Slot[A]], None] = lambda _: None
    ) -> Slot[A]:
        """Holds, also across restarts, until the agent's file changes. `check` may refuse."""
        built = (await self.plan(files)).require_built()
        if (
            own := self.survey.built.get(built.name)
        ) and own.revision.files == built.revision.files:
            built = own  # so that disk and live do not seem to differ

        def offer(slot: Slot[A]) -> Slot[A]:
            check(slot)
            return slot.offered(built, time.time(), by)

        await self._check_again(built)
        return await self.change(built.name, offer)

    async def set_flags(self, reference: str, **flags: bool) -> Slot[A]:
        """A retired agent whose file remains comes back when that file changes."""

        def flagged(_: Slot[A]) -> Slot[A]:
            slot, now = self.deployed(reference), time.time()
            if all(getattr(slot.record, flag) == value for flag, value in flags.items()):
                return slot
            return replace(slot.with_record(now, **flags), running_since=now)

        return await self.change(self.find(reference).name, flagged)

    async def change(self, name: str, changed: Callable[[Slot[A]], Slot[A]]) -> Slot[A]:
        """`changed` gets the slot as it is once no other change is under way."""
        async with self._changing:
            while True:
                await uninterrupted(self._take_in_stored())
                before = self._slots.get(name) or Slot(name)
                with suppress(AgentsChanged):
                    if (slot := changed(before)) is not before:
                        await uninterrupted(self._publish(self._slots | {name: slot}))
                    return self._slots.get(name, slot)

    async def catch_up_with_replicas(self) -> None:
        if not self.store.is_shared:
            return
        async with self._changing:
            await uninterrupted(self._take_in_stored())

    async def _take_in_stored(self) -> None:
        """What other replicas have changed."""
        if not self.store.is_shared:
            return
        slots = {}
        for record in await self.store.agents():
            if (slot := self._slots.get(record.name) or Slot(record.name)).record != record:
                slot = slot.with_stored(record)
                slots[record.name] = await self._restored(slot) if slot.is_deployed else slot
        if slots:
            self._show(self._slots | slots)

    async def _check_again(self, built: Built[A]) -> None:
        """Offering a revision that has failed asks for new verdicts."""
        slot, digest = self._slots.get(built.name), built.revision.digest
        if slot and slot.record:
            has_failed = slot.stage == "failed" and slot.record.candidate == digest
            if has_failed or (slot.doubt and slot.record.revision == digest):
                await self.store.forget_verdicts(digest)

    async def _reload(self, reference: str | None) -> None:
        await in_daemon_thread(self.folder.scan_until_settled)
        await self._take_in_stored()
        self._compiler.forget()
        self._surveyed = None
        await self._reconcile()
        if reference is None:
            return
        name = self.name_of(reference)
        slot = self._slots[name] if name in self.survey.built else self.find(reference)
        if (built := self.survey.built.get(slot.name)) is None:
            why = slot.error or "It was made by RPC, and has no file."
            raise TreadleError(Code.FAILED_PRECONDITION, f'Cannot reload "{slot.name}". {why}')
        if slot.live is not built or slot.stage or slot.doubt:
            await self._check_again(built)
            slot = replace(slot, doubt="").offered(built, time.time())
            await self._publish(self._slots | {slot.name: slot})

    def _is_any_unseen(self) -> bool:
        return self.store.is_shared and any(slot.is_unseen for slot in self._slots.values())

    def _is_any_missing(self) -> bool:
        return any(slot.missing_since is not None for slot in self._by_id.values())

    async def _reconcile(self) -> None:
        if self._surveyed != self.folder.version:
            self.survey = await self._survey_folder()
            self._log_new(self.survey.problems())
        await self._keep_good_files()
        has_elders = self._is_any_unseen() and await self.store.has_elders()
        while True:
            slots = reconcile(self._slots, self.survey, time.time(), has_elders=has_elders)
            for name, slot in slots.items():
                if slot.is_deployed:
                    slots[name] = await self._restored(slot)
            with suppress(AgentsChanged):
                await self._publish(slots)
                break
            await self._take_in_stored()
        self._surveyed = self.folder.version

    async def _keep_good_files(self) -> None:
        good, stored = dict(self._compiler.shelf.good), self._good_files
        if good != stored:
            changed = {path: data for path, data in good.items() if stored.get(path) != data}
            await self.store.save_good_files(changed, stored.keys() - good.keys())
            self._good_files = good

    async def _survey_folder(self) -> Survey[A]:
        def survey() -> Survey[A]:
            found = self._compiler.survey(self.folder.definitions(), self.folder.content)
            self.folder.follow_only(found.referenced)
            return found

        surveying = asyncio.ensure_future(in_daemon_thread(survey))
        try:
            while not (await asyncio.wait([surveying], timeout=_SLOW_BUILD_SECONDS))[0]:
                slot = self._slots.get(name := self._compiler.building) or Slot(name)
                if name and not slot.live:
                    self._show(self._slots | {name: replace(slot, initializing=True)})
            return surveying.result()
        finally:
            await cancel_and_wait([surveying])

    async def _restored(self, slot: Slot[A]) -> Slot[A]:
        """With the revisions that its record names, and that no file holds."""
        record, now = slot.record, time.time()
        assert record is not None
        if record.revision and not (slot.live or slot.broken):
            try:
                slot = slot.serving(await self._rebuilt(slot, record.revision), now)
            except SpecError as error:
                slot = replace(slot, broken=tuple(p for p in error.problems if not p.is_warning))
        if record.stage not in ("", "withdrawn") and not slot.candidate:
            try:
                slot = replace(slot, candidate=await self._rebuilt(slot, record.candidate))
            except SpecError as error:
                slot = slot.with_record(now, stage="withdrawn", note=_errors_in(error))
        return slot

    async def _rebuilt(self, slot: Slot[A], digest: str) -> Built[A]:
        if (own := self.survey.built.get(slot.name)) and own.revision.digest == digest:
            return own
        revision = await load_revision(self.store, digest)
        try:
            return await in_daemon_thread(lambda: self._compiler.rebuild(revision))
        except SpecError as error:
            log.error("cannot build the stored revision", agent=slot.name, why=_errors_in(error))
            raise

    async def _publish(self, slots: Mapping[str, Slot[A]]) -> None:
        changed = [
            slot
            for name, slot in slots.items()
            if slot.record and (name not in self._slots or self._slots[name].record != slot.record)
        ]
        records = [slot.record for slot in changed if slot.record]
        blobs: dict[str, bytes] = {}
        for built in (built for slot in changed for built in (slot.live, slot.candidate) if built):
            blobs |= built.revision.blobs()
        if records:
            events = [event for slot in changed for event in slot.unlogged]
            known = {each.id: each.record for each in self._slots.values()}
            before = {r.id: old.updated_at if (old := known.get(r.id)) else 0 for r in records}
            await self.store.save_agents(records, blobs, events, before)
        self._show({**slots, **{slot.name: replace(slot, unlogged=()) for slot in changed}})
        for record in records:
            if record.stage:
                log.info(
                    f"revision {record.stage}", agent=record.name, revision=record.candidate[:12]
                )
            else:
                state = "retired" if record.retired else "stopped" if record.stopped else "running"
                log.info(f"agent {state}", agent=record.name, revision=record.revision[:12])

    def _log_new(self, problems: set[Problem]) -> None:
        for problem in sorted(problems - self._logged):
            (log.warning if problem.is_warning else log.error)(
                f"{problem.place}: {problem.message}"
            )
        self._logged = problems


def _errors_in(error: SpecError) -> str:
    return "\n".join(str(problem) for problem in error.problems if not problem.is_warning)
