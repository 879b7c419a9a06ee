"""Finding JSON in what a model wrote."""

import json
import re
from collections.abc import Iterator
from typing import TypeVar

import msgspec

T = TypeVar("T")
_FENCED = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL | re.IGNORECASE)
_START = re.compile(r"[{\[]")
_STARTS_TRIED = 20


def object_in(text: str, form: type[T]) -> T:
    """The first whole object. Raises msgspec.DecodeError if there is none, or it does not fit."""
    found = next((each for each in values_in(text) if each.startswith("{")), "")
    return msgspec.json.decode(found, type=form, strict=False)


def values_in(text: str) -> Iterator[str]:
    """The whole text, fenced blocks, then objects and lists. Never a piece of a broken one."""
    for candidate in (text.strip(), *(block.strip() for block in _FENCED.findall(text))):
        if _reach(candidate, 0) == (len(candidate), True):
            yield candidate
    end = 0
    for _ in range(_STARTS_TRIED):
        if not (found := _START.search(text, end)):
            return
        end, is_whole = _reach(text, found.start())
        if is_whole:
            yield text[found.start() : end]


def _reach(text: str, start: int) -> tuple[int, bool]:
    """How far it reads as JSON from there, and whether that is a whole value."""
    try:
        return json.JSONDecoder(parse_constant=int).raw_decode(text, start)[1], True  # NaN fails
    except json.JSONDecodeError as error:
        return len(text) if error.msg.startswith("Unterminated") else error.pos, False
    except (ValueError, RecursionError):
        return len(text), False
