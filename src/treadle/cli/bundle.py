"""An agent's file and the files that it uses, to be sent to a server."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import click

from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.cli.output import CommandError, note
from treadle.connection import Connection
from treadle.registry.folder import DEFINITION_FOLDERS, files_under, read_bounded
from treadle.spec.layouts import parse_file
from treadle.spec.library import PATTERNS, SKILLS
from treadle.spec.limits import Limits
from treadle.spec.server import FILE_NAMES

_ROUNDS = 20  # each follows one more link between files
_FILE_BYTES = 16 * 1024 * 1024  # the server applies its own limit

file_argument = click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
root_option = click.option(
    "--dir",
    "root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The project folder.  [default: the one that holds the file's agents/]",
)


async def planned(
    client: Connection, file: Path, root: Path | None
) -> tuple[list[pb.AgentFile], pb.PlanAgentResponse]:
    """The server says which files it looks for, and gets those that are here. Exits on errors."""
    root, entry = _placed(file, root)
    files = {entry: _read(file)}
    files |= {path: data for path, data in _templates(root, files[entry]) if path != entry}
    for _ in range(_ROUNDS):
        sent = [pb.AgentFile(path=path, content=data) for path, data in files.items()]
        plan = await client.deployments.PlanAgent(pb.PlanAgentRequest(files=sent))
        wanted = {path for asked in plan.paths for path in _offered(root, asked, files)}
        if not (more := sorted(wanted - files.keys())):
            break
        files |= {path: _read(root / path) for path in more}
    for warning in plan.warnings:
        note(warning, fg="yellow")
    if plan.errors:
        note("\n".join(plan.errors), fg="red")
        raise CommandError(f"The server does not accept {file}. Nothing was changed.")
    return sent, plan


def _placed(file: Path, root: Path | None) -> tuple[Path, str]:
    file = Path(os.path.abspath(file))
    folders = (each.parent for each in file.parents if each.name in DEFINITION_FOLDERS)
    root = Path(os.path.abspath(root or next(folders, file.parent)))
    path = file.relative_to(root) if file.is_relative_to(root) else Path(file.name)
    return root, path.as_posix()


def _templates(root: Path, agent: bytes) -> Iterator[tuple[str, bytes]]:
    """They go by name, so no path leads to them."""
    if not any(each.extends for each in parse_file("", agent, Limits()).documents):
        return
    for file in (file for name in DEFINITION_FOLDERS for file in files_under(str(root / name))):
        path, data = Path(file).relative_to(root).as_posix(), _read(Path(file))
        if any(each.is_template for each in parse_file(path, data, Limits()).documents):
            yield path, data


def _offered(root: Path, asked: str, files: dict[str, bytes]) -> list[str]:
    """A server gets no file that the agent does not mention, whatever it asks for."""
    path = PurePosixPath(asked)
    if not path.parts or path.is_absolute() or any(part.startswith(".") for part in path.parts):
        return []
    texts = (data.replace(b"\0", b"").lower() for data in files.values())  # UTF-16 too
    is_mentioned = any(path.stem.lower().encode() in text for text in texts)
    if asked in FILE_NAMES or not (is_mentioned or path.parts[0] in (SKILLS, PATTERNS)):
        return []
    if not asked.endswith("/"):
        return [asked] if (root / asked).is_file() else []
    listing = read_bounded(f"{root}/{asked}", _FILE_BYTES)
    return (
        [asked + name for name in listing.decode().splitlines()]
        if isinstance(listing, bytes)
        else []
    )


def _read(file: Path) -> bytes:
    content = read_bounded(str(file), _FILE_BYTES)
    if isinstance(content, int):
        raise CommandError(f"Cannot read {file}: {os.strerror(content)}.")
    return content
