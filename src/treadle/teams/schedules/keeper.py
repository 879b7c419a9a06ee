"""The scheduler: it begins the runs of slots, of events and of triggers."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from fnmatch import fnmatchcase
from functools import cached_property, partial

import msgspec

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.records import digest_of
from treadle.core.schedules import Event, Firing, Schedule
from treadle.core.tasks import cancel_and_wait
from treadle.core.text import clip_bytes, well_formed
from treadle.knowledge.faculty import Blueprint, Faculty, Site, World
from treadle.spec.schedule import EVENT_TEXT, EVENT_TOPIC, VARIABLE_BYTES
from treadle.store.fleet import Signals
from treadle.store.removal import Choice
from treadle.store.schedules import ScheduleStore
from treadle.teams.keeper import TeamKeeper
from treadle.teams.schedules import rules
from treadle.teams.schedules.files import FileSchedules, afresh
from treadle.teams.schedules.launcher import Launcher

_LOOK_SECONDS = 15  # at the latest, as a timer notices neither a clock that is set nor a suspend
_SETTINGS_SECONDS = 1
_RETRY_SECONDS = 2
_AT_ONCE = 32
_CUT = "\n[The event was cut here.]"


class ScheduleKeeper(TeamKeeper):
    is_for_workflows = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.clock: Callable[[], float] = time.time

    @cached_property
    def changes(self) -> Signals:
        """Fire its "" when a slot may have come nearer."""
        return Signals(self.site.database.fleet, "schedules")

    @cached_property
    def store(self) -> ScheduleStore:
        return ScheduleStore(self.site.database)

    @cached_property
    def in_files(self) -> FileSchedules:
        return FileSchedules(self.engine.registry, self.store, lambda: self.clock())

    @cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self.engine, self.store, lambda: self.clock())

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        workflow, report = blueprint.definition.workflow, blueprint.report
        if workflow and (schedule := workflow.schedule):
            places = {name: text.place for name, text, _ in workflow.placeholders()}
            for name in workflow.required_variables:
                if name not in schedule.variables:
                    (report.error if schedule.enabled else report.warn)(
                        places.get(name, workflow.flow.tree.place),
                        f'the schedule has no value for "{name}". Add it to "schedule.variables".',
                    )
        return None

    async def run(self, world: World) -> None:
        """Runs are watched for longer than slots are served: also while the server drains."""
        try:
            await asyncio.Event().wait()
        finally:
            await self._launcher.aclose()

    async def serve(self) -> None:
        """A replica whose scheduler is off leaves the schedules to the others."""
        while True:
            if self.engine.spec.scheduler.enabled:
                await self.site.database.fleet.alone("schedules", self._keep_looking)
            await asyncio.sleep(_SETTINGS_SECONDS)

    async def _keep_looking(self) -> None:
        changed = self.changes.of("")
        while self.engine.spec.scheduler.enabled:
            changes = changed.next(), self.engine.registry.changed.next()
            seconds: float = _RETRY_SECONDS
            try:
                seconds = await self.look()
            except TreadleError as error:
                log.error("cannot run the schedules; will try again", why=error.loggable)
            except Exception as error:
                log_bug("cannot run the schedules; will try again", error)
            waits = [asyncio.create_task(change.wait()) for change in changes]
            try:
                await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel_and_wait(waits)

    async def look(self) -> float:
        """Begins what is due. Returns the seconds until it should look again."""
        if not (limits := self.engine.spec.scheduler).enabled:
            return _LOOK_SECONDS
        await self.in_files.synced()
        await self._launcher.take_up()
        due, errors = await self.store.due(self.clock()), []

        def decide(schedule: Schedule, running: int) -> rules.Decided:
            return rules.on_time(schedule, running, self.clock(), limits)

        async def fire(schedule_id: str) -> None:
            try:
                await self._launcher.fire(schedule_id, decide)
            except Exception as error:  # raised once the others have had their turn
                errors.append(error)

        for first in range(0, len(due), _AT_ONCE):
            await asyncio.gather(*map(fire, due[first : first + _AT_ONCE]))
        if errors:
            raise errors[0]
        soonest = await self.store.next_at()
        return min(max(soonest - self.clock(), 0), _LOOK_SECONDS) if soonest else _LOOK_SECONDS

    async def trigger(
        self, schedule_id: str, variables: dict[str, str], key: str, *, skip_if_running: bool
    ) -> Firing:
        """Returns once the run is stored. The same key gives the same run. Raises TreadleError."""
        asked = Firing("trigger", _name(key or secrets.token_hex(16)), self.clock())
        asked, limits = msgspec.structs.replace(asked, variables=variables), self.engine.spec
        decide = partial(
            rules.on_trigger, trigger=asked, skip=skip_if_running, limits=limits.scheduler
        )
        if refusal := await self._launcher.fire(schedule_id, decide):
            raise refusal
        firing = await self.store.firing(schedule_id, asked.cause)
        if firing and firing.status == "starting":  # an earlier call with this key was cut off
            await self._launcher.take_up()
            firing = await self.store.firing(schedule_id, asked.cause)
        if firing and firing.run_id:
            return firing
        why = firing.reason if firing else "The schedule was changed meanwhile."
        raise TreadleError(Code.FAILED_PRECONDITION, f"No run was begun. {why}")

    async def wake(self, event: Event) -> None:
        """Once for each event; what goes wrong is only logged.

        Await it before the publisher goes on: a loop is told by the run that it is part of.
        """
        if not (limits := self.engine.spec.scheduler).enabled:
            return
        owner, allowed = event.owner, set(map(self.engine.registry.id_of, event.only_agents))
        try:
            woken = [
                each.id
                for each in await self.in_files.synced()
                if each.owner == owner and each.terms.enabled
                if each.agent_id in allowed or not allowed
                if any(fnmatchcase(event.topic, glob) for glob in each.terms.wake_on)
            ]
            under_way = await self.store.open_firings(owner) if woken and event.turn_key else []
        except TreadleError as error:
            log.error("an event cannot wake the schedules", why=error.loggable)
            return
        depths = (each.depth for _, each in under_way if event.turn_key.endswith(each.cause))
        kept = clip_bytes(text := well_formed(event.text), VARIABLE_BYTES)
        variables = {EVENT_TOPIC: event.topic, EVENT_TEXT: kept if kept == text else kept + _CUT}
        name, depth = _name(event.name), max(depths, default=0) + 1
        firing = Firing("event", name, self.clock(), variables=variables, depth=depth)

        def decide(schedule: Schedule, running: int) -> rules.Decided:
            if schedule.owner != owner:  # its file has just changed
                return schedule, []
            return rules.on_event(schedule, running, firing, limits)

        for schedule_id in woken:
            try:
                await self._launcher.fire(schedule_id, decide)
            except TreadleError as error:
                log.error(
                    "an event cannot wake a schedule", schedule=schedule_id, why=error.loggable
                )

    async def erase(self, owner: str) -> None:
        """A file's schedule stays as long as its file does, and loses its history."""
        theirs = [each.id async for each in self.store.each(owner, removed_too=True)]
        for name in theirs:
            async with self._launcher.lock(name):
                await self.store.change(
                    name, lambda old: afresh(old) if old and old.source else None
                )
        if theirs:  # a slot may have come since the user's sessions were purged
            await self.engine.retention.remove(Choice(owner), purge=True, dry_run=False)
            await self.engine.sessions.store.usage.disown(owner)

    async def files(self, owner: str) -> AsyncIterator[tuple[str, bytes]]:
        async for schedule in self.store.each(owner, removed_too=True):
            fields = msgspec.structs.asdict(schedule)
            del fields["nonce"], fields["wakes"]
            fields["history"] = await self.store.history(schedule.id, 2**31)
            yield "schedules/schedules.jsonl", msgspec.json.encode(fields) + b"\n"


def _name(key: str) -> str:
    return digest_of(key.encode())[:24]
