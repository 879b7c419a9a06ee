"""What watching a turn yields. Later releases may add kinds."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the client imports this module
    from treadle.client import Approval, Turn

__all__ = [
    "Asked",
    "Decided",
    "Ended",
    "Event",
    "Note",
    "Replied",
    "TextDelta",
    "TextReset",
    "ToolEnded",
    "ToolStarted",
]


@dataclass(frozen=True)
class Event:
    cursor: str = field(kw_only=True)  # to go on after this event, also from another process


@dataclass(frozen=True)
class TextDelta(Event):
    """More of the reply that the model is writing."""

    text: str


@dataclass(frozen=True)
class TextReset(Event):
    """The deltas since the last Replied are void, as the model starts again."""


@dataclass(frozen=True)
class Replied(Event):
    """The model has finished a reply, whose text came as deltas."""

    reasoning: str
    tool_calls: int


@dataclass(frozen=True)
class ToolStarted(Event):
    tool: str
    arguments_json: str  # as the model wrote them
    call_id: str


@dataclass(frozen=True)
class ToolEnded(Event):
    """Also of a call that never started."""

    tool: str
    outcome: str  # ok, error, invalid, denied, skipped, cancelled or unknown
    text: str
    call_id: str
    duration_ms: int


@dataclass(frozen=True)
class Asked(Event):
    approval: "Approval"


@dataclass(frozen=True)
class Decided(Event):
    approval: "Approval"


@dataclass(frozen=True)
class Note(Event):
    """Something that the server did, or `reconnecting`, which the client does."""

    kind: str
    text: str


@dataclass(frozen=True)
class Ended(Event):
    """The last event."""

    turn: "Turn"
