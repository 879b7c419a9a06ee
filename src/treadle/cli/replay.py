"""treadle replay."""

from pathlib import Path
from textwrap import indent

import click

from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.cli.bundle import file_argument, planned, root_option
from treadle.cli.confirming import confirm, destructive
from treadle.cli.json_output import say_json
from treadle.cli.output import CommandError, counted, note, say, say_table
from treadle.cli.remote import Remote, with_remote
from treadle.cli.replay_report import calls_text, changes_in, page, summary, totals
from treadle.cli.saving import private_file
from treadle.connection import Connection
from treadle.core.text import shorten

_SHOWN = 600


@click.command()
@file_argument
@click.option(
    "--last",
    type=click.IntRange(1, 500),
    default=20,
    metavar="N",
    help="The agent's latest completed turns, of all users.  [default: 20]",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write the report as one page, which only you may read. It is not encrypted.",
)
@root_option
@destructive
@with_remote
def replay(
    remote: Remote,
    file: Path,
    last: int,
    html: Path | None,
    root: Path | None,
    dry_run: bool,
    yes: bool,
) -> None:
    """Run recorded turns on an edited agent, and report what changes. It deploys nothing.

    Tools give their recorded results, and none with side effects runs. The model is real, so the
    estimated cost comes first.
    """

    async def estimated(client: Connection) -> tuple[pb.ReplayTurnsRequest, pb.ReplayEstimate]:
        files, _ = await planned(client, file, root)
        request = pb.ReplayTurnsRequest(files=files, last=last, estimate_only=True)
        (reply,) = [each async for each in client.deployments.ReplayTurns(request)]
        return request, reply.estimate

    async def replayed(client: Connection) -> list[pb.ReplayedTurn]:
        request.estimate_only, turns = False, []
        async for reply in client.deployments.ReplayTurns(request):
            if reply.HasField("turn"):
                turns.append(reply.turn)
                if not (remote.as_json or html):
                    _say_turn(reply.turn)
        return turns

    if html and not html.absolute().parent.is_dir():  # before any money is spent
        raise CommandError(f"Cannot write {html}: there is no such folder.")
    request, estimate = remote.run(estimated)
    if not estimate.turns:
        raise CommandError(f"The server has no completed turn of {estimate.agent} to replay.")
    cost = (
        f"about ${estimate.cost_usd:.4f}" if estimate.HasField("cost_usd") else "an unknown price"
    )
    what = f"{counted(estimate.turns, 'turn')} of {estimate.agent} on {estimate.model}"
    note(f"Replaying {what} takes about {estimate.tokens:,} tokens, for {cost}.", bold=True)
    if not dry_run:
        confirm("Go on?", yes)
    turns = [] if dry_run else remote.run(replayed)
    if html and not dry_run:
        with private_file(html) as stream:
            stream.write(page(estimate, turns).encode())
        note(f"Wrote {html}.")
    if remote.as_json:
        say_json({"estimate": estimate, "turns": turns})
    elif not dry_run:
        say(f"\n{summary(turns)}\n", bold=True)
        say_table(("", "BEFORE", "AFTER", "CHANGE"), totals(turns))


def _say_turn(turn: pb.ReplayedTurn) -> None:
    if not (changes := changes_in(turn)):
        return
    say(
        f"\n{turn.turn_id} ({turn.user}): {shorten(' '.join(turn.question.split()), 100)}",
        bold=True,
    )
    if "calls" in changes:
        _say_pair("calls: " + calls_text(turn.before), "calls: " + calls_text(turn.after))
    if "error" in changes or "answer" in changes:
        failure = turn.after.error and f"failed: {turn.after.error}"
        _say_pair(turn.before.answer, failure or turn.after.answer)


def _say_pair(before: str, after: str) -> None:
    say(indent(shorten(before, _SHOWN) or " ", "  - ", bool), fg="red")
    say(indent(shorten(after, _SHOWN) or " ", "  + ", bool), fg="green")
