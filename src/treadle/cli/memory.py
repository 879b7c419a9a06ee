"""treadle memory."""

from collections.abc import Sequence

import click

from treadle._proto.loom.v1 import graph_memory_pb2 as graph_pb
from treadle._proto.treadle.v1 import memories_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, hits_option, json_option, limit_option, server_option
from treadle.cli.output import local_time, note, note_rest, say, say_fields, say_table
from treadle.cli.remote import with_connection
from treadle.connection import PAGE_SIZE, Connection, paged

_agent_option = click.option(
    "--agent",
    type=TEXT,
    shell_complete=agent_names,
    default="",
    help="Whose memory.  [default: the default agent's]",
)
_type_option = click.option("--type", "kind", type=TEXT, default="", help="Of this type.")
_tags_option = click.option(
    "--tag", "tags", type=TEXT, multiple=True, help="With this tag. Give it again for more."
)
_entities_option = click.option(
    "--entity", "about", type=TEXT, multiple=True, help="About this. Give it again for more."
)


@click.group(cls=ListingGroup)
@server_option
@json_option
def memory() -> None:
    """See and change what agents remember of you, and your profile."""


@memory.command("list")
@_agent_option
@_type_option
@_tags_option
@_entities_option
@click.option("--all", "everything", is_flag=True, help="Also superseded and consolidated ones.")
@limit_option
@with_connection
async def list_memories(
    client: Connection,
    as_json: bool,
    agent: str,
    kind: str,
    tags: Sequence[str],
    about: Sequence[str],
    everything: bool,
    limit: int,
) -> None:
    """List memories, newest first."""
    request = pb.ListMemoriesRequest(
        agent=agent, type=kind, tags=tags, entities=about, include_replaced=everything
    )
    found, page = await paged(client.memories.ListMemories, request, "memories", limit)
    _show(found, as_json, "There are no memories. `treadle memory add` adds one.")
    note_rest(len(found), page.total_count, "memories")


@memory.command()
@click.argument("words", type=TEXT, nargs=-1, required=True)
@_agent_option
@hits_option(PAGE_SIZE)
@with_connection
async def search(
    client: Connection, as_json: bool, words: Sequence[str], agent: str, limit: int
) -> None:
    """Find memories as a question would, faint ones too."""
    request = pb.SearchMemoriesRequest(agent=agent, query=" ".join(words), limit=limit)
    reply = await client.memories.SearchMemories(request)
    _show(list(reply.memories), as_json, "Nothing matches.")


@memory.command()
@click.argument("text", type=TEXT)
@_agent_option
@click.option(
    "--date", type=TEXT, default="", help="When it happened: YYYY-MM-DD.  [default: today]"
)
@_type_option
@_tags_option
@_entities_option
@click.option("--salience", type=click.FloatRange(0, 1), default=0, help="How much it matters.")
@click.option("--supersedes", type=TEXT, multiple=True, metavar="ID", help="A memory it replaces.")
@with_connection
async def add(
    client: Connection,
    as_json: bool,
    text: str,
    agent: str,
    date: str,
    kind: str,
    tags: Sequence[str],
    about: Sequence[str],
    salience: float,
    supersedes: Sequence[str],
) -> None:
    """Give an agent a memory, and print its id."""
    request = pb.AddMemoryRequest(
        agent=agent,
        content=text,
        event_date=date,
        type=kind,
        tags=tags,
        entities=about,
        salience=salience,
        supersedes=supersedes,
    )
    added = (await client.memories.AddMemory(request)).memory
    if as_json:
        say_json(added)
    else:
        say(added.id)


@memory.command()
@click.argument("memory_id", type=TEXT, metavar="ID")
@_agent_option
@with_connection
async def forget(client: Connection, as_json: bool, memory_id: str, agent: str) -> None:
    """Erase a memory. The sessions in which it was said or shown stay as they are."""
    reply = await client.graph.Forget(graph_pb.ForgetRequest(agent_id=agent, memory_id=memory_id))
    if as_json:
        say_json(reply)
    else:
        say(f"{memory_id} is erased.")


@memory.command()
@_agent_option
@_type_option
@limit_option
@with_connection
async def entities(client: Connection, as_json: bool, agent: str, kind: str, limit: int) -> None:
    """List the people, places and things that an agent knows of."""
    request = graph_pb.ListEntitiesRequest(agent_id=agent, entity_type=kind)
    found, page = await paged(client.graph.ListEntities, request, "entities", limit)
    if as_json:
        say_json(found)
    elif found:
        rows = (
            (each.id, each.name, each.entity_type, local_time(each.updated_at)) for each in found
        )
        say_table(("ID", "NAME", "TYPE", "UPDATED"), rows)
    else:
        note("There are no entities.")
    note_rest(len(found), page.total_count, "entities")


@memory.command()
@_agent_option
@with_connection
async def stats(client: Connection, as_json: bool, agent: str) -> None:
    """Count an agent's memories, entities and relations."""
    found = (await client.graph.GetGraphStats(graph_pb.GetGraphStatsRequest(agent_id=agent))).stats
    if as_json:
        say_json(found)
        return
    kinds = sorted(found.memories_by_type.items())
    say_fields(
        {
            "Memories": found.active_memory_count,
            "Types": ", ".join(f"{kind} {count}" for kind, count in kinds),
            "Tokens": found.total_memory_tokens,
            "Replaced": found.memory_count - found.active_memory_count,
            "Entities": found.entity_count,
            "Relations": found.edge_count,
        }
    )


@memory.command()
@click.option("--set", "text", type=TEXT, help="Replace it with this text.")
@click.option("--clear", is_flag=True, help="Erase it.")
@with_connection
async def profile(client: Connection, as_json: bool, text: str | None, clear: bool) -> None:
    """Show, set or clear the text about you that agents with graph memory read."""
    if clear and text is not None:
        raise click.UsageError("Give --set or --clear, not both.")
    reply: pb.GetProfileResponse | pb.SetProfileResponse
    if clear or text is not None:
        reply = await client.memories.SetProfile(pb.SetProfileRequest(text=text or ""))
    else:
        reply = await client.memories.GetProfile(pb.GetProfileRequest())
    if as_json:
        say_json(reply)
    elif reply.text:
        say(reply.text)
    else:
        note("You have no profile. `treadle memory profile --set TEXT` writes one.")


def _show(memories: Sequence[pb.Memory], as_json: bool, if_none: str) -> None:
    if as_json:
        say_json(memories)
    elif memories:
        say_table(("ID", "DATE", "TYPE", "SALIENCE", "FROM", "MEMORY"), map(_row, memories))
    else:
        note(if_none)


def _row(each: pb.Memory) -> tuple[object, ...]:
    origin = f"{each.session_id} msg:{each.message}" if each.session_id else each.source
    text = each.content if each.state == "current" else f"({each.state}) {each.content}"
    return each.id, each.event_date, each.type, f"{each.salience:.2f}", origin, text
