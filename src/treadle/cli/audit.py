"""treadle audit and treadle whoami."""

import click

from treadle._proto.treadle.v1 import access_pb2 as pb
from treadle.cli.json_output import say_json
from treadle.cli.keys import role_name
from treadle.cli.options import NAME, limit_option
from treadle.cli.output import local_time, note, say_fields, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection, paged


@click.command()
@click.option("--user", type=NAME, help="Only what this user did.")
@click.option("--refused", is_flag=True, help="Only calls that were refused.")
@limit_option
@with_connection
async def audit(
    client: Connection, as_json: bool, user: str | None, refused: bool, limit: int
) -> None:
    """Show who changed what, and who was refused, newest first."""
    request = pb.ListAuditEventsRequest(user=user or "", only_refused=refused)
    events, _ = await paged(client.access.ListAuditEvents, request, "events", limit)
    if as_json:
        say_json(events)
    elif events:
        say_table(("TIME", "USER", "KEY", "ACTION", "OUTCOME", "FROM", "TARGET"), map(_row, events))
    else:
        note("The audit log has no such event.")


@click.command()
@with_connection
async def whoami(client: Connection, as_json: bool) -> None:
    """Show who the server takes you for."""
    caller = await client.access.GetCaller(pb.GetCallerRequest())
    if as_json:
        say_json(caller)
        return
    say_fields(
        {
            "User": caller.user,
            "Acting as": caller.acting_as,
            "Role": role_name(caller.role),
            "Known by": "nothing: the server is open"
            if caller.via == "open"
            else caller.key_id or caller.via,
            "Agents": ", ".join(caller.agents),
            "Expires": local_time(caller.expires_at),
        }
    )


def _row(event: pb.AuditEvent) -> tuple[object, ...]:
    user = " as ".join(filter(None, (event.user, event.acting_as)))
    what = event.action, event.outcome, event.peer, event.target
    return local_time(event.at), user, event.key_id, *what
