"""treadle import."""

import asyncio
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from treadle.cli.options import TEXT, json_option, wants_json
from treadle.cli.output import counted, is_terminal, note, say
from treadle.cli.project import (
    chosen_settings,
    database_option,
    project_options,
    reporting_refusals,
)

if TYPE_CHECKING:
    from treadle.importing.importer import Summary

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_IDS_SHOWN = 5


@click.group("import")
def importing() -> None:
    """Bring in what another program has stored."""


@importing.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--agent",
    type=TEXT,
    default="",
    metavar="NAME",
    help="For sessions whose own agent is unknown, or not in the project.",
)
@click.option(
    "--user",
    type=TEXT,
    default="",
    metavar="ID",
    help="For sessions that Loom stored under no user, or under default-user.",
)
@click.option(
    "--key-file",
    type=_FILE,
    help="Holds the key of an encrypted PATH.  [default: TREADLE_IMPORT_KEY or LOOM_DB_KEY]",
)
@click.option("--dry-run", is_flag=True, help="Say what would be imported, and write nothing.")
@project_options
@database_option
@json_option
def loom(
    path: Path,
    agent: str,
    user: str,
    key_file: Path | None,
    dry_run: bool,
    root: Path,
    data: Path | None,
    config: Path | None,
) -> None:
    """Import the sessions of Loom's SQLite database, or of the loom.db in a folder.

    On SQLite, stop Treadle's server first; Loom may keep running. PATH is only read, and no session
    is replaced. Exits with 1 if a session was left out that needs your attention.
    """
    from treadle.app import configure_logging
    from treadle.importing.importer import Choices, import_loom
    from treadle.spec.server import LoggingSpec
    from treadle.store.loom import LoomDatabase, find_loom_key

    configure_logging(LoggingSpec(level="warning"))
    with reporting_refusals():
        settings = chosen_settings(root, data, config)
        key = find_loom_key(key_file, settings.spec.storage.sqlite, settings.environ)
        with closing(LoomDatabase(path / "loom.db" if path.is_dir() else path, key)) as source:
            choices = Choices(agent, user, dry_run)
            summary = asyncio.run(import_loom(source, settings, choices, _show_progress))
    (_say_json if wants_json() else _say_summary)(summary, dry_run)
    if summary.past_retention:
        note(
            f"Warning: the next start deletes {counted(summary.past_retention, 'session')} of "
            "these as idle. To keep them, raise storage.retention.idle_days first.",
            fg="yellow",
        )
    sys.exit(int(any(reason.is_problem for reason in summary.skipped)))


def _show_progress(done: int, total: int) -> None:
    if is_terminal(sys.stderr):
        note(f"{done:,} of {total:,} sessions", end="\r")


def _say_summary(summary: "Summary", dry_run: bool) -> None:
    sessions = counted(summary.sessions.total(), "session")
    verb = "Would import" if dry_run else "Imported"
    say(f"{verb} {sessions} with {counted(summary.messages, 'message')}.", bold=True)
    for agent, count in summary.sessions.most_common():
        say(f"  {agent}: {count:,}")
    if repairs := +summary.repairs:
        say("Repairs:", bold=True)
        for repair, count in repairs.most_common():
            say(f"  {repair}: {count:,}")
    for reason, ids in summary.skipped.items():
        colour = "yellow" if reason.is_problem else None
        say(f"Skipped {counted(len(ids), 'session')}: {reason.text}.", bold=True, fg=colour)
        if reason.is_problem:
            more = " … (--json lists all)" if len(ids) > _IDS_SHOWN else ""
            say(f"  {' '.join(each[:100] for each in ids[:_IDS_SHOWN])}{more}")


def _say_json(summary: "Summary", dry_run: bool) -> None:
    report = {
        "dry_run": dry_run,
        "sessions": summary.sessions.total(),
        "messages": summary.messages,
        "past_retention": summary.past_retention,
        "agents": summary.sessions,
        "repairs": {repair.name.lower(): count for repair, count in (+summary.repairs).items()},
        "skipped": [
            {"reason": reason.text, "is_problem": reason.is_problem, "sessions": ids}
            for reason, ids in summary.skipped.items()
        ],
    }
    say(json.dumps(report, indent=2))
