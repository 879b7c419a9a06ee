"""treadle artifacts."""

import hashlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import click
import grpc

from treadle._proto.loom.v1 import artifact_pb2 as pb
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import (
    TEXT,
    hits_option,
    json_option,
    limit_option,
    output_option,
    server_option,
)
from treadle.cli.output import CommandError, local_time, note, note_rest, say, say_bytes, say_table
from treadle.cli.remote import with_connection
from treadle.cli.saving import private_file
from treadle.connection import PAGE_SIZE, Connection, paged
from treadle.core.text import well_formed

Metadata = tuple[tuple[str, str], ...]


def _as_metadata(context: click.Context, option: click.Parameter, session_id: str) -> Metadata:
    if not (session_id.isascii() and session_id.isprintable()):
        raise click.BadParameter("gRPC metadata can only carry an id of printable ASCII.")
    return (("session-id", session_id),) if session_id else ()


_session_option = click.option(
    "--session",
    default="",
    metavar="ID",
    callback=_as_metadata,
    help="In this session's workspace.",
)


@click.group(cls=ListingGroup)
@server_option
@json_option
def artifacts() -> None:
    """Upload files for agents, and fetch the files that they make."""


@artifacts.command("list")
@_session_option
@click.option("--tag", "tags", type=TEXT, multiple=True, help="Only those with this tag.")
@click.option("--deleted", is_flag=True, help="Also the deleted ones that are not purged yet.")
@limit_option
@with_connection
async def list_artifacts(
    client: Connection,
    as_json: bool,
    session: Metadata,
    tags: Sequence[str],
    deleted: bool,
    limit: int,
) -> None:
    """List artifacts, newest first."""
    request = pb.ListArtifactsRequest(tags=tags, include_deleted=deleted)
    rpc = partial(client.loom.ListArtifacts, metadata=session)
    found, page = await paged(rpc, request, "artifacts", limit)
    _show(found, as_json, "There are no artifacts. `treadle artifacts add` adds one.")
    note_rest(len(found), page.total_count, "artifacts")


@artifacts.command()
@click.argument("words", type=TEXT, nargs=-1, required=True)
@_session_option
@hits_option(PAGE_SIZE)
@with_connection
async def search(
    client: Connection, as_json: bool, words: Sequence[str], session: Metadata, limit: int
) -> None:
    """Find artifacts by name, purpose, tags and text."""
    request = pb.SearchArtifactsRequest(query=" ".join(words), limit=limit)
    reply = await client.loom.SearchArtifacts(request, metadata=session)
    _show(list(reply.artifacts), as_json, "Nothing matches.")


@artifacts.command()
@click.argument("file", type=click.File("rb"))
@click.option("--name", type=TEXT, default="", help="What agents call it.  [default: the file's]")
@click.option("--purpose", type=TEXT, default="", help="What it is for.")
@click.option("--tag", "tags", type=TEXT, multiple=True, help="A label. Give it again for more.")
@_session_option
@with_connection
async def add(
    client: Connection,
    as_json: bool,
    file: BinaryIO,
    name: str,
    purpose: str,
    tags: Sequence[str],
    session: Metadata,
) -> None:
    """Upload a file, or standard input for -. Without --session, all your sessions see it."""
    if not name and file.name == "<stdin>":
        raise click.UsageError("Standard input needs a --name.")
    name = name or well_formed(Path(file.name).name)
    request = pb.UploadArtifactRequest(name=name, content=file.read(), purpose=purpose, tags=tags)
    upload = client.loom.UploadArtifact(request, metadata=session)
    try:
        artifact = (await upload).artifact
    except grpc.aio.AioRpcError as error:
        if "larger than max" in (error.details() or ""):
            raise CommandError(
                f"{name} is too large for one request. Raise the server's limits.request_bytes."
            ) from None
        raise
    for key, text in await upload.trailing_metadata():
        if key == "warning":
            note(f"Warning: {text!s}.", fg="yellow")
    if as_json:
        say_json(artifact)
    else:
        say(f"Stored {artifact.name} as {artifact.id}.")


@artifacts.command()
@click.argument("reference", type=TEXT, metavar="ID_OR_NAME")
@output_option
@_session_option
@with_connection
async def export(
    client: Connection, as_json: bool, reference: str, output: Path, session: Metadata
) -> None:
    """Print or save an artifact's content. --json prints its details."""
    artifact = await _find(client, reference, session)
    if output != Path("-"):
        with private_file(output) as file:
            async for piece in pieces_of(client, artifact):
                file.write(piece)
        note(f"Wrote {output}.")
    elif not as_json:
        async for piece in pieces_of(client, artifact):
            say_bytes(piece)
    if as_json:
        say_json(artifact)


@artifacts.command()
@click.argument("references", type=TEXT, nargs=-1, required=True, metavar="ID_OR_NAME...")
@click.option("--purge", is_flag=True, help="Erase it now, not after artifacts.keep_deleted_days.")
@_session_option
@with_connection
async def delete(
    client: Connection, as_json: bool, references: Sequence[str], purge: bool, session: Metadata
) -> None:
    """Delete artifacts. If one is not found, none is deleted."""
    found = [await _find(client, each, session) for each in dict.fromkeys(references)]
    wanted = {artifact.id: artifact for artifact in found}
    for artifact in wanted.values():
        request = pb.DeleteArtifactRequest(id=artifact.id, hard_delete=purge)
        await client.loom.DeleteArtifact(request)
        if not as_json:
            say(f"Deleted {artifact.path}.")
    if as_json:
        say_json([{"id": each, "deleted": True} for each in wanted])


async def _find(client: Connection, reference: str, session: Metadata) -> pb.Artifact:
    try:
        reply = await client.loom.GetArtifact(pb.GetArtifactRequest(id=reference))
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise
        request = pb.GetArtifactRequest(name=reference)
        reply = await client.loom.GetArtifact(request, metadata=session)
    return reply.artifact


async def pieces_of(client: Connection, artifact: pb.Artifact) -> AsyncIterator[bytes]:
    request = pb.GetArtifactContentRequest(id=artifact.id, encoding="text")
    offset, digest = 0, hashlib.sha256()
    while offset < artifact.size_bytes:
        metadata = (("artifact-offset", str(offset)),)
        if not (
            piece := (await client.loom.GetArtifactContent(request, metadata=metadata)).content
        ):
            break
        offset += len(piece)
        digest.update(piece)
        yield piece
    if digest.hexdigest() != artifact.checksum:
        raise CommandError(f"{artifact.name} was overwritten while it was read. Try again.")


def _show(found: Sequence[pb.Artifact], as_json: bool, if_none: str) -> None:
    if as_json:
        say_json(found)
    elif found:
        say_table(("ID", "NAME", "BYTES", "SOURCE", "SESSION", "UPDATED"), map(_row, found))
    else:
        note(if_none)


def _row(artifact: pb.Artifact) -> tuple[object, ...]:
    name = artifact.name + (" (deleted)" if artifact.deleted_at else "")
    session_id, updated = artifact.metadata.get("session_id", ""), local_time(artifact.updated_at)
    return artifact.id, name, f"{artifact.size_bytes:,}", artifact.source, session_id, updated
