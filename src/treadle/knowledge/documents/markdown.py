"""Markdown: its front matter, and its sections. Everything here blocks."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from treadle.core.text import shorten, well_formed
from treadle.spec.limits import Limits
from treadle.spec.problems import Report
from treadle.spec.tree import Items, Map, Node, Text
from treadle.spec.yaml_file import parse_yaml
from treadle.store.documents.catalogue import Metadata

MAX_VALUES = 64
_VALUE_CHARACTERS = 200
# A line of dashes that no key follows is a rule.
_OPENING = re.compile(r"\s*---[ \t]*\n(?=(?:[ \t]*(?:#.*)?\n){0,50}[\w\"'][^\n:]{0,100}:\s)")
_CLOSING = re.compile(r"^(?:---|\.\.\.)[ \t]*$", re.MULTILINE)
_CLOSE_IT = 'the front matter is never closed. End it with a line of "---".'


def front_matter(text: str, limits: Limits) -> tuple[Metadata, str, str]:
    """The metadata, the rest of the text, and a note. Raises SpecError."""
    if not (opening := _OPENING.match(text)):
        return {}, text, ""
    if not (closing := _CLOSING.search(text, opening.end())):
        return {}, text, _CLOSE_IT
    block = "\n" * opening[0].count("\n") + text[opening.end() : closing.start()]  # keeps lines
    pairs = (pair for tree in parse_yaml("", block, limits, Report()) for pair in _pairs("", tree))
    metadata: Metadata = {}
    for key, value in islice(pairs, MAX_VALUES):
        metadata[key] = (*metadata.get(key, ()), value)
    note = f"only {MAX_VALUES} values of its front matter are kept." if next(pairs, None) else ""
    return metadata, text[closing.end() :], note


def sections(text: str) -> Iterator[tuple[list[str], str]]:
    """Each text with the headings above it. A heading with only others below it has none."""
    from markdown_it import MarkdownIt

    tokens, lines = MarkdownIt().disable("inline").enable("table").parse(text), text.split("\n")
    above: dict[int, str] = {}
    start = 0
    for token, title in pairwise(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            level, body = int(token.tag[1]), "\n".join(lines[start : token.map[0]])
            if body.strip() or level <= max(above, default=0):
                yield list(above.values()), body
            above = {depth: each for depth, each in above.items() if depth < level}
            above[level], start = title.content, token.map[1]
    yield list(above.values()), "\n".join(lines[start:])


def _pairs(key: str, node: Node) -> Iterator[tuple[str, str]]:
    match node:
        case Text() if key:
            yield _brief(key), _brief(node)
        case Items():
            for item in node:
                yield from _pairs(key, item)
        case Map():
            for name, value in node.items():
                yield from _pairs(f"{key}.{name}" if key else name, value)


def _brief(text: str) -> str:
    return well_formed(shorten(text, _VALUE_CHARACTERS)).replace("\0", "")
