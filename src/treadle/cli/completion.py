"""The names that a shell offers, from the server that the command line would call."""

from collections.abc import Awaitable, Callable

import click

from treadle.cli.remote import chosen_remote
from treadle.connection import Connection, paged

_SECONDS = 1


def agent_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from treadle._proto.loom.v1.agent_pb2 import ListAgentsRequest

    async def names(client: Connection) -> list[str]:
        agents, _ = await paged(client.loom.ListAgents, ListAgentsRequest(), "agents")
        return [each.name for each in agents]

    return _offered(context, names, typed)


def workflow_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from treadle._proto.loom.v1.workflow_pb2 import ListWorkflowsRequest

    async def names(client: Connection) -> list[str]:
        listed = await client.loom.ListWorkflows(ListWorkflowsRequest())
        return [each.name for each in listed.workflows]

    return _offered(context, names, typed)


def _offered(
    context: click.Context, names: Callable[[Connection], Awaitable[list[str]]], typed: str
) -> list[str]:
    """Nothing without a server: an error would be printed into the line that is being typed."""
    try:
        with context.scope(cleanup=False):
            found = chosen_remote().run(names, _SECONDS)
    except (click.ClickException, TimeoutError):
        return []
    return [name for name in found if name.startswith(typed) and name.isprintable()]
