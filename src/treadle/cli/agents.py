"""treadle agents."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import indent

import click
import grpc

from treadle._proto.loom.v1 import agent_pb2 as pb
from treadle._proto.treadle.v1.agents_pb2 import ExportAgentRequest
from treadle.cli.completion import agent_names
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import INT32_MAX, TEXT, json_option, server_option
from treadle.cli.output import (
    CommandError,
    local_time,
    note,
    say,
    say_bytes,
    say_fields,
    say_table,
)
from treadle.cli.remote import with_connection
from treadle.cli.revisions import diff, history, promote, rollback
from treadle.cli.saving import save_tree
from treadle.connection import Connection, paged


@click.group(cls=ListingGroup, commands=[history, diff, rollback, promote])
@server_option
@json_option
def agents() -> None:
    """List, inspect, start, stop and roll back the server's agents."""


@agents.command("list")
@with_connection
async def list_agents(client: Connection, as_json: bool) -> None:
    """List the agents, with any errors and warnings in their files."""
    _say_list(await all_agents(client), as_json)


@agents.command()
@click.argument("name", type=TEXT, shell_complete=agent_names)
@with_connection
async def show(client: Connection, as_json: bool, name: str) -> None:
    """Show an agent's state and prompt."""
    agent = await client.loom.GetAgent(pb.GetAgentRequest(agent_id=name))
    if as_json:
        say_json(agent)
        return
    tools = agent.config.tools
    custom = [tool.name or tool.implementation for tool in tools.custom]
    say_fields(
        {
            "Name": agent.name,
            "Description": agent.metadata["description"],
            "Id": agent.id,
            "Status": agent.status,
            "Model": agent.metadata["model"],
            "Tools": ", ".join([*tools.builtin, *custom]),
            "Source": agent.metadata["source"],
            "Revision": agent.metadata["revision"],
            "On disk": agent.metadata.get("disk_revision", ""),
            "Candidate": _candidate(agent),
            "Updated": local_time(agent.updated_at),
            **dict(zip(("Sessions", "Messages"), _counts(agent), strict=True)),
        }
    )
    if prompt := agent.config.system_prompt:
        _say_section("System prompt:", prompt)
    _say_problems(agent)


@agents.command()
@click.argument("name", type=TEXT, shell_complete=agent_names)
@click.option(
    "--to",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write every file of the revision here: also templates, prompts and tools.",
)
@click.option("--force", is_flag=True, help="With --to, replace files that differ.")
@with_connection
async def export(
    client: Connection, as_json: bool, name: str, folder: Path | None, force: bool
) -> None:
    """Print the file of an agent's live revision, as it was saved.

    With --json, print every file of the revision, with its content in base64.
    """
    files = [file async for file in client.agents.ExportAgent(ExportAgentRequest(agent=name))]
    if folder:
        save_tree(folder, {file.path: file.content for file in files}, force=force)
    if as_json:
        say_json(files)
    elif folder:
        say("\n".join(str(folder / file.path) for file in files))
    else:
        say_bytes(files[0].content)


@agents.command()
@click.argument("name", type=TEXT, shell_complete=agent_names)
@with_connection
async def start(client: Connection, as_json: bool, name: str) -> None:
    """Let a stopped agent take calls again."""
    _say_state(await client.loom.StartAgent(pb.StartAgentRequest(agent_id=name)), as_json)


@agents.command()
@click.argument("name", type=TEXT, shell_complete=agent_names)
@click.option(
    "--timeout",
    type=click.IntRange(1, INT32_MAX),
    metavar="SECONDS",
    help="Wait this long for running turns, then cancel them.  [default: leave them to finish]",
)
@with_connection
async def stop(client: Connection, as_json: bool, name: str, timeout: int | None) -> None:
    """Make an agent refuse calls, until it is started again."""
    request = pb.StopAgentRequest(agent_id=name, timeout_seconds=timeout or 0)
    _say_state(await client.loom.StopAgent(request), as_json)


@agents.command()
@click.argument("name", type=TEXT, shell_complete=agent_names, required=False)
@with_connection
async def reload(client: Connection, as_json: bool, name: str | None) -> None:
    """Build an agent, or all of them, from disk again. Saving a file does this too.

    An agent that was rolled back, or changed by RPC, goes back to its file only if it is named.
    Then checks that have failed are run again too.
    """
    if name is not None:
        request = pb.ReloadAgentRequest(agent_id=name, reload_from_file=True)
        _say_state(await client.loom.ReloadAgent(request), as_json)
        return
    await _reload_folder(client)
    listed = await all_agents(client)
    _say_list(listed, as_json)
    if rejected := [agent.name for agent in listed if agent.error]:
        raise CommandError(f"Could not reload: {', '.join(rejected)}.")


async def all_agents(client: Connection) -> list[pb.AgentInfo]:
    listed, _ = await paged(client.loom.ListAgents, pb.ListAgentsRequest(), "agents")
    return listed


async def _reload_folder(client: Connection) -> None:
    """Reloading any one agent makes the server build the whole folder again."""
    as_on_disk = (
        each
        for each in await all_agents(client)
        if each.metadata["source"] != "rpc" and not {"disk_revision", "stage"} & set(each.metadata)
    )
    if agent := next(as_on_disk, None):
        request = pb.ReloadAgentRequest(agent_id=agent.id, reload_from_file=True)
        try:
            await client.loom.ReloadAgent(request)
        except grpc.aio.AioRpcError as error:
            # Its file is rejected or gone, which the list will show.
            if error.code() not in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.NOT_FOUND):
                raise


def _say_list(listed: Sequence[pb.AgentInfo], as_json: bool) -> None:
    if as_json:
        say_json(listed)
    elif not listed:
        note("The server has no agents. Save one in its agents/ folder, or run `treadle init`.")
    else:
        say_table(
            ("NAME", "STATUS", "MODEL", "REVISION", "SESSIONS", "MESSAGES"), map(_row, listed)
        )
        for agent in listed:
            _say_problems(agent)


def _row(agent: pb.AgentInfo) -> tuple[object, ...]:
    model, revision = agent.metadata["model"], agent.metadata["revision"][:12]
    return agent.name, agent.status, model, revision, *_counts(agent)


def _candidate(agent: pb.AgentInfo) -> str:
    stage = agent.metadata.get("stage", "")
    return stage and f"{agent.metadata['candidate'][:12]} ({stage})"


def _counts(agent: pb.AgentInfo) -> tuple[object, object]:
    """Only an operator is told them, or when the agent was made."""
    is_withheld = agent.metadata["revision"] and not agent.created_at
    return ("", "") if is_withheld else (agent.active_sessions, agent.total_messages)


def _say_state(agent: pb.AgentInfo, as_json: bool) -> None:
    if as_json:
        say_json(agent)
    else:
        say(f"{agent.name}: {agent.status}, revision {agent.metadata['revision'][:12]}")
        _say_problems(agent)


def _say_problems(agent: pb.AgentInfo) -> None:
    if agent.metadata.get("stage") in ("checking", "canary"):
        say(f"\n{agent.name} has a newer revision on its way: {_candidate(agent)}")
    if disk := agent.metadata.get("disk_revision"):
        say(
            f"\nThe file of {agent.name} holds revision {disk[:12]}, which is not live.",
            fg="yellow",
        )
    if agent.error:
        _say_section(rejection_heading(agent), agent.error, fg="red")
    if warnings := "\n".join(filter(None, map(agent.metadata.get, ("warnings", "degraded")))):
        _say_section(f"{agent.name} has warnings:", warnings, fg="yellow")


def rejection_heading(agent: pb.AgentInfo) -> str:
    meanwhile = ", so the last good revision serves" if agent.status == "running" else ""
    return f"The file of {agent.name} was rejected{meanwhile}:"


def _say_section(heading: str, text: str, fg: str | None = None) -> None:
    say(f"\n{heading}", bold=True, fg=fg)
    say(indent(text.rstrip(), "  "))
