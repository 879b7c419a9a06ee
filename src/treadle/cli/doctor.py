"""treadle doctor."""

import json
import re
import shlex
import sys
from collections import Counter
from pathlib import Path

import click

from treadle.cli.options import json_option, wants_json
from treadle.cli.output import counted, say
from treadle.cli.project import database_flags, database_option, project_options

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
_LOCAL_COMMAND = re.compile(r"`treadle (doctor|db verify|db restore)(?=[ `])")


@click.command()
@project_options
@database_option
@json_option
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
def doctor(root: Path, data: Path | None, config: Path | None, strict: bool) -> None:
    """Check the files, key, store, models and tools, and say how to fix what is wrong.

    Run it as the server's user, with the server's variables. It needs no server, changes nothing
    and makes no paid call, but runs the project's Python tool files. Exits with 1 on an error.
    """
    from treadle.app import configure_logging
    from treadle.doctor.checkup import examine
    from treadle.spec.server import LoggingSpec

    configure_logging(LoggingSpec(level="error"))
    sys.dont_write_bytecode = True  # for the modules that tool files import
    findings, as_json = [], wants_json()
    for finding in examine(root, data, config, database_flags()):
        finding = finding._replace(fix=_with_paths(finding.fix, root, data, config))
        findings.append(finding)
        if not as_json:
            say(f"{finding.level:<9}", end="", bold=True, fg=_COLOURS[finding.level])
            say(f"{finding.check:<10}{finding.message}")
            if finding.fix:
                say(f"{'':<19}{finding.fix}")
    levels = Counter(finding.level for finding in findings)
    if as_json:
        say(json.dumps({"findings": [finding._asdict() for finding in findings]}, indent=2))
    else:
        say(f"\n{counted(levels['error'], 'error')}, {counted(levels['warning'], 'warning')}")
    sys.exit(1 if levels["error"] or (strict and levels["warning"]) else 0)


def _with_paths(fix: str, root: Path, data: Path | None, config: Path | None) -> str:
    """A command that is copied must reach the project that was examined."""
    given = {"--dir": None if root == Path() else root, "--data": data, "--config": config}
    flags = "".join(f" {flag} {shlex.quote(str(path))}" for flag, path in given.items() if path)
    if given["--dir"]:
        fix = fix.replace("`treadle init`", f"`treadle init {shlex.quote(str(root))}`")
    return _LOCAL_COMMAND.sub(lambda found: found[0] + flags, fix)
