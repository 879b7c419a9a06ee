"""The options of `treadle chat`, and where its messages come from."""

import io
import os
import select
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import click

from treadle.cli.chat.conversation import Conversation
from treadle.cli.chat.own_server import own_server
from treadle.cli.chat.prompt import interact
from treadle.cli.completion import agent_names
from treadle.cli.options import INT32_MAX, SERVER, TEXT
from treadle.cli.output import is_terminal, note
from treadle.cli.project import FOLDER
from treadle.cli.remote import Remote, with_remote

SAMPLE_QUESTION = "What is the capital of France?"
_DOWNLOAD_SECONDS = 3600  # a first turn may include a model's download
_SILENT_SECONDS = 2
_INTERRUPTED = 130


@click.command()
@click.argument("agent", type=TEXT, default="", shell_complete=agent_names)
@click.option("-m", "--message", type=TEXT, help="Send this and exit. - reads it from stdin.")
@click.option("--session", type=TEXT, default="", metavar="ID", help="Continue or start this one.")
@click.option(
    "--image",
    "images",
    type=click.File("rb"),
    multiple=True,
    help="Attach this to the first message. May be repeated.",
)
@click.option("--serve", is_flag=True, help="Run a server for as long as the chat lasts.")
@click.option("--dir", "root", type=FOLDER, help="With --serve, the project folder.  [default: .]")
@click.option(
    "--timeout",
    type=click.IntRange(1, INT32_MAX),
    metavar="SECONDS",
    help="How long a turn may take.  [default: the agent's; an hour with --serve]",
)
@click.option(
    "--stream/--no-stream",
    default=None,
    help="Print text as it is written, even if a retry or a tool call follows it.  "
    "[default: on a terminal]",
)
@with_remote
def chat(
    remote: Remote,
    agent: str,
    message: str | None,
    session: str,
    images: Sequence[BinaryIO],
    serve: bool,
    root: Path | None,
    timeout: int | None,
    stream: bool | None,
) -> None:
    """Talk to an agent.

    Without a terminal, each line of standard input is a message. Answers go to standard output
    (with --json, one object a line), and all else to standard error.
    """
    if root and not serve:
        raise click.UsageError("--dir needs --serve.")
    if serve and SERVER in click.get_current_context().meta:
        raise click.UsageError("--serve starts its own server. Leave --server out.")
    _read_any_bytes()
    if message == "-":
        message = sys.stdin.read().rstrip("\r\n")
    if message is not None and not message.strip():
        raise click.UsageError("The message is empty.")
    try:
        with ExitStack() as stack:
            if serve:
                root = root or Path(os.environ.get("TREADLE_DIR") or ".")
                address = stack.enter_context(own_server(root, has_token=bool(remote.token)))
                remote = replace(remote, address=address, tls=False)
            conversation = Conversation(
                remote,
                session,
                project=root,
                timeout=timeout or (_DOWNLOAD_SECONDS if serve else 0),
                streams=is_terminal(sys.stdout) if stream is None else stream,
            )
            conversation.images = [image.read() for image in images]
            conversation.open(agent)
            if message is not None:
                conversation.ask(message)
            elif is_terminal(sys.stdin):
                interact(conversation)
            else:
                for line in _lines_or_sample() if serve else _lines():
                    conversation.ask(line)
    except KeyboardInterrupt:
        note()
        sys.exit(_INTERRUPTED)


def _read_any_bytes() -> None:
    if sys.stdin is None:  # the process was started with it closed
        sys.stdin = open(os.devnull)  # noqa: SIM115
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")


def _lines() -> Iterator[str]:
    return (line.rstrip("\r\n") for line in sys.stdin if line.strip())


def _lines_or_sample() -> Iterator[str]:
    """CI and editors often leave a pipe open that nobody will ever write to."""
    lines = _lines() if select.select([sys.stdin], [], [], _SILENT_SECONDS)[0] else iter(())
    if (first := next(lines, None)) is None:
        note(f"There is no terminal and no input, so here is a sample question: {SAMPLE_QUESTION}")
    yield first or SAMPLE_QUESTION
    yield from lines
