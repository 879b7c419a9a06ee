"""Commands that work on files, with no server."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from treadle.cli.options import json_option, wants_json
from treadle.cli.output import counted
from treadle.cli.project import FOLDER


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
@click.option(
    "--dir", "root", type=FOLDER, help="The project folder.  [default: the one above agents/]"
)
@json_option
def validate(paths: tuple[Path, ...], strict: bool, root: Path | None) -> None:
    """Check files or folders as the server would. This runs their Python tool files."""
    from treadle import validation

    with redirect_stdout(sys.stderr):  # tool files may print
        verdict = validation.validate(paths or [Path()], root)
    problems = sorted(verdict.problems)
    warnings = sum(problem.is_warning for problem in problems)
    errors = len(problems) - warnings
    if wants_json():
        rows = [
            {
                "file": problem.place.file,
                "line": problem.place.line,
                "severity": "warning" if problem.is_warning else "error",
                "message": problem.message,
            }
            for problem in problems
        ]
        click.echo(json.dumps({"agents": sorted(verdict.agents), "problems": rows}, indent=2))
    else:
        for problem in problems:
            click.echo(str(problem))
        counts = {"file": verdict.files, "valid agent": len(verdict.agents)}
        counts |= {"error": errors, "warning": warnings}
        click.echo(", ".join(counted(n, noun) for noun, n in counts.items()))
    sys.exit(1 if errors or (strict and warnings) else 0)


@click.command()
@click.argument("kind", type=click.Choice(["agent", "server"]), default="agent")
def schema(kind: str) -> None:
    """Print the JSON Schema of agent files, or of treadle.yaml, for an editor."""
    from treadle.spec.schema import agent_schema, server_schema

    click.echo(json.dumps(agent_schema() if kind == "agent" else server_schema(), indent=2))
