"""treadle status."""

import time
from collections.abc import Mapping

import click

from treadle._proto.treadle.v1 import status_pb2 as pb
from treadle.cli.json_output import say_json
from treadle.cli.output import counted, say, say_fields
from treadle.cli.remote import Remote, aimed_at, with_remote
from treadle.core.units import size_text, span_text


@click.command()
@click.option(
    "--stuck-after",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="A turn that has stored nothing for this long is stuck.  [default: 600]",
)
@click.option("--strict", is_flag=True, help="Exit with 1 on warnings too.")
@with_remote
def status(remote: Remote, stuck_after: float | None, strict: bool) -> None:
    """Show how the server is, what needs attention, and what helps.

    Exits with 1 if there is an error, or no server answers.
    """
    request = pb.GetStatusRequest(stuck_after_seconds=stuck_after or 0)
    report = remote.run(lambda client: client.status.GetStatus(request))
    for problem in report.problems:
        problem.fix = aimed_at(remote.address, problem.fix)
    if remote.as_json:
        say_json(report)
    else:
        _say_overview(report, remote.address)
        _say_problems(report)
    if any(strict or problem.severity == pb.SEVERITY_ERROR for problem in report.problems):
        raise click.exceptions.Exit(1)


def _say_overview(report: pb.GetStatusResponse, address: str) -> None:
    store, uptime = report.store, span_text(report.uptime_seconds)
    turns = {field.name.replace("_", " "): count for field, count in report.turns.ListFields()}
    room = f"{size_text(store.size_bytes)}, with {size_text(store.free_bytes)} free"
    if store.is_postgres:
        room = f"{size_text(store.size_bytes)} " * bool(store.size_bytes) + f"in {store.path}"
    say_fields(
        {
            "Server": f"Treadle {report.version} at {address}, up {uptime}",
            "Agents": _tally(dict(sorted(report.agents.items()))) or "none",
            "Turns": _tally(turns) or ("none open" if store.healthy else ""),
            "Store": f"{'healthy' if store.healthy else 'failing'}, "
            f"{'encrypted' if store.encrypted else 'not encrypted'}, {room}",
            "Replicas": f"{store.replicas} live" if store.replicas else "",
            "Models": "; ".join(f"{model.name} {_last_call(model)}" for model in report.models),
        }
    )


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def _last_call(model: pb.ModelStatus) -> str:
    if not model.last_call_at:
        return "is unusable" if model.error else "has not been called"
    outcome = "failed" if model.error else f"answered in {model.last_call_seconds:.1f} s,"
    return f"{outcome} {span_text(time.time() - model.last_call_at)} ago"


def _say_problems(report: pb.GetStatusResponse) -> None:
    if not report.problems:
        say("\nNothing needs attention.", fg="green")
    for problem in report.problems:
        label, colour = (
            ("error", "red") if problem.severity == pb.SEVERITY_ERROR else ("warning", "yellow")
        )
        place = f"{problem.file}:{problem.line}" if problem.line else problem.file
        say(f"\n{label}: ", end="", bold=True, fg=colour)
        say(f"{place or problem.subject or problem.kind}: {problem.message}\n  {problem.fix}")
    for kind, count in sorted(report.unlisted_problems.items()):
        say(f"\nAnd {counted(count, 'more problem')} of the kind {kind}.")
