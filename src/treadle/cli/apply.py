"""treadle apply."""

import asyncio
from pathlib import Path

import click

from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.cli.bundle import file_argument, planned, root_option
from treadle.cli.json_output import say_json
from treadle.cli.output import CommandError, note, say
from treadle.cli.remote import with_connection
from treadle.cli.revisions import canary_text, deployment_of, say_diff
from treadle.connection import Connection

_LOOK_SECONDS = 0.25


@click.command()
@file_argument
@root_option
@click.option("--wait", is_flag=True, help="Until it is live. Exit with 1 if it is refused.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Wait no longer than this. Implies --wait.  [default: 600]",
)
@click.option("--dry-run", is_flag=True, help="Show what would change, and stop.")
@with_connection
async def apply(
    client: Connection,
    as_json: bool,
    file: Path,
    root: Path | None,
    wait: bool,
    timeout: float | None,
    dry_run: bool,
) -> None:
    """Deploy an agent's file to a server, through its checks and its canary.

    Its templates, prompts and skills go with it. Python tools must be on the server already.
    """
    files, plan = await planned(client, file, root)
    if dry_run:
        (say_json(plan) if as_json else say_diff(plan.diff))
        return
    for widening in plan.diff.widenings:
        note(f"! {widening}", fg="yellow")
    applied = await client.deployments.ApplyAgent(pb.ApplyAgentRequest(files=files))
    state, revision = applied.deployment, applied.revision
    if wait or timeout:
        state = await _outcome(client, state, revision, timeout or 600)
    if as_json:
        say_json(pb.ApplyAgentResponse(revision=revision, deployment=state))
    what = f"Revision {revision[:12]} of {state.name}"
    if state.live == revision:
        progress = "is deployed, but the agent is stopped" if state.stopped else "is live"
    elif not _is_on_its_way(state, revision):
        why = state.note if state.candidate == revision else "Something newer took its place."
        raise CommandError(f"{what} did not go live. {why}")
    else:
        progress = "is a canary" if state.stage == "canary" else "is being checked"
        if wait or timeout:
            raise CommandError(f"{what} {progress} still, and goes on. {state.note}".strip())
    if not as_json:
        say(f"{what} {progress}.")


def _is_on_its_way(state: pb.Deployment, revision: str) -> bool:
    return state.candidate == revision and state.stage in ("checking", "canary")


async def _outcome(
    client: Connection, state: pb.Deployment, revision: str, seconds: float
) -> pb.Deployment:
    loop, told = asyncio.get_running_loop(), None
    deadline = loop.time() + seconds
    while _is_on_its_way(state, revision) and loop.time() < deadline:
        if told != (told := (state.stage, state.note)):
            is_canary = state.stage == "canary"
            note(f"Canary: {canary_text(state.canary)}" if is_canary else state.note or "Checking…")
        await asyncio.sleep(_LOOK_SECONDS)
        state = await deployment_of(client, state.agent_id)
    return state
