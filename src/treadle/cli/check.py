"""treadle check."""

import asyncio
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

import click

from treadle.cli.options import json_option, wants_json
from treadle.cli.output import CommandError, counted, say
from treadle.cli.project import config_option, dir_option, reporting_refusals
from treadle.cli.saving import writing

if TYPE_CHECKING:
    from treadle.checking import Outcome


@click.command()
@click.argument("agents", metavar="[AGENT or FILE]...", nargs=-1)
@click.option("--only", multiple=True, metavar="NAME", help="Run just the checks of this name.")
@click.option(
    "--junit",
    "report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write JUnit XML here.",
)
@click.option(
    "--patience",
    type=click.FloatRange(0),
    default=60,
    metavar="SECONDS",
    help="How long to retry a provider's outage.  [default: 60]",
)
@dir_option
@config_option
@json_option
def check(
    agents: tuple[str, ...],
    only: tuple[str, ...],
    report: Path | None,
    patience: float,
    root: Path,
    config: Path | None,
) -> None:
    """Run the `checks` of the project's agents. It needs no server, and calls the real models.

    Exits with 1 if one fails or gets no verdict, if a file is rejected, or if there is no check.
    """
    from treadle.checking import check_project
    from treadle.cli.junit import junit
    from treadle.core.logs import log_to
    from treadle.spec.settings import load_settings

    wanted = [os.path.relpath(each, root) if Path(each).is_file() else each for each in agents]
    with reporting_refusals(), redirect_stdout(sys.stderr):  # tool files may print
        log_to(sys.stderr, "warning", as_json=False)
        outcomes = asyncio.run(
            check_project(load_settings(root, None, config), wanted, only, patience)
        )
    if not outcomes:
        raise CommandError(
            "There is no such check. Write `spec.checks`, or run `treadle checks add`."
        )
    if report:
        with writing(report):
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_bytes(junit(outcomes))
    (_say_json if wants_json() else _say_all)(outcomes)
    sys.exit(0 if all(each.result and each.result.passed for each in outcomes) else 1)


def _say_json(outcomes: "list[Outcome]") -> None:
    from msgspec import to_builtins

    from treadle.cli.json_output import say_json

    say_json([to_builtins(each._asdict() | {"place": str(each.place)}) for each in outcomes])


def _say_all(outcomes: "list[Outcome]") -> None:
    for agent, name, place, result, error in outcomes:
        word = "ERROR" if result is None else "ok" if result.passed else "FAIL"
        runs = (
            f" ({result.passed_runs} of {result.runs} runs)" if result and result.runs > 1 else ""
        )
        say(word.ljust(6), end="", bold=True, fg="green" if word == "ok" else "red")
        say(f"{agent}: {name}{runs}")
        if result and not result.passed:
            error = f"{place}: {'; '.join(result.failures)}\nThe answer was: {result.answer}"
        if error:
            say(indent(error, " " * 6))
    results = [each.result for each in outcomes if each.result]
    passed, cost = sum(each.passed for each in results), sum(each.cost_usd for each in results)
    paid = f", for ${cost:.4f}" if cost else ""
    say(f"\n{passed} of {counted(len(outcomes), 'check')} passed{paid}.", bold=True)
