"""treadle schedules."""

import secrets
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import click

from treadle._proto.loom.v1 import schedule_pb2 as loom
from treadle._proto.treadle.v1 import schedules_pb2 as pb
from treadle.cli.completion import workflow_names
from treadle.cli.confirming import confirm, destructive
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, json_option, server_option, var_option
from treadle.cli.output import CommandError, note, say, say_fields, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection, paged
from treadle.core.text import shorten

_id_argument = click.argument("reference", type=TEXT, metavar="ID", shell_complete=workflow_names)


@click.group(cls=ListingGroup)
@server_option
@json_option
def schedules() -> None:
    """List, pause and trigger schedules. For an ID, the workflow's name will do."""


@schedules.command("list")
@click.option("--all-users", is_flag=True, help="Everyone's. Reach one of them with --as.")
@with_connection
async def list_schedules(client: Connection, as_json: bool, all_users: bool) -> None:
    """List schedules with their next times, each in its own time zone."""
    request = pb.ListSchedulesRequest(all_users=all_users)
    listed, _ = await paged(client.schedules.ListSchedules, request, "schedules")
    if as_json:
        say_json(listed)
    elif listed:
        rows = (
            (s.id, s.user, _when(s), s.state, _next(s), s.history[0].status if s.history else "")
            for s in listed
        )
        say_table(("ID", "USER", "WHEN", "STATE", "NEXT", "LAST"), rows)
    else:
        note("There are no schedules. Add a `schedule` block to a file in workflows/.")


@schedules.command()
@_id_argument
@click.option(
    "--times", type=click.IntRange(1, 100), default=5, show_default=True, help="Next times to show."
)
@click.option(
    "--history", type=click.IntRange(1, 500), default=20, show_default=True, help="Entries to show."
)
@with_connection
async def show(client: Connection, as_json: bool, reference: str, times: int, history: int) -> None:
    """Show a schedule, its next times, and what became of its last ones."""
    schedule = await _described(client, reference, times, history)
    if as_json:
        return say_json(schedule)
    say_fields(
        {
            "Schedule": schedule.id,
            "Workflow": schedule.workflow,
            "File": schedule.file,
            "User": schedule.user,
            "Key": schedule.key_id,
            "State": schedule.state,
            "When": _when(schedule),
            "Time zone": schedule.timezone,
            "Missed slots": "the latest runs" if schedule.missed == "latest" else "are skipped",
            "Overlap": "is skipped" if schedule.skip_if_running else "is allowed",
            "Sessions": schedule.session_mode,
            "Time limit": f"{schedule.max_execution_seconds} s",
            "Variables": ", ".join(
                f"{name}={shorten(value, 60)}" for name, value in sorted(schedule.variables.items())
            ),
            "So far": ", ".join(f"{n:,} {status}" for status, n in sorted(schedule.counts.items())),
        }
    )
    if schedule.next_times:
        say("\nNext:" if schedule.state == "active" else "\nNext, if it were active:", bold=True)
        say("\n".join(f"  {_time(schedule, each)}" for each in schedule.next_times))
    if schedule.history:
        say()
        rows = (
            (_time(schedule, e.due_at), e.kind, e.status, e.run_id, shorten(e.reason, 200))
            for e in schedule.history
        )
        say_table(("DUE", "BY", "STATUS", "RUN", "REASON"), rows)
    return None


@schedules.command()
@_id_argument
@with_connection
async def pause(client: Connection, as_json: bool, reference: str) -> None:
    """Begin no more runs until it is resumed. Those under way go on."""
    await client.loom.PauseSchedule(loom.PauseScheduleRequest(schedule_id=reference))
    _say_state(await _described(client, reference), as_json)


@schedules.command()
@_id_argument
@with_connection
async def resume(client: Connection, as_json: bool, reference: str) -> None:
    """Go on with the next slot. Those that passed meanwhile do not run."""
    await client.loom.ResumeSchedule(loom.ResumeScheduleRequest(schedule_id=reference))
    _say_state(await _described(client, reference), as_json)


@schedules.command()
@_id_argument
@var_option
@with_connection
async def trigger(
    client: Connection, as_json: bool, reference: str, variables: dict[str, str]
) -> None:
    """Begin a run now, also if it is paused or not enabled, and print the run's id."""
    request = loom.TriggerScheduledWorkflowRequest(schedule_id=reference, variables=variables)
    metadata = (("idempotency-key", secrets.token_hex(16)),)
    run_id = (await client.loom.TriggerScheduledWorkflow(request, metadata=metadata)).execution_id
    if as_json:
        say_json({"run_id": run_id})
    else:
        say(run_id)


@schedules.command()
@_id_argument
@destructive
@with_connection
async def delete(
    client: Connection, as_json: bool, reference: str, dry_run: bool, yes: bool
) -> None:
    """Delete a schedule that was made by RPC, and its history. Its runs stay."""
    schedule = await _described(client, reference)
    if schedule.file:
        raise CommandError(f"The schedule comes from {schedule.file}. Edit that file, or pause it.")
    if not dry_run:
        confirm(f"Delete {schedule.id} and its history?", yes)
        request = loom.DeleteScheduledWorkflowRequest(schedule_id=schedule.id)
        await client.loom.DeleteScheduledWorkflow(request)
    if as_json:
        say_json({"id": schedule.id, "deleted": not dry_run})
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {schedule.id}.")


async def _described(
    client: Connection, reference: str, times: int = 1, history: int = 1
) -> pb.Schedule:
    request = pb.GetScheduleRequest(id=reference, times=times, history=history)
    return (await client.schedules.GetSchedule(request)).schedule


def _say_state(schedule: pb.Schedule, as_json: bool) -> None:
    if as_json:
        say_json(schedule)
    else:
        following = f" Next: {when}." if (when := _next(schedule)) else ""
        say(f"{schedule.id} is {schedule.state}.{following}")


def _when(schedule: pb.Schedule) -> str:
    events = f"on {' '.join(schedule.wake_on)}" if schedule.wake_on else ""
    return ", ".join(filter(None, (schedule.cron, events)))


def _next(schedule: pb.Schedule) -> str:
    has_next = schedule.state == "active" and schedule.next_times
    return _time(schedule, schedule.next_times[0]) if has_next else ""


def _time(schedule: pb.Schedule, instant: float) -> str:
    try:
        moment = datetime.fromtimestamp(instant, ZoneInfo(schedule.timezone))
    except (KeyError, ValueError):  # the server knows a zone that this machine does not
        moment = datetime.fromtimestamp(instant, UTC)
    return f"{moment:%a %Y-%m-%d %H:%M:%S %Z}"
