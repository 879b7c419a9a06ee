"""treadle sessions."""

from pathlib import Path
from textwrap import indent

import click

from treadle._proto.loom.v1 import session_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.deleting import delete, deleted, restore
from treadle.cli.groups import ListingGroup
from treadle.cli.journal_formats import FORMATS, SUFFIXES, exported
from treadle.cli.json_output import say_json
from treadle.cli.notebook import notebook
from treadle.cli.options import (
    TEXT,
    json_option,
    limit_option,
    output_option,
    server_option,
)
from treadle.cli.output import (
    local_time,
    note,
    note_rest,
    say,
    say_bytes,
    say_fields,
    say_table,
)
from treadle.cli.remote import with_connection
from treadle.cli.saving import private_file
from treadle.cli.session_memory import compact, context, fork, pin, search
from treadle.connection import Connection, paged

_ROLE_COLOURS = {"user": "cyan", "assistant": "green", "tool": "yellow"}


@click.group(
    cls=ListingGroup, commands=[search, context, pin, compact, fork, delete, deleted, restore]
)
@server_option
@json_option
def sessions() -> None:
    """List, read, search and manage conversations."""


@sessions.command("list")
@click.option(
    "--agent",
    type=TEXT,
    shell_complete=agent_names,
    default="",
    metavar="NAME",
    help="Only this agent's.",
)
@limit_option
@with_connection
async def list_sessions(client: Connection, as_json: bool, agent: str, limit: int) -> None:
    """List sessions, newest first."""
    request = pb.ListSessionsRequest(agent_id=agent)
    listed, page = await paged(client.loom.ListSessions, request, "sessions", limit)
    if as_json:
        say_json(listed)
    elif listed:
        say_table(("ID", "AGENT", "MESSAGES", "COST", "UPDATED", "NAME"), map(_row, listed))
    else:
        note(
            f"There are no sessions{f' with {agent}' if agent else ''}. `treadle chat` starts one."
        )
    note_rest(len(listed), page.total_count, "sessions")


@sessions.command()
@click.argument("session_id", type=TEXT, metavar="ID")
@with_connection
async def show(client: Connection, as_json: bool, session_id: str) -> None:
    """Show a session's messages and tool calls."""
    session = await client.loom.GetSession(pb.GetSessionRequest(session_id=session_id))
    request = pb.GetConversationHistoryRequest(session_id=session_id)
    messages, _ = await paged(client.loom.GetConversationHistory, request, "messages")
    if as_json:
        say_json({"session": session, "messages": messages})
    else:
        _say_transcript(session, messages)


@sessions.command()
@click.argument("session_id", type=TEXT, metavar="ID")
@output_option
@click.option(
    "--format",
    "form",
    type=click.Choice(FORMATS),
    help="jsonl and json hold every journal entry. ipynb is a notebook that runs the session's "
    "code again.  [default: by the file's ending, or jsonl]",
)
@with_connection
async def export(
    client: Connection, as_json: bool, session_id: str, output: Path, form: str | None
) -> None:
    """Export a whole session, with nothing shortened."""
    form = form or ("json" if as_json else SUFFIXES.get(output.suffix, "jsonl"))
    pieces = notebook(client, session_id) if form == "ipynb" else exported(client, session_id, form)
    if output == Path("-"):
        async for piece in pieces:
            say_bytes(piece)
        return
    with private_file(output) as file:
        async for piece in pieces:
            file.write(piece)
    note(f"Wrote {output}.")


def _row(session: pb.Session) -> tuple[object, ...]:
    count, updated = session.conversation_count, local_time(session.updated_at)
    return session.id, session.agent_name, count, _cost(session), updated, session.name


def _cost(session: pb.Session) -> str:
    return f"${session.total_cost_usd:.4f}" if session.total_cost_usd else ""


def _say_transcript(session: pb.Session, messages: list[pb.Message]) -> None:
    say_fields(
        {
            "Session": session.id,
            "Name": session.name,
            "Agent": session.agent_name,
            "Started": local_time(session.created_at),
            "Messages": session.conversation_count,
            "Cost": _cost(session),
        }
    )
    for message in messages:
        say(f"\n{_speaker(message)}", end="", bold=True, fg=_ROLE_COLOURS.get(message.role))
        say(f"  {local_time(message.timestamp)}  msg:{message.id}", dim=True)
        if message.content:
            say(indent(message.content.rstrip(), "  "))
        for call in message.tool_calls if message.role == "assistant" else ():
            say(indent(f"→ {call.name} {call.args_json}", "  "), fg="yellow")


def _speaker(message: pb.Message) -> str:
    if message.role != "tool" or not message.tool_calls:
        return message.role
    call = message.tool_calls[0]
    return f"tool {call.name} ({f'{call.duration_ms} ms' if call.success else 'failed'})"
