"""treadle workflows."""

import asyncio
import secrets
from textwrap import indent

import click

from treadle._proto.loom.v1 import workflow_pb2
from treadle._proto.treadle.v1 import runs_pb2 as pb
from treadle._proto.treadle.v1 import turns_pb2
from treadle.cli.chat.following import follow
from treadle.cli.completion import workflow_names
from treadle.cli.councils import interject
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import (
    INT32_MAX,
    TEXT,
    json_option,
    limit_option,
    server_option,
    var_option,
)
from treadle.cli.output import local_time, note, say, say_fields, say_table
from treadle.cli.remote import with_client
from treadle.client import Client
from treadle.connection import paged
from treadle.core.tasks import uninterrupted
from treadle.core.text import shorten

_CANCEL_SECONDS = 10
_name_argument = click.argument("name", type=TEXT, shell_complete=workflow_names)
_id_argument = click.argument("run_id", type=TEXT, metavar="ID")
_detach_option = click.option(
    "--detach", is_flag=True, help="Print the run's id, and leave it running."
)


@click.group(cls=ListingGroup, commands=[interject])
@server_option
@json_option
def workflows() -> None:
    """List, run and draw workflows, and manage their runs."""


@workflows.command("list")
@with_client
async def list_workflows(client: Client, as_json: bool) -> None:
    """List the saved workflows."""
    listed = list((await client.loom.ListWorkflows(workflow_pb2.ListWorkflowsRequest())).workflows)
    if as_json:
        say_json(listed)
    elif listed:
        rows = ((w.name, w.type or "coordinator", shorten(w.description, 80)) for w in listed)
        say_table(("NAME", "TYPE", "DESCRIPTION"), rows)
    else:
        note("There are no workflows. Save one in workflows/.")


@workflows.command()
@_name_argument
@click.argument("text", type=TEXT, required=False, metavar="[INPUT]")
@var_option
@click.option(
    "--timeout", type=click.IntRange(1, INT32_MAX), metavar="SECONDS", help="For the whole run."
)
@_detach_option
@with_client
async def run(
    client: Client,
    as_json: bool,
    name: str,
    text: str | None,
    variables: dict[str, str],
    timeout: int | None,
    detach: bool,
) -> None:
    """Run a workflow, with INPUT as {{input}}, and show its steps as they happen.

    Ctrl-C cancels the run. The exit code is 1 unless it completes.
    """
    request = pb.StartRunRequest(
        workflow=name,
        variables=variables if text is None else variables | {"input": text},
        idempotency_key=secrets.token_hex(16),
        timeout_seconds=timeout or 0,
    )
    await _see_through(client, as_json, (await client.runs.StartRun(request)).run, detach)


@workflows.command()
@_id_argument
@_detach_option
@with_client
async def retry(client: Client, as_json: bool, run_id: str, detach: bool) -> None:
    """Run again what failed or was cancelled, without paying for its finished steps."""
    request = pb.RetryRunRequest(id=run_id, idempotency_key=secrets.token_hex(16))
    await _see_through(client, as_json, (await client.runs.RetryRun(request)).run, detach)


@workflows.command()
@click.argument("name", type=TEXT, shell_complete=workflow_names, default="")
@click.option("--all-users", is_flag=True, help="Everyone's. Reach one of them with --as.")
@limit_option
@with_client
async def runs(client: Client, as_json: bool, name: str, all_users: bool, limit: int) -> None:
    """List runs, of all workflows or of one, the newest first."""
    request = pb.ListRunsRequest(workflow=name, all_users=all_users)
    listed, _ = await paged(client.runs.ListRuns, request, "runs", limit)
    if as_json:
        say_json(listed)
    elif listed:
        rows = (
            (r.id, r.user, r.workflow, _state(r), local_time(r.turn.created_at)) for r in listed
        )
        say_table(("ID", "USER", "WORKFLOW", "STATE", "STARTED"), rows)
    else:
        note("There are no runs. `treadle workflows run` begins one.")


@workflows.command()
@_id_argument
@with_client
async def show(client: Client, as_json: bool, run_id: str) -> None:
    """Show a run as it is now, with its steps."""
    found = await _get(client, run_id)
    if as_json:
        say_json(found)
        return
    turn = found.turn
    say_fields(
        {
            "Run": found.id,
            "Workflow": f"{found.workflow} ({found.type})",
            "State": _state(found),
            "Started": local_time(turn.created_at),
            "Tokens": turn.input_tokens + turn.output_tokens,
            "Cost": f"${turn.cost_usd:.4f}" if turn.cost_usd else "",
            "Waits for": ", ".join(each.id for each in turn.approvals),
            "Error": turn.error.message,
            **{
                key.replace("_", " ").capitalize(): value
                for key, value in sorted(found.metadata.items())
            },
        }
    )
    say()
    rows = (
        (s.name, s.agent, s.state, s.tokens, s.turn_id, shorten(s.text, 50)) for s in found.steps
    )
    say_table(("STEP", "AGENT", "STATE", "TOKENS", "TURN", "ANSWER"), rows)
    if turn.answer:
        say("\nAnswer", bold=True)
        say(indent(turn.answer.rstrip(), "  "))


@workflows.command()
@_id_argument
@with_client
async def cancel(client: Client, as_json: bool, run_id: str) -> None:
    """Stop a run and its steps."""
    await client.cancel((await _get(client, run_id)).turn.id)
    ended = await _get(client, run_id)
    if as_json:
        say_json(ended)
    elif (state := _state(ended)) == "cancelled":
        say(f"{ended.id} is cancelled.")
    else:
        say(f"{ended.id} had already ended: {state}.")


@workflows.command()
@_name_argument
@with_client
async def graph(client: Client, as_json: bool, name: str) -> None:
    """Print a workflow as a Mermaid flowchart."""
    described = await client.runs.GetWorkflow(pb.GetWorkflowRequest(workflow=name))
    if as_json:
        say_json(described)
    else:
        say(described.mermaid, end="")


async def _see_through(client: Client, as_json: bool, begun: pb.Run, detach: bool) -> None:
    if detach:
        say_json(begun) if as_json else say(begun.id)
        return
    note(f"Run: {begun.id}")
    try:
        turn = await follow(client, begun.turn.id, streams=False, answers=not as_json)
    except asyncio.CancelledError:
        await uninterrupted(asyncio.wait_for(client.cancel(begun.turn.id), _CANCEL_SECONDS))
        raise
    if as_json:
        say_json(await _get(client, begun.id))
    if turn.error:
        raise turn.error


async def _get(client: Client, run_id: str) -> pb.Run:
    return (await client.runs.GetRun(pb.GetRunRequest(id=run_id))).run


def _state(found: pb.Run) -> str:
    return turns_pb2.TurnState.Name(found.turn.state).removeprefix("TURN_STATE_").lower()
