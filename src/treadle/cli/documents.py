"""treadle documents."""

import asyncio
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from treadle._proto.treadle.v1 import documents_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.json_output import say_json
from treadle.cli.options import TEXT, json_option, limit_option, server_option
from treadle.cli.output import CommandError, counted, is_terminal, note, say, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection, paged

Status = pb.GetDocumentStatusResponse
_POLL_SECONDS = 0.2
_LINE_SECONDS = 5  # between reports where there is no terminal
_STUCK_SECONDS = 10

_agent_argument = click.argument("agent", type=TEXT, shell_complete=agent_names)
_path_option = click.option("--path", type=TEXT, default="", metavar="GLOB", help="Only these.")
_type_option = click.option(
    "--type", "kind", type=TEXT, default="", help="markdown, text, pdf or csv."
)


@click.group()
@server_option
@json_option
def documents() -> None:
    """Index, list and search an agent's documents."""


@documents.command()
@_agent_argument
@click.option("--force", is_flag=True, help="Read and embed every file again, changed or not.")
@with_connection
async def index(client: Connection, as_json: bool, agent: str, force: bool) -> None:
    """Look for changes now, and show the progress. Ctrl-C leaves the server indexing.

    The exit code is 1 if the store or the embedding model holds it up.
    """
    await client.documents.ReindexDocuments(pb.ReindexDocumentsRequest(agent=agent, force=force))
    request, last, moved_at = pb.GetDocumentStatusRequest(agent=agent), None, time.monotonic()
    with _bar() if is_terminal(sys.stderr) else _lines() as show:
        while (now := await client.documents.GetDocumentStatus(request)).stage != "done":
            show(now)
            if now != last:
                last, moved_at = now, time.monotonic()
            elif now.obstacles and time.monotonic() - moved_at > _STUCK_SECONDS:
                raise CommandError(f"{' '.join(now.obstacles)} (The server keeps trying.)")
            await asyncio.sleep(_POLL_SECONDS)
    _say_status(now, as_json)


@documents.command()
@_agent_argument
@with_connection
async def status(client: Connection, as_json: bool, agent: str) -> None:
    """Say how far the indexing is, and what is wrong."""
    request = pb.GetDocumentStatusRequest(agent=agent)
    _say_status(await client.documents.GetDocumentStatus(request), as_json)


@documents.command("list")
@_agent_argument
@_path_option
@_type_option
@limit_option
@with_connection
async def list_documents(
    client: Connection, as_json: bool, agent: str, path: str, kind: str, limit: int
) -> None:
    """List the files, with what is wrong with each."""
    request = pb.ListDocumentsRequest(agent=agent, path=path, type=kind)
    found, page = await paged(client.documents.ListDocuments, request, "documents", limit)
    if as_json:
        say_json(found)
    elif found:
        rows = ((each.path, each.type, each.passages, each.problem) for each in found)
        say_table(("PATH", "TYPE", "PASSAGES", "PROBLEM"), rows)
    else:
        note("There are no such documents. `treadle documents status` may say why.")
    if page.next_offset:
        note("There are more. --limit 0 lists all.")


@documents.command()
@_agent_argument
@click.argument("words", type=TEXT, nargs=-1, required=True)
@_path_option
@_type_option
@click.option("--where", type=TEXT, multiple=True, metavar="KEY=VALUE", help="Only this metadata.")
@click.option("--limit", type=click.IntRange(1, 50), metavar="N", help="[default: the agent's]")
@click.option("--min-score", type=click.FloatRange(0, 1), help="[default: the agent's]")
@with_connection
async def search(
    client: Connection,
    as_json: bool,
    agent: str,
    words: tuple[str, ...],
    path: str,
    kind: str,
    where: tuple[str, ...],
    limit: int | None,
    min_score: float | None,
) -> None:
    """Search as the agent does."""
    metadata = dict(pair.split("=", 1) for pair in where if "=" in pair)
    if len(metadata) < len(where):
        raise click.UsageError("--where takes KEY=VALUE, and each key once.")
    request = pb.SearchDocumentsRequest(
        agent=agent,
        query=" ".join(words),
        limit=limit or 0,
        min_score=min_score,
        path=path,
        type=kind,
    )
    request.metadata.update(metadata)
    reply = await client.documents.SearchDocuments(request)
    if as_json:
        say_json(reply)
        return
    for each in reply.passages:
        source = ", ".join(filter(None, (each.path, each.place)))
        say(f"{source} (score {each.score:.2f})", bold=True)
        say(textwrap.indent(each.text, "  "), end="\n\n")
    if not reply.passages:
        note("Nothing was found.")
    if reply.note:
        note(reply.note)


def _say_status(now: Status, as_json: bool) -> None:
    if as_json:
        say_json(now)
        return
    how = "keywords and meaning" if now.HasField("passages_embedded") else "keywords alone"
    done = f"{counted(now.files, 'file')}, {counted(now.passages, 'passage')}, searched by {how}."
    say(done if now.stage == "done" else _line(now))
    for problem in now.problems:
        say(problem, fg="yellow")


def _step(now: Status) -> tuple[str, int, int]:
    if now.stage == "reading":
        return "Reading files", now.files_read, now.files
    return "Embedding passages", now.passages_embedded, now.passages


def _line(now: Status) -> str:
    return "{}: {:,} of {:,}".format(*_step(now))


@contextmanager
def _bar() -> Iterator[Callable[[Status], None]]:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    console, tasks = Console(stderr=True), dict[str, progress.TaskID]()
    with progress.Progress("{task.description}", *columns, console=console, transient=True) as bar:

        def show(now: Status) -> None:
            name, done, total = _step(now)
            if name not in tasks:
                tasks[name] = bar.add_task(name, total=None)
            for other, task in tasks.items():
                bar.update(task, visible=other == name)
            bar.update(tasks[name], completed=done, total=total or None, refresh=True)

        yield show


@contextmanager
def _lines() -> Iterator[Callable[[Status], None]]:
    said_at: dict[str, float] = {}

    def show(now: Status) -> None:
        is_due = now.stage not in said_at or time.monotonic() - said_at[now.stage] > _LINE_SECONDS
        if is_due and now.files:
            said_at[now.stage] = time.monotonic()
            note(_line(now))

    yield show
