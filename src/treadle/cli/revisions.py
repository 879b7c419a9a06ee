"""treadle agents history, diff, rollback and promote."""

from textwrap import indent

import click

from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.json_output import say_json
from treadle.cli.options import NAME, TEXT, limit_option
from treadle.cli.output import local_time, note, say, say_fields, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection, paged

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


@click.command()
@click.argument("name", type=NAME, shell_complete=agent_names)
@limit_option
@with_connection
async def history(client: Connection, as_json: bool, name: str, limit: int) -> None:
    """Show which revision is live, and what became of the others."""
    state, request = await deployment_of(client, name), pb.ListRevisionsRequest(agent=name)
    events, _ = await paged(client.deployments.ListRevisions, request, "events", limit)
    if as_json:
        say_json({"deployment": state, "events": events})
        return
    say_deployment(state)
    if events:
        say()
        rows = ((e.revision[:12], e.event, local_time(e.at), e.by, e.note) for e in events)
        say_table(("REVISION", "EVENT", "WHEN", "BY", "NOTE"), rows)


@click.command()
@click.argument("name", type=NAME, shell_complete=agent_names)
@click.argument("before", metavar="[FROM]", type=TEXT, default="")
@click.argument("after", metavar="[TO]", type=TEXT, default="")
@with_connection
async def diff(client: Connection, as_json: bool, name: str, before: str, after: str) -> None:
    """Compare two revisions, and call out new tools and wider permissions.

    Each is the start of a hash, `live` or `disk`. TO is `live` by default. With neither, it shows
    the newest change: what is waiting to go live, or else what last did.
    """
    request = pb.DiffRevisionsRequest(agent=name, from_revision=before, to_revision=after)
    found = (await client.deployments.DiffRevisions(request)).diff
    (say_json if as_json else say_diff)(found)


@click.command()
@click.argument("name", type=NAME, shell_complete=agent_names)
@click.argument("revision", type=NAME, required=False)
@with_connection
async def rollback(client: Connection, as_json: bool, name: str, revision: str | None) -> None:
    """Make an earlier revision live: by default the one before.

    If a newer one is being checked, has failed or is a canary, only that is dropped. A rollback
    holds, also across restarts, until the agent's file changes.
    """
    before = await deployment_of(client, name)
    request = pb.RollBackAgentRequest(agent=name, revision=revision or "")
    state = (await client.deployments.RollBackAgent(request)).deployment
    if before.live != state.live:
        note(f"Rolled back from {before.live[:12] or 'nothing'} to {state.live[:12]}.")
    elif before.candidate:
        note(f"Dropped the candidate {before.candidate[:12]}. The live revision stays.")
    (say_json if as_json else say_deployment)(state)


@click.command()
@click.argument("name", type=NAME, shell_complete=agent_names)
@with_connection
async def promote(client: Connection, as_json: bool, name: str) -> None:
    """Make a canary live now, without waiting for its turns."""
    state = (await client.deployments.PromoteAgent(pb.PromoteAgentRequest(agent=name))).deployment
    (say_json if as_json else say_deployment)(state)


async def deployment_of(client: Connection, name: str) -> pb.Deployment:
    request = pb.GetDeploymentRequest(agent=name)
    return (await client.deployments.GetDeployment(request)).deployment


def say_deployment(state: pb.Deployment) -> None:
    differs = ", which is not live" if state.disk != state.live else ""
    passed = sum(each.passed for each in state.checks)
    say_fields(
        {
            "Agent": state.name,
            "Live": state.live[:12] or "none",
            "On disk": state.disk and f"{state.disk[:12]} in {state.source}{differs}",
            "Candidate": state.candidate and f"{state.candidate[:12]} ({state.stage})",
            "Checks": f"{passed} passed, {len(state.checks) - passed} failed" * bool(state.checks),
            "Canary": canary_text(state.canary) if state.HasField("canary") else "",
        }
    )
    if problems := "\n".join(filter(None, (state.note, *state.errors))):
        say(indent(problems, "  "), fg="red")


def canary_text(canary: pb.Canary) -> str:
    def traffic(each: pb.Traffic) -> str:
        cost = (
            f"${each.mean_cost_usd:.4f} a turn"
            if each.HasField("mean_cost_usd")
            else "cost unknown"
        )
        return f"{each.errors} failed, {cost}, p95 {each.p95_seconds:.2f} s"

    new, live = canary.candidate, canary.live
    return (
        f"{canary.share:.0%} of sessions; {new.turns} of {canary.min_turns} turns: {traffic(new)}; "
        f"live, {live.turns} turns: {traffic(live)}"
    )


def say_diff(found: pb.Diff) -> None:
    if not found.files:
        note("No file differs.")
        return
    say(f"{found.from_revision[:12] or 'nothing'} -> {found.to_revision[:12]}", bold=True)
    for file in found.files:
        say(f"\n{file.path} ({file.change})", bold=True)
        for line in file.diff.split("\n"):
            say(line, fg=_COLOURS.get(line[:1]))
    if found.widenings:
        say("\nNew tools and wider permissions:", bold=True, fg="yellow")
        say("\n".join(f"  ! {each}" for each in found.widenings), fg="yellow")
