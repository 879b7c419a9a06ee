"""treadle patterns."""

import click

from treadle._proto.loom.v1 import pattern_pb2 as pb
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, json_option, server_option
from treadle.cli.output import note, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection
from treadle.core.text import shorten


@click.group(cls=ListingGroup)
@server_option
@json_option
def patterns() -> None:
    """List patterns, and how well they have served."""


@patterns.command("list")
@click.argument("words", type=TEXT, nargs=-1)
@with_connection
async def list_patterns(client: Connection, as_json: bool, words: tuple[str, ...]) -> None:
    """List patterns with their uses and successes. With WORDS, the closest come first."""
    request = pb.ListPatternsRequest(search=" ".join(words))
    listed = list((await client.loom.ListPatterns(request)).patterns)
    if as_json:
        say_json(listed)
    elif listed:
        say_table(("NAME", "CATEGORY", "USES", "SUCCESSES", "DESCRIPTION"), map(_row, listed))
    else:
        note("Nothing matches." if words else "There are no patterns. Save one in patterns/.")


def _row(pattern: pb.Pattern) -> tuple[str, ...]:
    counts = (pattern.backend_hints[key] for key in ("uses", "successes"))
    return pattern.name, pattern.category, *counts, shorten(pattern.description, 70)
