"""treadle db export-user."""

import os
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path

import click

from treadle._proto.treadle.v1.store_pb2 import ExportUserRequest
from treadle.cli.json_output import say_json
from treadle.cli.options import NAME
from treadle.cli.output import CommandError, counted, say
from treadle.cli.remote import with_connection
from treadle.cli.saving import private_file
from treadle.connection import Connection


@click.command()
@click.argument("user", type=NAME)
@click.argument("target", type=click.Path(dir_okay=False, readable=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace TARGET, once the new file is whole.")
@with_connection
async def export_user(
    client: Connection, as_json: bool, user: str, target: Path, force: bool
) -> None:
    """Write all of a user's data to the ZIP file TARGET, through the running server.

    Only you may read the file. It is not encrypted.
    """
    _refuse_to_replace(target, force)
    with private_file(target) as file, zipfile.ZipFile(file, "w") as archive, ExitStack() as opened:
        path = ""
        async for piece in client.store.ExportUser(ExportUserRequest(user=user)):
            if piece.path != path:
                opened.close()
                path = piece.path
                member = opened.enter_context(archive.open(_entry(path), "w", force_zip64=True))
            member.write(piece.data)
    count = len(archive.infolist())
    if as_json:
        say_json({"file": str(target), "files": count})
    else:
        say(f"Wrote {counted(count, 'file')} to {target}.")


def _refuse_to_replace(target: Path, force: bool) -> None:
    if os.path.exists(f"{os.path.realpath(target)}-wal"):
        raise CommandError(f"{target} is a database in use. Choose another name.")
    if os.path.isfile(target) and not force:
        raise CommandError(f"{target} exists. Choose another name, or replace it with --force.")


def _entry(path: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(path, time.localtime()[:6])
    entry.compress_type = zipfile.ZIP_DEFLATED
    return entry
