"""From an entry in a history to its run, and back to the entry.

The entry is stored first, and its run's key follows from it. So after a crash at any point, the
entry is still open, and either finds its run or begins it.
"""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from msgspec.structs import replace

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.records import SessionKey
from treadle.core.schedules import Firing, Schedule, Status
from treadle.core.tasks import cancel_and_wait
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Turn
from treadle.store.schedules import Decision, ScheduleStore
from treadle.teams.runs import Order, Runs, run_id_of
from treadle.teams.schedules import rules

_STATUSES: dict[str, Status] = {"completed": "success", "cancelled": "cancelled"}
_REASON_CHARACTERS = 1_000


class Launcher:
    def __init__(self, engine: Engine, store: ScheduleStore, now: Callable[[], float]) -> None:
        self._engine, self._store, self._now = engine, store, now
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._watchers: dict[tuple[str, str], asyncio.Task[None]] = {}  # by schedule and cause

    def lock(self, schedule_id: str) -> asyncio.Lock:
        """Held from when an entry is made until its run is stored."""
        return self._locks.setdefault(schedule_id, asyncio.Lock())

    async def fire(self, schedule_id: str, decide: Decision) -> TreadleError | None:
        """Returns why a run could not start, which is in the history too."""
        async with self.lock(schedule_id):
            keep, refusal = self._engine.spec.scheduler.history, None
            for firing in await self._store.fire(schedule_id, decide, keep):
                if firing.is_open:
                    refusal = await self._launch(schedule_id, firing)
                else:
                    log.info(f"schedule {firing.status}", schedule=schedule_id, why=firing.reason)
            return refusal

    async def take_up(self) -> None:
        """The open entries that nobody sees to: after a restart, or a write that failed."""
        for schedule_id, seen in await self._store.open_firings():
            if (schedule_id, seen.cause) not in self._watchers:
                async with self.lock(schedule_id):
                    firing = await self._store.firing(schedule_id, seen.cause)
                    is_watched = (schedule_id, seen.cause) in self._watchers
                    if firing and firing.is_open and not is_watched:
                        await self._launch(schedule_id, firing)

    async def aclose(self) -> None:
        await cancel_and_wait(list(self._watchers.values()))

    async def _launch(self, schedule_id: str, firing: Firing) -> TreadleError | None:
        if (schedule := await self._store.get(schedule_id)) is None:
            return None
        key, now = f"schedule:{schedule.nonce}:{firing.cause}", self._now()
        turn = await self._engine.runtime.with_key(schedule.owner, key)
        if turn is None and (dropped := _dropped(schedule, firing, now)):
            await self._store.record(schedule_id, replace(dropped, variables={}))
            return None
        try:
            turn = turn or await self._start(schedule, firing, key)
            await turn.require_stored()
        except TreadleError as error:
            if error.settles_nothing:
                raise
            log.warning("a schedule cannot start its run", schedule=schedule_id, why=error.loggable)
            failed = replace(firing, status="failed", reason=_reason(error), variables={})
            await self._store.record(schedule_id, replace(failed, ended_at=now))
            return error
        firing = replace(firing, status="running", run_id=run_id_of(turn), variables={})
        firing = replace(firing, started_at=firing.started_at or now)
        if turn.progress.ended:  # at once, or skip_if_running would take it for running
            await self._store.record(schedule_id, _ended(firing, turn))
            return None
        await self._store.record(schedule_id, firing)
        self._watchers[schedule_id, firing.cause] = asyncio.create_task(
            self._watch(schedule_id, firing, turn)
        )
        return None

    async def _start(self, schedule: Schedule, firing: Firing, key: str) -> Turn:
        if firing.kind != "trigger":  # whose caller was just admitted
            await self._require_key(schedule)
        if session := schedule.session:
            sessions = self._engine.sessions.store
            session = await sessions.or_successor(SessionKey(schedule.owner, session))
        order = Order(
            schedule.agent_id,
            schedule.inline,
            schedule.terms.variables | firing.variables,
            key,
            session,
            keeps_sessions=bool(session),
            timeout_seconds=schedule.terms.max_execution_seconds,
        )
        return await Runs(self._engine).start(schedule.owner, order)

    async def _require_key(self, schedule: Schedule) -> None:
        key_id, now = schedule.key_id, self._now()
        if not key_id or await self._store.is_key_active(key_id, now):
            return

        def paused(old: Schedule | None) -> Schedule | None:
            is_bound = old and old.key_id == key_id
            return (
                rules.revised(old, replace(old, is_paused=True), now) if old and is_bound else old
            )

        await self._store.change(schedule.id, paused)
        message = f"The key {key_id} is revoked or expired, so the schedule was paused."
        raise TreadleError(Code.UNAUTHENTICATED, f"{message} Resume it with another key.")

    async def _watch(self, schedule_id: str, firing: Firing, turn: Turn) -> None:
        try:
            await turn.wait()
            if turn.progress.ended:  # or else it goes on after a restart
                await self._store.record(schedule_id, _ended(firing, turn))
        except TreadleError as error:
            log.error("cannot record a run's end; will try again", why=error.loggable)
        finally:
            del self._watchers[schedule_id, firing.cause]


def _dropped(schedule: Schedule, firing: Firing, now: float) -> Firing | None:
    """What becomes of an open entry that has no run, if it is not to have one."""
    if firing.status == "running":
        return replace(firing, status="cancelled", reason="The run was deleted.", ended_at=now)
    is_outdated = firing.kind == "slot" and firing.at < schedule.updated_at
    if is_outdated or (firing.kind != "trigger" and not schedule.is_active):
        why = "The schedule was paused or changed before the run began."
        return replace(firing, status="skipped", reason=why, ended_at=now)
    if firing.kind == "slot" and rules.is_too_late(schedule.terms, firing.at, now):
        return rules.missed(firing, now)
    return None


def _ended(firing: Firing, turn: Turn) -> Firing:
    progress, error = turn.progress, turn.error
    assert progress.ended is not None
    return replace(
        firing,
        status=_STATUSES.get(progress.ended.outcome, "failed"),
        reason=_reason(error) if error else "",
        ended_at=firing.started_at + progress.updated_at - progress.began_at,
    )


def _reason(error: TreadleError) -> str:
    if error.cause == "no_revision":  # it quotes the file, which only operators may read
        return "An agent's file has an error. `treadle agents` shows it to an operator."
    return shorten(error.message, _REASON_CHARACTERS)
