"""Finding the ids that an answer cites, and that came from nowhere."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

import regex

from treadle.knowledge.checks.evidence import Result

_STANDARDS = "ISO|IEC|IEEE|RFC|PEP|SHA|AES|RSA|UTF|ECMA|FIPS|CP|FY|GPT"
_USUAL = (
    r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b",
    rf"\b(?<![0-9A-Fa-f]{{4}}-)(?!(?:{_STANDARDS})-)[A-Z]{{2,10}}(?:-[A-Z]{{1,10}})?"
    r"-\d{3,20}(?:-\d{1,20}){0,3}\b",
    r"\b[a-z]{2,8}_(?![a-z]+\d+\b)(?=[A-Za-z]{0,40}\d)[A-Za-z0-9]{6,40}\b",
)
_SECONDS = 0.5  # for each pattern
_MATCHES, _LONGEST = 1_000, 200
MOST_IDS = 200


def cited_ids(answer: str, patterns: Sequence[str]) -> list[str]:
    """Blocks, and may raise TimeoutError. A pattern's group `id`, if it has one, is the id."""
    found: dict[str, None] = {}
    for pattern in patterns or _USUAL:
        matches = regex.finditer(pattern, answer, timeout=_SECONDS, concurrent=True)
        for match in islice(matches, _MATCHES):
            cited = (match.groupdict().get("id") or match[0]).strip()
            if 0 < len(cited) <= _LONGEST:
                found[cited] = None
    return list(found)


def unknown_ids(cited: Sequence[str], items: Iterable[Result]) -> tuple[str, ...]:
    """Blocks."""
    left = {each: (each.lower(), _as_a_whole(each.lower())) for each in cited}
    for item in items:
        text, asked = item.text.lower(), item.arguments.lower() if item.is_error else ""
        left = {
            each: (lower, whole)
            for each, (lower, whole) in left.items()
            if lower not in text or not whole.search(text) or whole.search(asked)
        }
    return tuple(left)


def _as_a_whole(cited: str) -> re.Pattern[str]:
    """ORD-104 is not in ORD-1042, but it is after the two characters of JSON's line break."""
    text = re.escape(cited)
    return re.compile(rf"{text}(?![a-z0-9])(?:(?<![a-z0-9]{text})|(?<=\\[nrt]{text}))")
