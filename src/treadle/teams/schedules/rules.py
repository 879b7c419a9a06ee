"""What a slot, an event, a trigger or a change does to a schedule. Pure."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import islice

import msgspec
from msgspec.structs import replace

from treadle.core.schedules import Firing, Schedule, Terms
from treadle.spec.schedule import SchedulerSpec, ScheduleSpec
from treadle.spec.timetable import slots_from, timetable

GRACE_SECONDS = 60  # a slot that is no later than this was not missed
Decided = tuple[Schedule, Sequence[Firing]]


def terms_of(spec: ScheduleSpec) -> Terms:
    return msgspec.convert(spec.model_dump(), Terms)


def slug_of(name: str) -> str:
    """For an id, which stands in URLs."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:60] or "workflow"


def revised(old: Schedule | None, new: Schedule, now: float) -> Schedule:
    """`new` with its times. No slot from before a change runs after it."""
    if new == old:
        return new
    terms, next_at = new.terms, None
    if new.is_active and terms.cron:
        is_same = old and (old.terms.cron, old.terms.timezone) == (terms.cron, terms.timezone)
        kept = old.next_at if old and is_same else None
        next_at = kept if kept and kept > now else timetable(terms.cron, terms.timezone).after(now)
    return replace(new, next_at=next_at, created_at=new.created_at or now, updated_at=now)


def upcoming(schedule: Schedule, count: int, now: float) -> list[int]:
    """Of one that is not active, the slots that it would have."""
    if not schedule.terms.cron:
        return []
    table = timetable(schedule.terms.cron, schedule.terms.timezone)
    return list(islice(slots_from(table, schedule.next_at or table.after(now)), count))


def is_too_late(terms: Terms, slot: float, now: float) -> bool:
    return now - slot > (terms.catch_up_seconds if terms.missed == "latest" else GRACE_SECONDS)


def on_time(schedule: Schedule, running: int, now: float, limits: SchedulerSpec) -> Decided:
    """Of the slots that are due, only the latest may run. One entry stands for the others."""
    first, terms = schedule.next_at, schedule.terms
    if first is None or first > now:
        return schedule, []
    table = timetable(terms.cron, terms.timezone)
    last, firings = table.latest(first, now), []
    is_late = is_too_late(terms, last, now)
    if is_late or first < last:
        until = f"{'through' if is_late else 'until'} {_written(last)}"
        which = f"slots from {_written(first)} {until}" if first < last else "slot"
        firings.append(missed(Firing("slot", str(first), first), now, which))
    if not is_late:
        firings.append(_admitted(Firing("slot", str(last), last), terms, running, now, limits))
    return replace(schedule, next_at=table.after(last)), firings


def on_event(schedule: Schedule, running: int, event: Firing, limits: SchedulerSpec) -> Decided:
    if not schedule.is_active:
        return schedule, []
    hour = int(event.at // 3600)
    woken = schedule.wakes[1] if schedule.wakes[0] == hour else 0
    if event.depth > limits.max_wake_chain:
        why = (
            f"{limits.max_wake_chain} runs in a row were each woken by the one before, "
            "which looks like a loop (scheduler.max_wake_chain)."
        )
        return schedule, [_skipped(event, event.at, why)]
    if woken >= limits.max_wakes_per_hour:
        why = f"Events began {woken} runs in this hour already (scheduler.max_wakes_per_hour)."
        return schedule, [_skipped(event, event.at, why)]
    firing = _admitted(event, schedule.terms, running, event.at, limits)
    return replace(schedule, wakes=(hour, woken + firing.is_open)), [firing]


def on_trigger(
    schedule: Schedule, running: int, trigger: Firing, skip: bool, limits: SchedulerSpec
) -> Decided:
    terms = replace(schedule.terms, skip_if_running=skip or schedule.terms.skip_if_running)
    return schedule, [_admitted(trigger, terms, running, trigger.at, limits)]


def missed(firing: Firing, now: float, which: str = "slot") -> Firing:
    why = f"The {which} passed while the scheduler was not running."
    return replace(firing, status="missed", reason=why, ended_at=now)


def _admitted(
    firing: Firing, terms: Terms, running: int, now: float, limits: SchedulerSpec
) -> Firing:
    if running and terms.skip_if_running:
        return _skipped(firing, now, "An earlier run is still under way (skip_if_running).")
    if running >= limits.max_overlap:
        return _skipped(firing, now, f"{running} runs are under way (scheduler.max_overlap).")
    return firing


def _skipped(firing: Firing, now: float, why: str) -> Firing:
    return replace(firing, status="skipped", reason=why, ended_at=now, variables={})


def _written(slot: int) -> str:
    return f"{datetime.fromtimestamp(slot, UTC):%Y-%m-%d %H:%M:%S} UTC"
