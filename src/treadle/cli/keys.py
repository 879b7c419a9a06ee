"""treadle keys."""

import re
import time
from datetime import UTC, datetime

import click

from treadle._proto.treadle.v1 import access_pb2 as pb
from treadle._proto.treadle.v1.options_pb2 import Role
from treadle.cli.completion import agent_names
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.key_desk import Desk, with_desk
from treadle.cli.options import INT32_MAX, NAME, TEXT, json_option, server_option
from treadle.cli.output import local_time, note, say, say_table
from treadle.core.units import DAY

_ROLES = [name.removeprefix("ROLE_").lower() for name, number in Role.items() if number]
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": DAY, "w": 7 * DAY}


def _moment(text: str) -> float:
    if span := re.fullmatch(r"(\d{1,9})([smhdw])", text.strip()):
        return time.time() + int(span[1]) * _SECONDS[span[2]]
    try:
        at = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError("give a span, such as 12h or 90d, or a day, such as 2030-01-31.") from None
    return max(at.replace(tzinfo=at.tzinfo or UTC).timestamp(), 1)  # as 0 would be never


@click.group(cls=ListingGroup)
@server_option
@json_option
def keys() -> None:
    """Make, list and revoke API keys.

    With --dir, --data or --database, or in a project's folder, this works on the store itself and
    needs the database key. With --server or --token, it calls a server as an operator.
    """


@keys.command()
@click.option("--user", type=NAME, required=True, help="Whose sessions the key reaches.")
@click.option("--role", type=click.Choice(_ROLES), default="caller", help="[default: caller]")
@click.option("--name", type=TEXT, default="", help="What it is for.")
@click.option(
    "--agent",
    "agents",
    type=NAME,
    shell_complete=agent_names,
    multiple=True,
    help="The only agent that it may use. Repeat it, or list several with commas.",
)
@click.option(
    "--expires", type=_moment, metavar="WHEN", help="Such as 90d, 12h or 2030-01-31 (UTC)."
)
@click.option("--rate", type=click.IntRange(1, INT32_MAX), metavar="N", help="Requests a minute.")
@with_desk
def create(
    desk: Desk,
    user: str,
    role: str,
    name: str,
    agents: tuple[str, ...],
    expires: float | None,
    rate: int | None,
) -> None:
    """Make a key, and show its token once. The first key turns authentication on."""
    request = pb.CreateKeyRequest(
        user=user,
        role=Role.Value(f"ROLE_{role.upper()}"),
        name=name,
        agents=[agent.strip() for listed in agents for agent in listed.split(",")],
        expires_at=expires or 0,
        requests_per_minute=rate or 0,
    )
    made = desk.call("CreateKey", request)
    if desk.remote.as_json:
        say_json({"token": made.token, **_fields(made.key)})
    else:
        say(made.token)
        note(f"The key {made.key.id} of {user}, as {role}. Its token is not shown again.")
    for warning in made.warnings:
        note(warning, fg="yellow")


@keys.command("list")
@click.option("--user", type=NAME, help="Only this user's.")
@with_desk
def list_keys(desk: Desk, user: str | None) -> None:
    """List keys, the newest first."""
    request, listed = pb.ListKeysRequest(user=user or "", limit=100), []
    while True:
        page = desk.call("ListKeys", request)
        listed += page.keys
        if not page.next_offset:
            break
        request.offset = page.next_offset
    if desk.remote.as_json:
        say_json(list(map(_fields, listed)))
    elif listed:
        say_table(
            ("ID", "USER", "ROLE", "STATE", "EXPIRES", "AGENTS", "RATE", "NAME"), map(_row, listed)
        )
    else:
        note("There are no keys. `treadle keys create` makes one.")


@keys.command()
@click.argument("key_id", type=NAME, metavar="ID")
@with_desk
def revoke(desk: Desk, key_id: str) -> None:
    """End a key, by its id or its token. Authentication stays on without any."""
    key = desk.call("RevokeKey", pb.RevokeKeyRequest(id=key_id)).key
    say_json(_fields(key)) if desk.remote.as_json else say(f"{key.id} of {key.user} is revoked.")


def role_name(number: int) -> str:
    return _ROLES[number - 1] if 0 < number <= len(_ROLES) else str(number)


def _fields(key: pb.Key) -> dict[str, object]:
    fields = {field.name: getattr(key, field.name) for field in key.DESCRIPTOR.fields}
    return {**fields, "role": role_name(key.role), "agents": list(key.agents)}


def _row(key: pb.Key) -> tuple[object, ...]:
    terms = local_time(key.expires_at), ",".join(key.agents), key.requests_per_minute or ""
    return key.id, key.user, role_name(key.role), key.state, *terms, key.name
