"""Whether one run of a case was as expected. What is said of it quotes no expanded variable."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from treadle.core.text import shorten
from treadle.runtime.releasing.trial import Made
from treadle.spec.cases import CallSpec, ExpectSpec
from treadle.tools.output import json_problem

_MATCH_SECONDS = 2
_FENCED = re.compile(r"```(?:json)?\s*\n(.*)\n\s*```", re.DOTALL)


class Seen(NamedTuple):
    answers: Sequence[str]  # one for each message
    calls: Sequence[Made]
    cost: float | None  # None if a price is unknown


def unmet(expect: ExpectSpec, shown: ExpectSpec, seen: Seen) -> Iterator[str]:
    """Blocks. All but the judge's rubric."""
    last = seen.answers[-1]
    for text, written in zip(expect.contains, shown.contains, strict=True):
        if text.casefold() not in last.casefold():
            yield f"the answer does not contain {_quoted(written)}"
    for text, written in zip(expect.not_contains, shown.not_contains, strict=True):
        if any(text.casefold() in answer.casefold() for answer in seen.answers):
            yield f"an answer contains {_quoted(written)}"
    for pattern, written in zip(expect.matches, shown.matches, strict=True):
        try:
            if not regex.search(pattern, last, timeout=_MATCH_SECONDS):
                yield f"the answer does not match {_quoted(written)}"
        except TimeoutError:
            yield f"matching {_quoted(written)} took too long, so simplify it"
    if expect.json_schema is not None:
        fenced = _FENCED.fullmatch(last.strip())
        if problem := json_problem(expect.json_schema, fenced[1] if fenced else last):
            yield f"the answer does not fit json_schema: {problem}"
    for call, as_written in zip(expect.calls, shown.calls, strict=True):
        if not any(made.fits(call) for made in seen.calls):
            yield f"it did not call {_described(as_written)}"
    for call, as_written in zip(expect.never_calls, shown.never_calls, strict=True):
        if any(made.fits(call) for made in seen.calls):
            yield f"it called {_described(as_written)}"
    if expect.max_cost is not None:
        if seen.cost is None:
            yield "the model's price is unknown, so max_cost needs llm.price"
        elif seen.cost > expect.max_cost:
            yield f"it cost ${seen.cost:.4g}, and max_cost is ${expect.max_cost:g}"


def _quoted(text: str) -> str:
    return f'"{shorten(text, 100)}"'


def _described(call: CallSpec) -> str:
    arguments = shorten(json.dumps(call.arguments, ensure_ascii=False), 200)
    return f"{call.tool} with {arguments}" if call.arguments else call.tool
