"""treadle mcp."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from treadle._proto.loom.v1 import mcp_pb2 as pb
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import INT32_MAX, TEXT, json_option, server_option
from treadle.cli.output import CommandError, counted, note, say, say_fields, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection
from treadle.core.text import shorten


@click.group(cls=ListingGroup)
@server_option
@json_option
def mcp() -> None:
    """List, test, add and restart the server's MCP servers."""


def _connection_options(command: Callable[..., None]) -> Callable[..., None]:
    transports = click.Choice(["stdio", "streamable-http", "http", "sse"])
    many: dict[str, Any] = {"type": TEXT, "multiple": True}
    options = (
        click.argument("command", type=TEXT, nargs=-1, metavar="[-- COMMAND [ARG]...]"),
        click.option("--url", type=TEXT, default="", help="An HTTP endpoint, for no COMMAND."),
        click.option("--transport", type=transports, help="[default: stdio, or http for --url]"),
        click.option("--env", **many, metavar="NAME=VALUE", help="A variable for COMMAND."),
        click.option("--working-dir", type=TEXT, default="", help="Where COMMAND runs."),
        click.option("--include", **many, metavar="TOOL", help="Offer only these tools."),
        click.option("--exclude", **many, metavar="TOOL", help="Never offer these tools."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@mcp.command("list")
@with_connection
async def list_servers(client: Connection, as_json: bool) -> None:
    """List the MCP servers and their state."""
    servers = (await client.loom.ListMCPServers(pb.ListMCPServersRequest())).servers
    if as_json:
        say_json(list(servers))
    elif servers:
        rows = ((s.name, s.status, s.transport, s.tool_count, s.error) for s in servers)
        say_table(("NAME", "STATUS", "TRANSPORT", "TOOLS", "PROBLEM"), rows)
    else:
        note("There are no MCP servers. List them under mcp.servers in treadle.yaml.")


@mcp.command()
@click.argument("name", type=TEXT)
@with_connection
async def show(client: Connection, as_json: bool, name: str) -> None:
    """Show an MCP server's state and settings, with their values masked."""
    _say_server(await client.loom.GetMCPServer(pb.GetMCPServerRequest(server_name=name)), as_json)


@mcp.command()
@click.argument("name", type=TEXT)
@with_connection
async def tools(client: Connection, as_json: bool, name: str) -> None:
    """List an MCP server's tools. With --json, also their schemas."""
    reply = await client.loom.ListMCPServerTools(pb.ListMCPServerToolsRequest(server_name=name))
    if as_json:
        say_json(list(reply.tools))
    elif reply.tools:
        rows = (
            (t.name, ", ".join(t.capabilities), shorten(t.description, 80)) for t in reply.tools
        )
        say_table(("NAME", "CONTRACT", "DESCRIPTION"), rows)
    if not reply.tools or len(reply.tools) < reply.total_count:
        note(f"Listed {len(reply.tools)} of {counted(reply.total_count, 'tool')}.")


@mcp.command()
@_connection_options
@click.option(
    "--timeout",
    type=click.IntRange(1, INT32_MAX),
    metavar="SECONDS",
    help="How long COMMAND or --url may take to connect.  [default: 30]",
)
@with_connection
async def test(client: Connection, as_json: bool, timeout: int | None, **connection: Any) -> None:
    """Check that every MCP server answers, or try a COMMAND or --url without saving it.

    COMMAND runs on the server's machine. Trying one needs mcp.allow_rpc_changes.
    """
    if not (timeout or any(connection.values())):
        await _check_all(client, as_json)
        return
    request = pb.TestMCPServerConnectionRequest(
        timeout_seconds=timeout or 0, **_fields(**connection)
    )
    reply = await client.loom.TestMCPServerConnection(request)
    if as_json:
        say_json(reply)
    elif reply.success:
        say(f"Connected in {reply.latency_ms:,} ms: {counted(reply.tool_count, 'tool')}.")
    if not reply.success:
        raise CommandError(f"Could not connect: {reply.error}.")
    if reply.error:
        note(f"Warning: {reply.error}.")


@mcp.command()
@click.argument("name", type=TEXT)
@_connection_options
@with_connection
async def add(client: Connection, as_json: bool, name: str, **connection: Any) -> None:
    """Save an MCP server in the server's file, and connect to it.

    COMMAND runs on the server's machine. This needs mcp.allow_rpc_changes.
    """
    request = pb.AddMCPServerRequest(name=name, enabled=True, **_fields(**connection))
    reply = await client.loom.AddMCPServer(request)
    if as_json:
        say_json(reply.server)
    if not reply.server.connected:
        raise CommandError(reply.message)
    if not as_json:
        say(reply.message)


@mcp.command()
@click.argument("name", type=TEXT)
@click.option("--force", is_flag=True, help="Also if agents use it.")
@with_connection
async def delete(client: Connection, as_json: bool, name: str, force: bool) -> None:
    """Stop an MCP server and take it out of the server's file. Needs mcp.allow_rpc_changes."""
    request = pb.DeleteMCPServerRequest(server_name=name, force=force)
    reply = await client.loom.DeleteMCPServer(request)
    if as_json:
        say_json(reply)
    else:
        say(reply.message)


@mcp.command()
@click.argument("name", type=TEXT)
@with_connection
async def restart(client: Connection, as_json: bool, name: str) -> None:
    """Connect to an MCP server afresh. Calls that are running finish first on the old one."""
    server = await client.loom.RestartMCPServer(pb.RestartMCPServerRequest(server_name=name))
    _say_server(server, as_json)
    if not server.connected:
        raise CommandError(f'The MCP server "{server.name}" is not connected.')


async def _check_all(client: Connection, as_json: bool) -> None:
    reply = await client.loom.HealthCheckMCPServers(pb.HealthCheckMCPServersRequest())
    checks = dict(sorted(reply.servers.items()))
    if as_json:
        say_json(checks)
    elif checks:
        rows = ((name, each.status, each.latency_ms, each.error) for name, each in checks.items())
        say_table(("NAME", "STATUS", "MS", "PROBLEM"), rows)
    else:
        note("There are no MCP servers to check.")
    if failed := [name for name, each in checks.items() if each.status == "unhealthy"]:
        raise CommandError(f"No answer from {', '.join(failed)}.")


def _fields(
    command: Sequence[str],
    url: str,
    transport: str | None,
    env: Sequence[str],
    working_dir: str,
    include: Sequence[str],
    exclude: Sequence[str],
) -> dict[str, Any]:
    if bool(command) == bool(url):
        raise click.UsageError("Give either --url, or a command after --.")
    if url and (env or working_dir):
        raise click.UsageError("--env and --working-dir are for a command, not for --url.")
    if not all("=" in each[1:] for each in env):
        raise click.UsageError("--env takes NAME=VALUE.")
    return {
        "transport": transport,
        "command": command[0] if command else "",
        "args": command[1:],
        "url": url,
        "env": dict(each.split("=", 1) for each in env),
        "working_dir": working_dir,
        "tool_filter": pb.ToolFilterConfig(include=include, exclude=exclude),
    }


def _say_server(server: pb.MCPServerInfo, as_json: bool) -> None:
    if as_json:
        say_json(server)
        return
    say_fields(
        {
            "Name": server.name,
            "Status": server.status,
            "Transport": server.transport,
            "Command": " ".join([server.command, *server.args]),
            "Variables": ", ".join(sorted(server.env)),
            "Tools": server.tool_count,
            "Up for": f"{server.uptime_seconds:,} s" if server.connected else "",
            "Problem": server.error,
        }
    )
