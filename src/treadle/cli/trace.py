"""treadle trace."""

import json
from collections.abc import Iterator, Mapping
from typing import get_args

import click

from treadle._proto.loom.v1 import trace_pb2 as pb
from treadle.cli.json_output import say_json
from treadle.cli.options import NAME, TEXT
from treadle.cli.output import counted, local_time, neutralised, note, say, say_fields, width_of
from treadle.cli.remote import with_connection
from treadle.connection import Connection
from treadle.core.entries import Outcome
from treadle.core.text import shorten
from treadle.telemetry import names

_BAR, _BRIEF = 24, 100  # characters
_STATUSES = ("running", *get_args(Outcome), "expired")
_TEXTS = {
    names.STEP_TURN: "turn",
    names.ARGUMENTS: "in",
    names.QUESTION: "asked",
    names.RESULT: "out",
    names.ANSWER: "answer",
    names.FAILURE: "error",
    names.ERROR: "error",
}


@click.command()
@click.argument("name", type=TEXT, default="", metavar="[ID]")
@click.option("--tool", type=NAME, help="Only the calls of this tool.")
@click.option("--status", type=click.Choice(_STATUSES), help="Only these. `error` is any failure.")
@click.option("--full", is_flag=True, help="Whole texts, not one line of each.")
@with_connection
async def trace(
    client: Connection, as_json: bool, name: str, tool: str | None, status: str | None, full: bool
) -> None:
    """Show a turn's calls as a waterfall, with inputs, outputs and reasoning.

    ID is a trace's, a turn's (SESSION/N) or a session's. Default: your latest turn. A step
    names the turn that did it, which has a waterfall of its own.
    """
    found = await client.loom.GetTrace(pb.GetTraceRequest(trace_id=name))
    wanted = [span for span in found.spans if _matches(span, tool, status)]
    if as_json:
        shown = pb.Trace()
        shown.CopyFrom(found)
        del shown.spans[:]
        shown.spans.extend(wanted)
        say_json(shown)
        return
    root = found.root_span
    began = local_time(root.start_time_us / 1e6)
    say_fields({"Turn": root.attributes[names.TURN], "Trace": found.id, "Began": began})
    say()
    rows = list(_in_tree_order(root, wanted))
    width = max((width_of(title) for title, _ in rows), default=0)
    for title, span in rows:
        padding = " " * (width - width_of(title))
        line = f"{title}{padding}  {_bar(span, root)} {_time(span.duration_us):>8}  {_facts(span)}"
        say(neutralised(line), bold=True, fg="red" if span.status == "error" else None)
        indent = " " * (len(title) - len(title.lstrip()) + 4)
        for label, text in _details(span, root):
            lines = text.splitlines() if full else [shorten(text, _BRIEF)]
            body = f"\n{indent}{'':10}".join(lines)
            say(neutralised(f"{indent}{label:10}{body}"), dim=label == "thinking")
    if not rows:
        note("No span matches.")
    if left_out := root.attributes.get(names.LEFT_OUT):
        note(f"{left_out} more spans and events did not fit. `treadle sessions export` has all.")


def _matches(span: pb.Span, tool: str | None, status: str | None) -> bool:
    statuses = None, span.status, span.attributes.get(names.OUTCOME)
    return tool in (None, span.attributes.get(names.TOOL)) and status in statuses


def _in_tree_order(root: pb.Span, spans: list[pb.Span]) -> Iterator[tuple[str, pb.Span]]:
    """A span whose parent was filtered out moves to the top level."""
    ids = {span.id for span in spans}
    children: dict[str, list[pb.Span]] = {}
    for span in spans:
        has_parent = span.parent_id in ids and span.id != root.id
        children.setdefault(span.parent_id if has_parent else "", []).append(span)

    def below(parent: str, depth: int) -> Iterator[tuple[str, pb.Span]]:
        for span in children.get(parent, ()):
            yield "  " * depth + neutralised(shorten(span.name, 60)), span
            yield from below(span.id, depth + 1)

    return below("", 0)


def _bar(span: pb.Span, root: pb.Span) -> str:
    scale, offset = _BAR / max(root.duration_us, 1), span.start_time_us - root.start_time_us
    first = max(min(int(offset * scale), _BAR - 1), 0)
    last = min(max(round((offset + span.duration_us) * scale), first + 1), _BAR)
    return f"|{' ' * first}{'=' * (last - first)}{' ' * (_BAR - last)}|"


def _time(microseconds: int) -> str:
    return f"{microseconds / 1e3:.0f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.1f} s"


def _facts(span: pb.Span) -> str:
    has = dict(span.attributes)
    facts = [has.get(names.OUTCOME, span.status)]
    if names.ERROR_TYPE in has and names.TOOL not in has and has[names.ERROR_TYPE] != facts[0]:
        facts[0] += f" ({has[names.ERROR_TYPE]})"
    if has.get(names.PURPOSE, "reply") != "reply":
        facts.append(has[names.PURPOSE])
    if names.STEP_AGENT in has:
        facts.append(f"by {shorten(has[names.STEP_AGENT], 60)}")
    if names.UNDOES in has:
        facts.append("compensation")
    if names.DECIDED_BY in has:
        facts.append(f"by {shorten(has[names.DECIDED_BY], 60)}")
    if names.INPUT_TOKENS in has:
        tokens = f"{int(has[names.INPUT_TOKENS]):,} in, {int(has[names.OUTPUT_TOKENS]):,} out"
        facts.append(f"about {tokens}" if names.IS_ESTIMATE in has else tokens)
    if cached := int(has.get(names.CACHE_READ_TOKENS, 0)):
        facts.append(f"{cached:,} cached")
    if names.RETRIES in has:
        facts.append(counted(int(has[names.RETRIES]) + 1, "attempt"))
    if names.UNPRICED in has:
        facts.append("cost unknown")
    elif names.COST in has:
        facts.append(f"${float(has[names.COST]):.6f}")
    return ", ".join(facts)


def _details(span: pb.Span, root: pb.Span) -> Iterator[tuple[str, str]]:
    has = dict(span.attributes)
    yield from _parts(has, names.INPUT, "in")
    yield from _parts(has, names.OUTPUT, "out")
    yield from ((label, has[name]) for name, label in _TEXTS.items() if name in has)
    for event in span.events:
        facts = (f"{key}={value}" for key, value in sorted(event.attributes.items()) if value)
        yield event.name, " ".join([f"at {_time(event.timestamp_us - root.start_time_us)}", *facts])


def _parts(has: Mapping[str, str], name: str, label: str) -> Iterator[tuple[str, str]]:
    for message in json.loads(has.get(name, "[]")):
        for part in message["parts"]:
            match part["type"]:
                case "reasoning":
                    yield "thinking", part["content"]
                case "tool_call":
                    yield "calls", f"{part['name']} {part['arguments']}"
                case "tool_call_response":
                    yield label, part["response"]
                case _:
                    yield label, part["content"]
