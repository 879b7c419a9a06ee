"""treadle usage."""

from datetime import UTC, datetime, timedelta

import click

from treadle._proto.treadle.v1 import usage_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.json_output import say_json
from treadle.cli.options import NAME, limit_option
from treadle.cli.output import counted, local_time, note, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection, paged

_GROUPS = ("day", "user", "agent", "purpose", "model")
_SUMS = ("CALLS", "FAILED", "INPUT", "OUTPUT", "CACHED", "COST")
_DAYS = 30


def _groups(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if not set(names) <= set(_GROUPS):
        raise ValueError(f"it takes any of {', '.join(_GROUPS)}.")
    return names


@click.command()
@click.option(
    "--by",
    type=_groups,
    multiple=True,
    metavar="LIST",
    help="Any of day, user, agent, purpose and model.  [default: agent,model]",
)
@click.option("--calls", is_flag=True, help="List single calls, the newest first.")
@click.option("--since", type=NAME, metavar="DAY", help="YYYY-MM-DD, in UTC.  [default: 30 days]")
@click.option("--until", type=NAME, metavar="DAY", help="The last day that counts.")
@click.option("--user", type=NAME, help="Only this user's.  [default: everyone's]")
@click.option("--agent", type=NAME, shell_complete=agent_names, help="Only this agent's.")
@click.option("--model", type=NAME, metavar="PROVIDER/MODEL", help="Only this model's.")
@limit_option
@with_connection
async def usage(
    client: Connection,
    as_json: bool,
    by: tuple[list[str], ...],
    calls: bool,
    since: str | None,
    limit: int,
    **only: str | None,
) -> None:
    """Show tokens, cache hits and cost."""
    wanted = {name for names in by for name in names} or {"agent", "model"}
    groups = [name for name in _GROUPS if (name != "day" if calls else name in wanted)]
    since = since or (datetime.now(UTC).date() - timedelta(_DAYS - 1)).isoformat()
    request = pb.GetUsageRequest(by=groups, calls=calls, since=since, all_users=True)
    for name, value in only.items():
        setattr(request, name, value or "")
    rows, page = await paged(client.usage.GetUsage, request, "rows", limit)
    if as_json:
        say_json({"since": since, "rows": rows, "total": page.total})
    elif not rows:
        note(f"Nothing was used since {since}.")
    else:
        _say_rows(rows, page.total, ["at", *groups] if calls else groups)
        note(f"Since {since}, in UTC." + " --limit 0 lists every row." * bool(page.next_offset))
        if unpriced := page.total.unpriced_calls:
            note(f"The price of {counted(unpriced, 'call')} is unknown. Set llm.price.")


def _say_rows(rows: list[pb.UsageRow], total: pb.UsageRow, groups: list[str]) -> None:
    lines = [
        [
            *(local_time(row.at) if name == "at" else getattr(row, name) for name in groups),
            *_sums(row),
        ]
        for row in rows
    ]
    lines.append(["total", *[" "] * (len(groups) - 1), *_sums(total)])
    say_table([*map(str.upper, groups), *_SUMS], lines)


def _sums(row: pb.UsageRow) -> list[str]:
    counts = row.calls, row.failed_calls, row.input_tokens, row.output_tokens
    cost = f"${row.cost_usd:,.4f}" + " + unknown" * bool(row.unpriced_calls)
    return [
        *(f"{count:,}" for count in counts),
        f"{row.cache_hit_rate:.0%}" if row.input_tokens else "",
        cost if row.HasField("cost_usd") else "unknown",
    ]
