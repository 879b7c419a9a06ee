"""The commands that delete and restore sessions, through the server."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import click

from treadle._proto.treadle.v1 import store_pb2 as pb
from treadle.cli.confirming import confirm, destructive, will_ask
from treadle.cli.json_output import say_json
from treadle.cli.options import NAME
from treadle.cli.output import counted, local_time, note, say, say_table
from treadle.cli.remote import CallFailed, Remote, with_connection, with_remote
from treadle.connection import Connection

_purge_option = click.option("--purge", is_flag=True, help="Leave no time to restore.")


@click.command()
@click.argument("session_ids", type=NAME, nargs=-1, required=True, metavar="ID...")
@_purge_option
@destructive
@with_remote
def delete(
    remote: Remote, session_ids: tuple[str, ...], purge: bool, dry_run: bool, yes: bool
) -> None:
    """Delete sessions: for good, unless the server keeps deleted ones for a time."""

    def remove(session_id: str, *, dry_run: bool) -> pb.Removal:
        request = pb.RemoveSessionRequest(session_id=session_id, purge=purge, dry_run=dry_run)
        return remote.run(lambda client: client.store.RemoveSession(request)).removal

    wanted = found = list(dict.fromkeys(session_ids))
    if not dry_run and will_ask(yes):
        plans = dict(_each(wanted, partial(remove, dry_run=True)))
        if found := list(plans):
            what = f"the session {found[0]}" if len(found) == 1 else counted(len(found), "session")
            confirm(f"Delete {what}{_finality(plans[found[0]])}?", yes)
    done = []
    for session_id, removal in _each(found, partial(remove, dry_run=dry_run)):
        done.append(session_id)
        if not remote.as_json:
            verb = "Would delete" if dry_run else "Deleted"
            say(f"{verb} {session_id}{_finality(removal) if removal.restorable_days else ''}.")
        _note_unfinished(removal)
    if remote.as_json:
        say_json([{"id": each, "deleted": each in done and not dry_run} for each in wanted])
    sys.exit(0 if done == wanted else 1)


@click.command()
@with_connection
async def deleted(client: Connection, as_json: bool) -> None:
    """List the deleted sessions that can still be restored."""
    request = pb.ListDeletedSessionsRequest()
    listed = [each async for each in client.store.ListDeletedSessions(request)]
    if as_json:
        say_json(listed)
    elif listed:
        rows = (
            (each.session_id, each.messages, local_time(each.deleted_at), local_time(each.purge_at))
            for each in listed
        )
        say_table(("ID", "MESSAGES", "DELETED", "KEPT UNTIL"), rows)
    else:
        note("There are none. storage.retention.keep_deleted_days sets how long they are kept.")


@click.command()
@click.argument("session_id", type=NAME, metavar="ID")
@with_connection
async def restore(client: Connection, as_json: bool, session_id: str) -> None:
    """Bring a deleted session back."""
    await client.store.RestoreSession(pb.RestoreSessionRequest(session_id=session_id))
    if as_json:
        say_json({"id": session_id, "restored": True})
    else:
        say(f"Restored {session_id}.")


@click.command()
@click.option(
    "--idle-days",
    type=click.FloatRange(0, min_open=True),
    metavar="DAYS",
    help="Delete the sessions that have not changed for so long.",
)
@click.option("--deleted", is_flag=True, help="Purge the sessions that are deleted already.")
@click.option("--user", type=NAME, help="Only this user's.  [default: everyone's]")
@_purge_option
@destructive
@with_remote
def prune(
    remote: Remote,
    idle_days: float | None,
    deleted: bool,
    user: str | None,
    purge: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Delete old sessions, through the running server. It spares any with an open turn."""
    if bool(idle_days) == deleted:
        raise click.UsageError("Give either --idle-days or --deleted.")

    async def call(client: Connection, dry_run: bool) -> pb.Removal:
        request = pb.PruneSessionsRequest(user=user or "", purge=purge, dry_run=dry_run)
        if idle_days:
            request.idle_days = idle_days
        else:
            request.deleted = True
        return (await client.store.PruneSessions(request)).removal

    _remove_many(remote, call, dry_run, yes)


@click.command()
@click.argument("user", type=NAME)
@destructive
@with_remote
def erase_user(remote: Remote, user: str, dry_run: bool, yes: bool) -> None:
    """Purge all of a user's sessions and artifacts, through the running server."""

    async def call(client: Connection, dry_run: bool) -> pb.Removal:
        request = pb.EraseUserRequest(user=user, dry_run=dry_run)
        return (await client.store.EraseUser(request)).removal

    removal = _remove_many(remote, call, dry_run, yes)
    if not (removal.sessions or removal.artifacts):
        note(f'Nothing is stored of the user "{user}".', fg="yellow")
    elif not dry_run:
        note(
            "Backups still hold this data, as do the old copies that `treadle db stats` lists. "
            "`treadle db compact` removes any scraps from the store's free space."
        )


def _remove_many(
    remote: Remote,
    call: Callable[[Connection, bool], Awaitable[pb.Removal]],
    dry_run: bool,
    yes: bool,
) -> pb.Removal:
    if not dry_run and will_ask(yes):
        plan = remote.run(lambda client: call(client, True))
        if plan.sessions or plan.artifacts:
            confirm(f"Delete {_described(plan)}?", yes)
        else:
            dry_run = True  # nothing that comes meanwhile may go unasked
    removal = remote.run(lambda client: call(client, dry_run))
    if remote.as_json:
        say_json(removal)
    elif removal.sessions or removal.artifacts:
        say(f"{'Would delete' if dry_run else 'Deleted'} {_described(removal)}.")
    else:
        say("There is nothing to delete.")
    _note_unfinished(removal)
    return removal


def _each(
    session_ids: list[str], remove: Callable[[str], pb.Removal]
) -> Iterator[tuple[str, pb.Removal]]:
    """Reports a failure, and goes on while there is a server."""
    for session_id in session_ids:
        try:
            yield session_id, remove(session_id)
        except CallFailed as failure:
            failure.show()
            if failure.error.code == "UNAVAILABLE":
                return


def _described(removal: pb.Removal) -> str:
    sessions = f"{counted(removal.sessions, 'session')} ({counted(removal.messages, 'message')})"
    artifacts = f" and {counted(removal.artifacts, 'artifact')}" if removal.artifacts else ""
    return sessions + artifacts + _finality(removal)


def _finality(removal: pb.Removal) -> str:
    if days := removal.restorable_days:
        return f", restorable for {days:g} day{'' if days == 1 else 's'}"
    return " for good"


def _note_unfinished(removal: pb.Removal) -> None:
    if removal.is_unfinished:
        note("The server is still erasing it from the disk, and finishes by itself.")
