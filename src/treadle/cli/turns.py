"""treadle turns."""

from contextlib import aclosing, closing
from textwrap import indent

import click

from treadle import events
from treadle.cli.approvals import decide
from treadle.cli.chat.turn_view import TurnView
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, json_option, limit_option, server_option
from treadle.cli.output import CommandError, local_time, note, say, say_fields, say_table
from treadle.cli.remote import with_client
from treadle.client import Client, Turn
from treadle.client.values import Decision
from treadle.core.text import shorten

_id_argument = click.argument("turn_id", type=TEXT, metavar="ID")


@click.group(cls=ListingGroup)
@server_option
@json_option
def turns() -> None:
    """List, show, watch, cancel and resolve turns."""


@turns.command("list")
@click.option("--open", "only_open", is_flag=True, help="Only those that have not ended.")
@click.option("--session", type=TEXT, default="", metavar="ID", help="Only this session's.")
@click.option("--all-users", is_flag=True, help="Everyone's. Reach one of them with --as.")
@limit_option
@with_client
async def list_turns(
    client: Client, as_json: bool, only_open: bool, session: str, all_users: bool, limit: int
) -> None:
    """List turns, those of the newest session first."""
    listed = await client.list_turns(
        session=session, only_open=only_open, all_users=all_users, limit=limit
    )
    if as_json:
        say_json(listed)
    elif listed:
        say_table(("ID", "USER", "AGENT", "STATE", "UPDATED", "MESSAGE"), map(_row, listed))
    else:
        note("No turn is open." if only_open else "There are no turns. `treadle chat` takes one.")


@turns.command()
@_id_argument
@with_client
async def show(client: Client, as_json: bool, turn_id: str) -> None:
    """Show a turn as it is now, with its answer and what the checks of that found."""
    turn = await client.get_turn(turn_id)
    if as_json:
        say_json(turn)
        return
    say_fields(
        {
            "Turn": turn.id,
            "Agent": turn.agent,
            "State": turn.state,
            "Updated": local_time(turn.updated_at),
            "Cost": f"${turn.cost_usd:.4f}" if turn.cost_usd else "",
            "Error": turn.error or "",
        }
    )
    parts = {
        "Question": turn.question,
        "Answer": turn.text,
        "Checks": str(turn.answer_checks or ""),
    }
    for heading, text in parts.items():
        if text:
            say(f"\n{heading}", bold=True)
            say(indent(text.rstrip(), "  "))


@turns.command()
@_id_argument
@click.option("--cursor", type=TEXT, default="", help="Go on after this event of --json.")
@with_client
async def watch(client: Client, as_json: bool, turn_id: str, cursor: str) -> None:
    """Show a turn from its start to its end. Ctrl-C leaves it running.

    With --json, each event is one line. The exit code is 1 unless the turn completes.
    """
    with closing(TurnView(client.server, streams=True)) as view:
        async with aclosing(client.watch(turn_id, cursor)) as watched:
            async for event in watched:
                if as_json:
                    say_json({"event": type(event).__name__, **vars(event)}, indent=None)
                else:
                    view.show(event)
                if isinstance(event, events.Ended) and event.turn.error:
                    raise event.turn.error


@turns.command()
@_id_argument
@with_client
async def cancel(client: Client, as_json: bool, turn_id: str) -> None:
    """Stop a turn, running or queued."""
    turn = await client.cancel(turn_id)
    if as_json:
        say_json(turn)
    elif turn.state == "cancelled":
        say(f"{turn.id} is cancelled.")
    else:
        say(f"{turn.id} had already ended: {turn.state}.")


@turns.command()
@_id_argument
@click.argument("verdict", type=click.Choice(("done", "failed", "retry")))
@click.option("--text", type=TEXT, default="", help="For the model: the result, or what failed.")
@with_client
async def resolve(
    client: Client, as_json: bool, turn_id: str, verdict: Decision, text: str
) -> None:
    """Say how a call with an unknown outcome ended. ID is its turn's, or its own (apr_...)."""
    name = await _unknown_call(client, turn_id) if "/" in turn_id else turn_id
    await decide(client, as_json, name, verdict, text)


async def _unknown_call(client: Client, turn_id: str) -> str:
    turn = await client.get_turn(turn_id)
    match [each for each in turn.approvals if each.kind == "outcome"]:
        case [only]:
            return only.id
        case []:
            raise CommandError(f"{turn.id} is {turn.state}, and has no call to resolve.")
        case several:
            names = ", ".join(f"{each.id} ({each.tool})" for each in several)
            raise CommandError(f"{turn.id} has several calls to resolve. Name one: {names}.")


def _row(turn: Turn) -> tuple[object, ...]:
    state = f"failed ({turn.error.cause})" if turn.error and turn.state == "failed" else turn.state
    updated, message = local_time(turn.updated_at), shorten(turn.question, 60)
    return turn.id, turn.user, turn.agent, state, updated, message
