"""Trace ids. They are derived, so a turn keeps its id across restarts and no index is needed."""

import hashlib
import re
from typing import NamedTuple

from treadle.core.records import SessionRecord

_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_TRACEPARENT = re.compile(  # only a later version than 00 may have more fields
    r"(?!ff|00.{54})[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)


class Parent(NamedTuple):
    """A caller's span, in the hex digits of W3C Trace Context."""

    trace_id: str
    span_id: str
    flags: str

    @property
    def header(self) -> str:
        return "-".join(("00", *self))


def parent_in(traceparent: str) -> Parent | None:
    found = _TRACEPARENT.fullmatch(traceparent)
    return Parent(found[1], found[2], found[3]) if found else None


def trace_id_of(session: SessionRecord, turn: int) -> str:
    """The two numbers, mixed with a check, then that check: samplers read the last 64 bits."""
    check = _hashed(repr((session.owner, session.id, session.created_at, turn)))
    return f"{(session.number << 32 | turn) ^ check:016x}{check:016x}"


def numbers_in(trace_id: str) -> tuple[int, int] | None:
    """Of the session and the turn, if it has the form of an id. It may still be nobody's."""
    if not _TRACE_ID.fullmatch(trace_id):
        return None
    return divmod(int(trace_id[:16], 16) ^ int(trace_id[16:], 16), 2**32)


def span_id_of(trace_id: str, seq: int) -> str:
    """Of the span that this entry opens. The turn's own has 0."""
    return f"{_hashed(f'{trace_id}/{seq}'):016x}"


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) or 1
