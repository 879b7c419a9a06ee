"""treadle approvals."""

from textwrap import indent

import click

from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, json_option, limit_option, server_option
from treadle.cli.output import local_time, note, say, say_table
from treadle.cli.remote import aimed_at, with_client
from treadle.client import Approval, Client
from treadle.client.values import Decision
from treadle.core.tool_names import GATE_TOOL

_id_argument = click.argument("approval_id", type=TEXT, metavar="ID")


@click.group(cls=ListingGroup)
@server_option
@json_option
def approvals() -> None:
    """See and decide what turns ask of people, for every user."""


@approvals.command("list")
@click.option("--all", "with_decided", is_flag=True, help="Also those that were decided.")
@click.option("--session", type=TEXT, default="", metavar="ID", help="Only this session's.")
@limit_option
@with_client
async def list_approvals(
    client: Client, as_json: bool, with_decided: bool, session: str, limit: int
) -> None:
    """List what waits for a person, newest first."""
    listed = await client.list_approvals(
        session=session, only_open=not with_decided, all_users=True, limit=limit
    )
    if as_json:
        say_json(listed)
    elif listed:
        say_table(("ID", "USER", "TURN", "AGENT", "STATE", "ASKS"), map(_row, listed))
        for each in listed:
            if "\n" in each.question.strip():  # such as a file, which one line would garble
                say(f"\n{each.id} asks:", bold=True)
                say(indent(each.question, "  "))
    else:
        note("Nothing was asked." if with_decided else "Nothing waits for a person.")


@approvals.command()
@_id_argument
@with_client
async def approve(client: Client, as_json: bool, approval_id: str) -> None:
    """Let a call run."""
    await decide(client, as_json, approval_id, "approved", "")


@approvals.command()
@_id_argument
@click.option("--reason", type=TEXT, default="", help="The model reads this.")
@with_client
async def deny(client: Client, as_json: bool, approval_id: str, reason: str) -> None:
    """Refuse a call."""
    await decide(client, as_json, approval_id, "denied", reason)


@approvals.command()
@_id_argument
@click.argument("text", type=TEXT)
@with_client
async def answer(client: Client, as_json: bool, approval_id: str, text: str) -> None:
    """Answer a model's question."""
    await decide(client, as_json, approval_id, "answered", text)


async def decide(client: Client, as_json: bool, name: str, verdict: Decision, text: str) -> None:
    decided = await client.decide(name, verdict, text, all_users=True)
    if as_json:
        say_json(decided)
    else:
        say(f"{decided.id}: {decided.verdict}. {wording(decided)}")


def wording(approval: Approval) -> str:
    """Arguments are shown whole, as they are what is approved."""
    if approval.kind == "question":
        return approval.question
    return f"{approval.question} {_without_invisibles(approval.arguments_json)}"


def commands_for(approval: Approval, server: str) -> str:
    commands = {
        "call": "`treadle approvals approve {0}` or `treadle approvals deny {0}`",
        "question": "`treadle approvals answer {0} TEXT`",
        "outcome": "`treadle turns resolve {} done` (or failed, or retry)",
    }
    if approval.tool == GATE_TOOL:
        commands["question"] = f"{commands['call']}, or to have it revised {commands['question']}"
    return aimed_at(server, commands[approval.kind].format(approval.id))


def _without_invisibles(text: str) -> str:
    """Such as those that turn text around, and could make one call look like another."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _row(approval: Approval) -> tuple[object, ...]:
    if approval.verdict:
        state = " by ".join(filter(None, (approval.verdict, approval.decided_by)))
    else:
        state = f"open until {local_time(approval.expires_at)}" if approval.expires_at else "open"
    return approval.id, approval.user, approval.turn_id, approval.agent, state, wording(approval)
