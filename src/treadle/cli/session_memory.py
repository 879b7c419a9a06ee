"""The `treadle sessions` commands that work on a session's memory."""

from collections.abc import Iterable

import click

from treadle._proto.treadle.v1 import sessions_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.json_output import say_json
from treadle.cli.options import INT32_MAX, TEXT, hits_option
from treadle.cli.output import counted, local_time, note, say, say_bytes, say_fields
from treadle.cli.remote import with_connection
from treadle.connection import Connection

_NUMBER = click.IntRange(1, INT32_MAX)
_BAR = 40
_COLOURS = {"rom": "blue", "kernel": "magenta", "l2": "yellow", "l1": "green"}
_REASONS = {
    "reset": "before a reset",
    "folded": "folded into the summary",
    "evicted": "evicted; a stub is shown",
    "too_large": "too large; a stub is shown",
}
_session_argument = click.argument("session_id", type=TEXT, metavar="ID")


@click.command()
@click.argument("words", type=TEXT, nargs=-1, required=True)
@click.option(
    "--session", "session_id", type=TEXT, default="", metavar="ID", help="Only in this session."
)
@hits_option(200)
@click.option(
    "--rerank",
    type=TEXT,
    default="",
    metavar="AGENT",
    shell_complete=agent_names,
    help="Have its classifier model order the hits.",
)
@with_connection
async def search(
    client: Connection,
    as_json: bool,
    words: tuple[str, ...],
    session_id: str,
    limit: int,
    rerank: str,
) -> None:
    """Search messages and tool results, best match first."""
    request = pb.SearchSessionsRequest(
        query=" ".join(words), session_id=session_id, limit=limit, rerank_agent=rerank
    )
    hits = (await client.sessions.SearchSessions(request)).hits
    if as_json:
        say_json(list(hits))
        return
    for hit in hits:
        say(f"{hit.session_id} msg:{hit.message}", end="", bold=True)
        say(f"  {hit.speaker}  {local_time(hit.at)}", dim=True)
        say(f"  {hit.passage}")
    if not hits:
        note("Nothing matches.")


@click.command()
@_session_argument
@click.option(
    "--at",
    type=_NUMBER,
    metavar="N",
    help="As it was for the model's reply N, or its first reply after message N.",
)
@with_connection
async def context(client: Connection, as_json: bool, session_id: str, at: int | None) -> None:
    """Show what the model sees. With --json, print the request itself."""
    async for piece in client.sessions.GetContext(
        pb.GetContextRequest(session_id=session_id, at=at or 0)
    ):
        if not as_json:
            _say_report(piece.report)
            return
        say_bytes(piece.request)
    say()


@click.command()
@_session_argument
@click.argument("message", type=_NUMBER, metavar="N")
@click.option("--remove", is_flag=True, help="Unpin it.")
@with_connection
async def pin(
    client: Connection, as_json: bool, session_id: str, message: int, remove: bool
) -> None:
    """Keep message N in the model's view through every fold."""
    request = pb.PinMessageRequest(session_id=session_id, message=message, unpin=remove)
    reply = await client.sessions.PinMessage(request)
    if as_json:
        say_json(reply)
    else:
        say(f"Pinned: {_numbers(reply.pinned) or 'nothing'}.")


@click.command()
@_session_argument
@click.option(
    "--keep",
    type=click.IntRange(0, INT32_MAX),
    default=1,
    metavar="N",
    help="Recent turns to leave in view.  [default: 1]",
)
@with_connection
async def compact(client: Connection, as_json: bool, session_id: str, keep: int) -> None:
    """Fold a session into its summary now. Nothing is deleted."""
    reply = await client.sessions.CompactSession(
        pb.CompactSessionRequest(session_id=session_id, keep_turns=keep)
    )
    if as_json:
        say_json(reply)
    elif reply.folded_messages:
        say(
            f"Folded {counted(reply.folded_messages, 'message')} into summary "
            f"{reply.summary_version}, from {reply.tokens_before:,} tokens "
            f"to {reply.tokens_after:,}."
        )
    else:
        where = f" before the last {counted(keep, 'turn')}" if keep else ""
        say(f"There is nothing to fold{where}.")


@click.command()
@_session_argument
@click.argument("new_id", type=TEXT, default="", metavar="[NEW_ID]")
@click.option(
    "--at", type=_NUMBER, metavar="N", help="Copy up to the end of the turn of message N."
)
@with_connection
async def fork(
    client: Connection, as_json: bool, session_id: str, new_id: str, at: int | None
) -> None:
    """Copy a session, and print the copy's id."""
    request = pb.ForkSessionRequest(session_id=session_id, at=at or 0, new_session_id=new_id)
    reply = await client.sessions.ForkSession(request)
    if as_json:
        say_json(reply)
    else:
        say(reply.session_id)
        note(f"Copied {counted(reply.messages, 'message')}.")


def _say_report(report: pb.ContextReport) -> None:
    used, window = sum(segment.tokens for segment in report.segments), report.window_tokens
    say_fields(
        {
            "Step": f"reply msg:{report.reply}" if report.reply else "now",
            "Model": report.model,
            "Window": f"{used:,} of {window:,} tokens ({used / window:.0%})",
            "Reported": f"{report.reported_tokens:,} tokens" if report.reported_tokens else "",
            "Pinned": _numbers(report.pinned),
        }
    )
    say()
    for segment in report.segments:
        filled = min(max(round(_BAR * segment.tokens / window), int(segment.tokens > 0)), _BAR)
        say(f"{segment.name.upper():7}", end="", bold=True)
        say("█" * filled, end="", fg=_COLOURS.get(segment.name))
        say("·" * (_BAR - filled), end="", dim=True)
        say(f" {segment.tokens:>9,}  {_about(segment, report)}".rstrip())
    say("\nOut of view:" if report.out_of_view else "\nEverything is in view.", bold=True)
    for gap in report.out_of_view:
        span = f"msg:{gap.first}" + (f"-{gap.last}" if gap.last > gap.first else "")
        say(f"  {span:16} {_REASONS.get(gap.reason, gap.reason)}")


def _about(segment: pb.Segment, report: pb.ContextReport) -> str:
    return {
        "kernel": counted(segment.items, "tool"),
        "l2": f"summary {report.summary_version}" if report.summary_version else "",
        "l1": counted(segment.items, "message"),
    }.get(segment.name, "")


def _numbers(messages: Iterable[int]) -> str:
    return ", ".join(f"msg:{number}" for number in messages)
