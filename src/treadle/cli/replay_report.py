"""What a replay changed, in figures and as one HTML page."""

import re
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from html import escape
from importlib import resources
from string import Template

from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle.cli.output import counted
from treadle.core.model import ToolCall
from treadle.core.tool import identity_of

Turns = Sequence[pb.ReplayedTurn]
_MOST_WORDS = 4_000  # that are compared one by one
_MEASURES: dict[str, tuple[Callable[[pb.Take], float | None], str]] = {
    "Tool calls": (lambda take: len(take.calls), "{:,}"),
    "Tokens": (lambda take: take.tokens, "{:,}"),
    "Cost": (lambda take: take.cost_usd if take.HasField("cost_usd") else None, "${:.4f}"),
    "Model time": (lambda take: take.seconds, "{:.2f} s"),
}


def changes_in(turn: pb.ReplayedTurn) -> list[str]:
    def calls(take: pb.Take) -> list[tuple[str, str]]:
        return [identity_of(ToolCall("", each.name, each.arguments)) for each in take.calls]

    if turn.after.error:
        return ["error"]
    differences = {
        "calls": calls(turn.before) != calls(turn.after),
        "answer": turn.before.answer.split() != turn.after.answer.split(),
    }
    return [name for name, differs in differences.items() if differs]


def summary(turns: Turns) -> str:
    changes = [name for turn in turns for name in changes_in(turn)]
    return (
        f"Of {counted(len(turns), 'turn')}, {changes.count('answer')} got another answer, "
        f"{changes.count('calls')} made other tool calls, and {changes.count('error')} failed."
    )


def totals(turns: Turns) -> Iterator[tuple[str, str, str, str]]:
    """Each measure, before and after. Turns that failed are left out, as they would look cheap."""
    whole = [turn for turn in turns if not turn.after.error]
    for name, (measure, form) in _MEASURES.items():
        sides = [measure(t.before) for t in whole], [measure(t.after) for t in whole]
        old, new = (None if None in side else sum(filter(None, side)) for side in sides)
        change = f"{new / old - 1:+.0%}" if old and new is not None else ""
        shown = ["unknown" if each is None else form.format(each) for each in (old, new)]
        yield name, shown[0], shown[1], change


def calls_text(take: pb.Take) -> str:
    return ", ".join(f"{each.name}({each.arguments})" for each in take.calls) or "none"


def page(estimate: pb.ReplayEstimate, turns: Turns) -> str:
    """It runs no script, and loads nothing."""
    figures = (
        f"<div><dt>{name}</dt><dd>{after} <small>{change}</small></dd><dd>was {before}</dd></div>"
        for name, before, after, change in totals(turns)
    )
    changed_first = sorted(turns, key=lambda turn: (not turn.after.error, not changes_in(turn)))
    return Template((resources.files(__package__) / "replay.html").read_text("utf-8")).substitute(
        agent=escape(estimate.agent),
        about=escape(f"Revision {estimate.revision[:12]} on {estimate.model}"),
        summary=summary(turns),
        figures="".join(figures),
        turns="\n".join(map(_section, changed_first)),
    )


def _section(turn: pb.ReplayedTurn) -> str:
    changes = changes_in(turn)
    tags = "".join(f'<span class="tag {each}">{each}</span>' for each in changes or ["same"])
    old, new = _marked(turn.before.answer, turn.after.answer)
    if turn.after.error:
        new = f'<strong class="error">{escape(turn.after.error)}</strong>'
    return (
        f"<details{' open' * bool(changes)}><summary>{tags} {escape(turn.question[:200])}</summary>"
        f'<p class="note">{escape(turn.turn_id)}, by {escape(turn.user)}</p>'
        + f"<pre>{escape(turn.question)}</pre>"
        * (len(turn.question) > 200)
        + f'<div class="pair">{_side("Before", turn.before, old)}{_side("After", turn.after, new)}'
        "</div></details>"
    )


def _side(title: str, take: pb.Take, answer: str) -> str:
    calls = "".join(f"<li>{escape(f'{each.name} {each.arguments}')}</li>" for each in take.calls)
    cost = f"${take.cost_usd:.4f}" if take.HasField("cost_usd") else "unknown cost"
    return (
        f"<section><h3>{title}</h3><ol>{calls}</ol><pre>{answer}</pre>"
        f'<p class="note">{take.tokens:,} tokens, {cost}, {take.seconds:.2f} s</p></section>'
    )


def _marked(before: str, after: str) -> tuple[str, str]:
    """As HTML, with the words that differ marked."""
    old, new = re.findall(r"\S+\s*|\s+", before), re.findall(r"\S+\s*|\s+", after)
    if max(len(old), len(new)) > _MOST_WORDS:
        return escape(before), escape(after)
    left, right = [], []
    words = [each.strip() for each in old], [each.strip() for each in new]
    for kind, a, b, c, d in SequenceMatcher(None, *words).get_opcodes():
        gone, come = escape("".join(old[a:b])), escape("".join(new[c:d]))
        left.append(gone if kind == "equal" or not gone else f"<del>{gone}</del>")
        right.append(come if kind == "equal" or not come else f"<ins>{come}</ins>")
    return "".join(left), "".join(right)
