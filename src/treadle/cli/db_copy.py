"""treadle db copy."""

import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import click
import msgspec

from treadle.cli.json_output import say_json
from treadle.cli.options import NAME, json_option, wants_json
from treadle.cli.output import CommandError, counted, is_terminal, note, say
from treadle.cli.project import project_options, reporting_refusals
from treadle.core.entries import Entry
from treadle.spec.server import DATABASE
from treadle.spec.settings import load_settings
from treadle.store.finding import require_psycopg
from treadle.store.keys import find_key
from treadle.store.maintenance import without_server
from treadle.store.opening import FILE_NAME, is_unmade

_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 10  # between lines of progress
_AFTERWARDS = (
    "Start the server with that database and the same key. It makes the search indexes and the "
    "vectors again, which calls the embedding model. Delete {} when you no longer need it."
)


@click.command()
@click.option(
    "--to",
    type=NAME,
    required=True,
    metavar="URL",
    envvar="TREADLE_DATABASE",
    help="A postgresql:// URL. The variable keeps a password out of `ps`.  "
    "[default: TREADLE_DATABASE]",
)
@project_options
@json_option
def copy(to: str, root: Path, data: Path | None, config: Path | None) -> None:
    """Copy the SQLite store to PostgreSQL, and verify it. Stop the server first.

    The source is only read. The target must hold no store, and gets all of it or nothing.
    """
    with reporting_refusals():
        plain = load_settings(root, data, config, {"storage.backend": "sqlite"}, _without_url())
        path = plain.data / FILE_NAME
        if is_unmade(path):
            raise CommandError(f"There is no store at {path}. Name it with --dir or --data.")
        if not (key := find_key(plain.spec.storage.sqlite, plain.environ, path, may_make=False)):
            raise CommandError(
                "PostgreSQL is always encrypted. First give the store a key: `treadle db rekey`."
            )
        require_psycopg()
        from treadle.store.postgres.address import address_of
        from treadle.store.postgres.moving import move

        address = address_of(
            load_settings(root, data, config, {DATABASE: to}).spec.storage.postgres
        )
        with without_server(plain.data):
            moved = move(path, key, address, _context_of, _Meter().show)
    if wants_json():
        say_json({"source": str(path), "target": str(address), **moved._asdict()})
    else:
        sessions, rows = moved.rows["sessions"], sum(moved.rows.values())
        say(f"Copied {counted(sessions, 'session')}, in {counted(rows, 'row')}, to {address}.")
        contexts = counted(moved.compiled, "context")
        say(f"Every row read back the same, and the latest {contexts} compiled to the same bytes.")
    note(_AFTERWARDS.format(path))


def _without_url() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "TREADLE_DATABASE"}


def _context_of(entries: Iterable[Entry]) -> bytes:
    from treadle.context.conversation import Conversation

    conversation = Conversation()
    for entry in entries:
        conversation.apply(entry)
    return msgspec.json.encode([conversation.l2, conversation.messages()])


class _Meter:
    def __init__(self) -> None:
        self._is_live, self._doing, self._due = is_terminal(sys.stderr), "", 0.0

    def show(self, doing: str, done: int, total: int) -> None:
        if doing != self._doing or time.monotonic() >= self._due:
            pause = _TERMINAL_SECONDS if self._is_live else _LOG_SECONDS
            self._doing, self._due = doing, time.monotonic() + pause
            line = f"{doing}: {done:,} of {total:,} rows"
            note(line.ljust(50), end="\r") if self._is_live else note(line)
