"""Schedules to and from their messages, Loom's and ours."""

from collections.abc import Sequence

from pydantic import ValidationError

from treadle._proto.loom.v1 import schedule_pb2 as loom
from treadle._proto.treadle.v1 import schedules_pb2 as ours
from treadle.core.errors import Code, TreadleError
from treadle.core.records import split_turn_id
from treadle.core.schedules import Firing, Schedule, Terms
from treadle.spec.schedule import ScheduleSpec
from treadle.spec.timetable import timetable
from treadle.teams.schedules import rules

_NEW, _RESUME = loom.SCHEDULED_SESSION_MODE_NEW, loom.SCHEDULED_SESSION_MODE_RESUME
_MODES = {loom.SCHEDULED_SESSION_MODE_UNSPECIFIED: "new", _NEW: "new", _RESUME: "resume"}
_LOOM_STATUSES = {"starting": "running", "cancelled": "failed", "missed": "skipped"}
_INT32_MAX = 2**31 - 1


def terms_in(config: loom.ScheduleConfig, min_interval: int) -> Terms:
    """Blocks. Raises TreadleError."""
    if not config.cron:
        raise TreadleError(Code.INVALID_ARGUMENT, 'schedule.cron is empty. Try "@daily".')
    keys = {
        "cron": config.cron,
        "timezone": config.timezone,
        "enabled": config.enabled,
        "variables": dict(config.variables),
        "skip_if_running": config.skip_if_running,
        "max_execution_seconds": config.max_execution_seconds,
        "session_mode": _MODES.get(config.session_mode, "unknown"),
    }
    try:
        spec = ScheduleSpec.model_validate({key: value for key, value in keys.items() if value})
    except ValidationError as invalid:
        problems = (
            f"schedule.{each['loc'][0]} {each['msg'].removeprefix('Value error, ')}."
            for each in invalid.errors()
        )
        message = " ".join(problems).replace(" Input should", " should")
        raise TreadleError(Code.INVALID_ARGUMENT, message) from None
    if (gap := timetable(spec.cron).shortest_gap()) < min_interval:
        message = f"schedule.cron has slots {gap} s apart, and the least is {min_interval} s"
        raise TreadleError(Code.INVALID_ARGUMENT, f"{message} (scheduler.min_interval_seconds).")
    return rules.terms_of(spec)


def scheduled_workflow(schedule: Schedule, history: Sequence[Firing]) -> loom.ScheduledWorkflow:
    terms, counts = schedule.terms, schedule.counts
    begun = [each for each in history if each.run_id]
    ended = next((execution(each) for each in history if not each.is_open), None)
    good, bad = counts.get("success", 0), counts.get("failed", 0) + counts.get("cancelled", 0)
    return loom.ScheduledWorkflow(
        id=schedule.id,
        workflow_name=schedule.workflow,
        yaml_path=schedule.source,
        schedule=loom.ScheduleConfig(
            cron=terms.cron,
            timezone=terms.timezone,
            enabled=schedule.is_active,
            skip_if_running=terms.skip_if_running,
            max_execution_seconds=terms.max_execution_seconds,
            variables=terms.variables,
            session_mode=_RESUME if schedule.session else _NEW,
        ),
        last_execution_at=int(begun[0].started_at) if begun else 0,
        next_execution_at=schedule.next_at or 0,
        current_execution_id=next((each.run_id for each in begun if each.is_open), ""),
        stats=loom.ScheduleStats(
            total_executions=min(good + bad, _INT32_MAX),
            successful_executions=min(good, _INT32_MAX),
            failed_executions=min(bad, _INT32_MAX),
            skipped_executions=min(counts.get("skipped", 0) + counts.get("missed", 0), _INT32_MAX),
            last_status=ended.status if ended else "",
            last_error=ended.error if ended else "",
        ),
        created_at=int(schedule.created_at),
        updated_at=int(schedule.updated_at),
        last_workflow_id=_session_of(begun[0]) if begun else "",
    )


def execution(firing: Firing) -> loom.ScheduleExecution:
    return loom.ScheduleExecution(
        execution_id=firing.run_id,
        started_at=int(firing.started_at or firing.at),
        completed_at=int(firing.ended_at),
        status=_LOOM_STATUSES.get(firing.status, firing.status),
        error=firing.reason,
        duration_ms=_duration_ms(firing),
        workflow_id=_session_of(firing),
    )


def described(schedule: Schedule, times: Sequence[int], history: Sequence[Firing]) -> ours.Schedule:
    terms = schedule.terms
    return ours.Schedule(
        id=schedule.id,
        workflow=schedule.workflow,
        user=schedule.owner,
        file=schedule.source,
        state="paused" if schedule.is_paused else "active" if terms.enabled else "not enabled",
        cron=terms.cron,
        timezone=terms.timezone,
        wake_on=terms.wake_on,
        variables=terms.variables,
        skip_if_running=terms.skip_if_running,
        max_execution_seconds=terms.max_execution_seconds,
        session_mode=terms.session_mode,
        missed=terms.missed,
        key_id=schedule.key_id,
        next_times=times,
        history=map(_entry, history),
        counts={str(status): count for status, count in schedule.counts.items()},
    )


def _entry(firing: Firing) -> ours.ScheduleEntry:
    return ours.ScheduleEntry(
        kind=firing.kind,
        due_at=firing.at,
        status=firing.status,
        reason=firing.reason,
        run_id=firing.run_id,
        started_at=firing.started_at,
        duration_ms=_duration_ms(firing),
    )


def _duration_ms(firing: Firing) -> int:
    return max(round((firing.ended_at - firing.started_at) * 1000), 0) if firing.started_at else 0


def _session_of(firing: Firing) -> str:
    return (split_turn_id(firing.run_id) or (firing.run_id, 1))[0]
