"""Reading a stored text a page at a time. These may block on a large one."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec import Struct

from treadle.context import tokens
from treadle.core.text import clip_bytes, shorten
from treadle.core.tool import ToolError

_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])
_LINE = re.compile(r"[^\n]+\n?|\n")
_HEADER_TOKENS, _HEADER_BYTES = 40, 120
_AROUND_MATCH = 100
_STRETCH = 50_000  # characters; more than any part of a row
_LONGEST_MATCH = 6_000  # characters: the longest search, with every one escaped


class PageSize(Struct, frozen=True):
    tokens: int
    bytes: int
    part_bytes: int  # longer rows are split; the same for every call, so that offsets hold

    def take(self, parts: Iterable[str]) -> list[str]:
        """As many as fit beside a header, and at least one."""
        taken: list[str] = []
        room, space = self.tokens - _HEADER_TOKENS, self.bytes - _HEADER_BYTES
        for part in parts:
            room, space = room - tokens.count(part), space - tokens.size_of(part)
            if taken and min(room, space) < 0:
                break
            taken.append(part)
        return taken

    def clip(self, text: str) -> str:
        fitting = clip_bytes(text, self.bytes - _HEADER_BYTES)
        return tokens.fit(fitting, max(self.tokens - _HEADER_TOKENS, 16))


def shape_of(text: str) -> str:
    if (elements := _elements(text)) is None:
        lines = text.count("\n") + (not text.endswith("\n"))
        return f"{lines:,} line{'' if lines == 1 else 's'}"
    return f"a JSON array of {len(elements):,}"


def page(seq: int, text: str, offset: int, limit: int, size: PageSize) -> str:
    """Rows are the elements of a JSON array, else lines."""
    parts, total = [], 0
    for row in _rows(text):
        for part in _split(row, size.part_bytes):
            if offset <= total < offset + min(limit, size.bytes):
                parts.append(part)
            total += 1
    if offset >= max(total, 1):
        raise ToolError(f"invalid_offset: msg:{seq} has the rows 0 to {total - 1}.")
    taken = size.take(parts)
    end = offset + len(taken)
    more = f"More at offset {end}" if end < total else "The end"
    return f"[msg:{seq}, rows {offset} to {end - 1} of {total}. {more}.]\n{''.join(taken)}"


def search(seq: int, text: str, wanted: str, offset: int, limit: int, size: PageSize) -> str:
    """The text around each match from row `offset` on, in any case, under its row's number."""
    words = ("".join(map(_plain_or_escaped, word)) for word in wanted.split())
    pattern = re.compile(r"(?:\s|\\[nrt])++".join(words), re.IGNORECASE)
    hits: dict[int, str] = {}
    total = 0
    for number, row, at in _matches(text, pattern, size.part_bytes):
        if number >= offset:
            total += 1
            if len(hits) < min(limit, 500):
                around = row[max(at - _AROUND_MATCH, 0) : at + len(wanted) + _AROUND_MATCH]
                hits[number] = f"row {number}: {shorten(around, 500)}\n"
    taken = size.take(hits.values())
    more = f" More at offset {list(hits)[len(taken) - 1] + 1}." if len(taken) < total else ""
    return f"[msg:{seq}, {total} matching rows.{more}]\n{size.clip(''.join(taken))}"


def table(lines: Sequence[str], has_more: bool, size: PageSize) -> str:
    taken = [size.clip(line) for line in size.take(f"{line}\n" for line in lines)]
    is_whole = not has_more and sum(map(len, taken)) == sum(len(line) + 1 for line in lines)
    more = "" if is_whole else " There is more: select less, or use OFFSET."
    return f"[The columns, then {len(taken) - 1} rows.{more}]\n{''.join(taken)}"


def ranked(lines: Sequence[str], size: PageSize) -> str:
    taken = size.take(f"{line}\n" for line in lines)
    return f"[Best matches first. Use range for whole messages.]\n{size.clip(''.join(taken))}"


def transcript(messages: Mapping[int, str], last: int, size: PageSize) -> str:
    """`messages` ends with one more than can fit, unless the range ends there."""
    numbers, taken = list(messages), size.take(messages.values())
    text, notes = "".join(taken), []
    if len(taken) == 1 and len(clipped := size.clip(text)) < len(text):
        text = clipped
        notes.append(f"Cut short: query_tool_result has all of msg:{numbers[0]}.")
    if len(taken) < len(numbers):
        notes.append(f"More: msg:{numbers[len(taken)]}-{last}.")
    return f"[{' '.join(notes) or 'The whole range.'}]\n{text}"


def _plain_or_escaped(character: str) -> str:
    """A pattern for the character, also as JSON may write it."""
    cases = character, character.lower(), character.upper()
    forms = {character, *(json.dumps(case)[1:-1] for case in cases)}
    distinct = {form.lower(): form for form in sorted(forms)}
    return f"(?:{'|'.join(map(re.escape, distinct.values()))})"


def _matches(
    text: str, pattern: re.Pattern[str], part_bytes: int
) -> Iterator[tuple[int, str, int]]:
    """A stretch at a time, as no other thread runs while a pattern is being matched."""
    number = 0
    for row in _rows(text):
        end = clear = 0  # no match is left that starts before `clear`
        for part in _split(row, part_bytes):
            start, end = end, end + len(part)
            if clear < end:
                clear = start + _STRETCH
                if found := pattern.search(row, start, clear + _LONGEST_MATCH):
                    clear = min(found.start(), clear)
                    if clear < end:
                        yield number, row, clear
            number += 1


def _elements(text: str) -> list[msgspec.Raw] | None:
    try:
        return _ELEMENTS.decode(text) if text[:64].lstrip().startswith("[") else None
    except (msgspec.DecodeError, RecursionError):
        return None


def _rows(text: str) -> Iterator[str]:
    if elements := _elements(text):
        return (msgspec.json.format(element, indent=-1).decode() + "\n" for element in elements)
    return (line[0] for line in _LINE.finditer(text))


def _split(row: str, part_bytes: int) -> Iterator[str]:
    start = 0
    while start < len(row):
        part = row[start : start + part_bytes]
        yield (part := part if part.isascii() else clip_bytes(part, part_bytes))
        start += len(part)
