"""treadle workflows interject."""

import secrets

import click

from treadle._proto.treadle.v1 import councils_pb2 as pb
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT
from treadle.cli.output import say
from treadle.cli.remote import with_connection
from treadle.connection import Connection


@click.command()
@click.argument("run_id", type=TEXT, metavar="ID")
@click.argument("text", type=TEXT)
@click.option("--speaker", type=TEXT, default="", metavar="NAME", help="Whom it is from.")
@with_connection
async def interject(
    client: Connection, as_json: bool, run_id: str, text: str, speaker: str
) -> None:
    """Say something to a running council or debate, from the audience."""
    request = pb.InterjectRequest(
        id=run_id, text=text, speaker=speaker, idempotency_key=secrets.token_hex(16)
    )
    stored = await client.councils.Interject(request)
    if as_json:
        say_json(stored)
    else:
        say(f"Interjection {stored.number} is stored. Whoever speaks next will see it.")
