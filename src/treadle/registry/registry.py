"""The agents of a server: kept in step with the files, and changed by operators."""

import asyncio
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic
from weakref import WeakValueDictionary

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.records import AgentStore
from treadle.core.signal import Signal
from treadle.core.tasks import cancel_and_wait, in_daemon_thread, uninterrupted
from treadle.registry.compiler import A, Built, Compiler, Survey
from treadle.registry.folder import Folder, bytes_of, read_bounded
from treadle.registry.revisions import Revision, load_revision
from treadle.registry.slots import RETIRE_AFTER_SECONDS, Slot, reconcile
from treadle.registry.watcher import Watcher
from treadle.spec.problems import Problem, SpecError, did_you_mean
from treadle.spec.workflow import INLINE_FILE
from treadle.spec.yaml_file import YAML_SUFFIXES

INLINE = "(inline)"
_INLINE_TEXT = b"""
kind: Workflow
metadata: {name: (inline)}
spec: {type: pipeline, initial_prompt: (inline), stages: [{agent_id: (inline)}]}
"""
_SLOW_BUILD_SECONDS = 0.25
_EVENT_GAP_SECONDS = 0.01


class Registry(Generic[A]):
    """Look-ups read a snapshot and never wait. Changes take turns, and are stored first."""

    def __init__(
        self, root: Path, compiler: Compiler[A], store: AgentStore, file_bytes: int
    ) -> None:
        self._folder = Folder(root, file_bytes)
        self._compiler, self._store = compiler, store
        self._slots: dict[str, Slot[A]] = {}
        self._by_id: dict[str, Slot[A]] = {}
        self.survey: Survey[A] = Survey()  # of the files, as they last were
        self.changed = Signal()
        self._good_files: dict[str, bytes] = {}  # as the store has them
        self._surveyed: int | None = None  # which version of the folder
        self._logged: set[Problem] = set()
        self._changing = asyncio.Lock()
        self._inline: Built[A] | None = None
        self._retired: WeakValueDictionary[str, Built[A]] = WeakValueDictionary()

    def listed(self) -> list[Slot[A]]:
        return sorted(self._by_id.values(), key=lambda slot: slot.name)

    def name_of(self, agent_id: str) -> str:
        """Also of a retired agent, whose sessions remain."""
        slot = self._by_id.get(agent_id) or next(
            (slot for slot in self._slots.values() if slot.id == agent_id), None
        )
        return slot.name if slot else agent_id

    def id_of(self, reference: str) -> str:
        return self._slots[reference].id if reference in self._slots else reference

    def find(self, reference: str, *, hints: bool = True) -> Slot[A]:
        """Without `hints` its error names no other agent."""
        slot = self._by_id.get(reference) or self._slots.get(reference)
        if slot and slot.is_listed:
            return slot
        if not reference:
            raise TreadleError(Code.INVALID_ARGUMENT, "Give an agent's id or name in agent_id.")
        names = [slot.name for slot in self.listed()]
        name = self.name_of(reference)[:200]
        hint = (did_you_mean(name, names) or f" {_known(names)}") if hints else ""
        raise TreadleError(Code.NOT_FOUND, f'There is no agent "{name}".{hint}')

    def serving(self, reference: str, *, hints: bool = True) -> tuple[str, Built[A]]:
        """The id and the live revision of an agent that takes calls. With no name, the default."""
        if reference == INLINE and self._inline:
            return INLINE, self._inline
        slot = self.find(reference, hints=hints) if reference else self._default()
        if slot.status == "running" and slot.live:
            return slot.id, slot.live
        code, why, cause = Code.FAILED_PRECONDITION, "", ""
        if slot.status == "stopped":
            why = f"is stopped. Start it with: treadle agents start {shlex.quote(slot.name)}"
        elif slot.status == "initializing":
            code, why = Code.UNAVAILABLE, "is still initializing. Try again shortly."
        else:
            why, cause = f"has no working revision. {slot.error}", "no_revision"
        raise TreadleError(code, f'The agent "{slot.name}" {why}', cause)

    def _default(self) -> Slot[A]:
        if (named := self._slots.get("default")) and named.is_deployed:
            return named
        plain = [slot for slot in self.listed() if not slot.is_of_workflow] or self.listed()
        deployed = [slot for slot in plain if slot.is_deployed] or plain
        if len(deployed) == 1:
            return deployed[0]
        known = _known([slot.name for slot in deployed])
        raise TreadleError(Code.INVALID_ARGUMENT, f"Name an agent in agent_id. {known}")

    async def revision(self, reference: str) -> Revision:
        record = self._deployed(reference).record
        assert record is not None
        return await load_revision(self._store, record.revision)

    async def built(self, agent_id: str, digest: str) -> Built[A]:
        """The very revision that a turn began on, whether or not it is still live."""
        if agent_id == INLINE and self._inline:
            return self._inline
        slot = self._by_id.get(agent_id)
        if slot and slot.live and slot.live.revision.digest == digest:
            return slot.live
        revision = await load_revision(self._store, digest)
        async with self._changing:
            try:
                return self._retired.get(digest) or self._retired.setdefault(
                    digest,
                    await uninterrupted(in_daemon_thread(lambda: self._compiler.rebuild(revision))),
                )
            except SpecError as error:
                message = f"The turn's revision can no longer be built. {_errors_in(error)}"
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
                await self._store.save_agents([], built.revision.blobs())
                self._inline = built

    async def read_file(self, path: str) -> bytes:
        """An agent file that a caller names, anywhere on this machine."""
        if not path.lower().endswith(YAML_SUFFIXES) or not path.isprintable():
            raise TreadleError(Code.INVALID_ARGUMENT, "config_path must name a .yaml or .yml file.")
        file = str(self._folder.root / path)
        try:
            return bytes_of(
                await in_daemon_thread(lambda: read_bounded(file, self._folder.file_bytes))
            )
        except OSError as error:
            message = f"Cannot read {path} on the server: {error.strerror}."
            raise TreadleError(Code.INVALID_ARGUMENT, message) from None

    async def load(self) -> None:
        self._slots = {
            record.name: Slot(record.name, record) for record in await self._store.agents()
        }
        self._good_files = await self._store.good_files()
        self._compiler.shelf.good = dict(self._good_files)
        await self.reload()

    async def follow(self, poll_seconds: float) -> None:
        """Runs until cancelled."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        watcher = Watcher(self._folder.root, lambda: loop.call_soon_threadsafe(changed.set))
        aimed_at = None
        try:
            while True:
                changed.clear()  # before the scan, so that an edit during it earns another
                wait = None
                try:
                    async with self._changing:
                        wait = await self._catch_up()
                        if aimed_at != self._folder.version:
                            aimed_at, paths = self._folder.version, list(self._folder.paths)
                            await in_daemon_thread(partial(watcher.aim_at, paths))
                    if await uninterrupted(in_daemon_thread(watcher.refresh)):
                        changed.set()
                except TreadleError as error:
                    log.error("cannot reload; will try again", why=error.loggable)
                except Exception as error:
                    log_bug("cannot reload; will try again", error)
                await asyncio.sleep(_EVENT_GAP_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait - _EVENT_GAP_SECONDS if wait else poll_seconds):
                        await changed.wait()
        finally:
            await uninterrupted(in_daemon_thread(watcher.close))

    async def reload(self, reference: str | None = None) -> None:
        """Build everything from disk again. The agent named also drops what an RPC gave it."""
        async with self._changing:
            await uninterrupted(self._reload(reference))

    async def refresh(self) -> None:
        """Returns once what is on disk now is live."""
        async with self._changing:
            await uninterrupted(in_daemon_thread(self._folder.scan_until_settled))
            await uninterrupted(self._reconcile())

    async def create(self, path: str, data: bytes) -> Slot[A]:
        def change(built: Built[A]) -> Slot[A]:
            slot = self._slots.get(built.name) or Slot(built.name)
            if slot.is_listed:
                raise TreadleError(Code.ALREADY_EXISTS, f'The agent "{built.name}" already exists.')
            return slot.deployed(built, time.time())

        return await self._deploy_sent(path, data, change)

    async def replace(self, reference: str, path: str, data: bytes) -> Slot[A]:
        """Holds, also across restarts, until the agent's file changes."""

        def change(built: Built[A]) -> Slot[A]:
            slot = self.find(reference)
            if built.name != slot.name:
                message = f'The config is for "{built.name}", but the agent is "{slot.name}".'
                raise TreadleError(Code.INVALID_ARGUMENT, message)
            return slot.deployed(built, time.time())

        return await self._deploy_sent(path, data, change)

    async def set_flags(self, reference: str, **flags: bool) -> Slot[A]:
        """A retired agent whose file remains comes back when that file changes."""
        async with self._changing:
            slot, now = self._deployed(reference), time.time()
            if any(getattr(slot.record, flag) != value for flag, value in flags.items()):
                slot = replace(slot.with_record(now, **flags), running_since=now)
                await uninterrupted(self._publish(self._slots | {slot.name: slot}))
            return slot

    def _deployed(self, reference: str) -> Slot[A]:
        slot = self.find(reference)
        if not slot.is_deployed:
            message = f'The agent "{slot.name}" has no accepted revision. {slot.error}'
            raise TreadleError(Code.FAILED_PRECONDITION, message.strip())
        return slot

    async def _deploy_sent(
        self, path: str, data: bytes, change: Callable[[Built[A]], Slot[A]]
    ) -> Slot[A]:
        async with self._changing:
            try:
                built = await uninterrupted(
                    in_daemon_thread(
                        lambda: self._compiler.compile_sent(path, data, self._folder.content)
                    )
                )
            except SpecError as error:
                raise TreadleError(Code.INVALID_ARGUMENT, _errors_in(error)) from None
            slot = change(built)
            await uninterrupted(self._publish(self._slots | {slot.name: slot}))
            return slot

    async def _reload(self, reference: str | None) -> None:
        await in_daemon_thread(self._folder.scan_until_settled)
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
        if slot.live is not built:
            await self._publish(self._slots | {slot.name: slot.deployed(built, time.time())})

    async def _catch_up(self) -> float | None:
        """Returns when to look again, if soon."""
        wait = await in_daemon_thread(self._folder.scan)
        if self._surveyed != self._folder.version or self._is_any_missing():
            await self._reconcile()
        return wait or (RETIRE_AFTER_SECONDS / 4 if self._is_any_missing() else None)

    def _is_any_missing(self) -> bool:
        return any(slot.missing_since is not None for slot in self._by_id.values())

    async def _reconcile(self) -> None:
        if self._surveyed != self._folder.version:
            self.survey = await self._survey_folder()
            self._log_new(self.survey.problems())
        slots = reconcile(self._slots, self.survey, time.time())
        for name, slot in slots.items():
            if slot.is_deployed and not (slot.live or slot.broken):
                slots[name] = await self._last_good(slot)
        await self._keep_good_files()
        await self._publish(slots)
        self._surveyed = self._folder.version

    async def _keep_good_files(self) -> None:
        good, stored = dict(self._compiler.shelf.good), self._good_files
        if good != stored:
            changed = {path: data for path, data in good.items() if stored.get(path) != data}
            await self._store.save_good_files(changed, stored.keys() - good.keys())
            self._good_files = good

    async def _survey_folder(self) -> Survey[A]:
        def survey() -> Survey[A]:
            found = self._compiler.survey(self._folder.definitions(), self._folder.content)
            self._folder.follow_only(found.referenced)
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

    async def _last_good(self, slot: Slot[A]) -> Slot[A]:
        assert slot.record is not None
        revision = await load_revision(self._store, slot.record.revision)
        try:
            built = await in_daemon_thread(lambda: self._compiler.rebuild(revision))
        except SpecError as error:
            log.error("cannot build the stored revision", agent=slot.name, why=_errors_in(error))
            return replace(slot, broken=tuple(p for p in error.problems if not p.is_warning))
        return replace(slot, live=built, running_since=time.time())

    async def _publish(self, slots: Mapping[str, Slot[A]]) -> None:
        changed = [
            slot
            for name, slot in slots.items()
            if slot.record and (name not in self._slots or self._slots[name].record != slot.record)
        ]
        records = [slot.record for slot in changed if slot.record]
        blobs: dict[str, bytes] = {}
        for slot in changed:
            blobs |= slot.live.revision.blobs() if slot.live else {}
        if records:
            await self._store.save_agents(records, blobs)
        self._show(slots)
        for record in records:
            state = "retired" if record.retired else "stopped" if record.stopped else "running"
            log.info(f"agent {state}", agent=record.name, revision=record.revision[:12])

    def _show(self, slots: Mapping[str, Slot[A]]) -> None:
        self._slots = dict(slots)
        self._by_id = {slot.id: slot for slot in slots.values() if slot.is_listed}
        self.changed.fire()

    def _log_new(self, problems: set[Problem]) -> None:
        for problem in sorted(problems - self._logged):
            (log.warning if problem.is_warning else log.error)(
                f"{problem.place}: {problem.message}"
            )
        self._logged = problems


def _errors_in(error: SpecError) -> str:
    return "\n".join(str(problem) for problem in error.problems if not problem.is_warning)


def _known(names: list[str]) -> str:
    if not names:
        return "The server has none: save one in its agents/ folder."
    return f"The agents are: {', '.join(names[:50])}{', …' if len(names) > 50 else ''}."
