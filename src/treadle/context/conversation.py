"""A session's entries, reduced to what is in view and which turns are open."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from treadle.context.render import render, render_l2, with_text
from treadle.context.tokens import Weight
from treadle.core.entries import (
    Briefed,
    Briefing,
    Ended,
    Entry,
    Evicted,
    Folded,
    Pinned,
    Queued,
    Reply,
    Reset,
    Started,
    ToolResult,
    Topic,
)
from treadle.core.model import IMAGE_TOKENS, Message
from treadle.core.progress import Progress

_MESSAGE_TOKENS, _CALL_TOKENS = 4, 8  # what chat templates put around each


@dataclass(slots=True)
class Item:
    """A message in view."""

    seq: int
    turn: int
    message: Message
    tool: str = ""  # whose result it is
    stubbed: Literal["", "too_large", "evicted"] = ""
    found: tuple[str, ...] = ()  # by tool_search
    briefings: tuple[Briefing, ...] = ()
    weight: Weight = field(init=False)

    def __post_init__(self) -> None:
        message = self.message
        calls = (text for call in message.calls for text in (call.id, call.name, call.arguments))
        overhead = _MESSAGE_TOKENS + _CALL_TOKENS * len(message.calls)
        overhead += IMAGE_TOKENS * len(message.images)
        self.weight = Weight(message.text, message.call_id, *calls, overhead=overhead)

    def as_stub(self, stub: str) -> "Item":
        return replace(self, message=with_text(self.message, stub), stubbed="evicted")


class Measured(NamedTuple):
    """What a provider said that a request took, while the view still starts with that request."""

    frame: str
    tokens: int
    items: int
    size: int


class Conversation:
    """Pure. The entries from `restore_from` on give the same view as all of them do."""

    def __init__(self) -> None:
        self.items: list[Item] = []  # L1
        self.fold: Folded | None = None  # the latest, which holds the summary
        self.pins: dict[int, str] = {}
        self.skills: dict[str, str] = {}  # the active ones, as they were shown, oldest first
        self.l2, self.l2_weight = "", Weight()
        self.hides_anything = False
        self.size = 0  # in bytes
        self.image_bytes = 0
        self.found: tuple[str, ...] = ()  # deferred tools that results in view name, oldest first
        self.measured: Measured | None = None
        self.open_turns: dict[int, Progress] = {}
        self.last_seq = self.reset_seq = 0
        self._l2_seq: int | None = None  # from where replaying gives the summary and the pins
        self.rewritten_seq = 0
        self._last_frame, self._intact_from = "", 0
        self._awaited: dict[str, Item | None] = {}  # the last reply's calls, in the model's order
        self._held: list[Item] = []  # until those calls have their results

    @property
    def restore_from(self) -> int:
        first = self.items[0].seq if self.items else self.last_seq + 1
        return min(first, self._l2_seq or first, *self.open_turns)

    @property
    def version(self) -> int:
        """Of the summary."""
        return self.fold.version if self.fold else 0

    @property
    def has_replies(self) -> bool:
        """Since its start, or the last reset."""
        return bool(self.fold) or any(item.message.role == "assistant" for item in self.items)

    @property
    def live(self) -> Progress | None:
        for progress in self.open_turns.values():
            if progress.started:
                return progress
        return None

    def messages(self, stubs: Mapping[int, str] | None = None) -> list[Message]:
        """With `stubs`, as they would be after that eviction."""
        return [item.message for item in (_evicted(self.items, stubs) if stubs else self.items)]

    def intact_from(self, frame: str) -> int:
        """The first item whose prefix is what it was, in a request that starts with `frame`."""
        return self._intact_from if frame == self._last_frame else len(self.items)

    def unanswered(self) -> list[Item]:
        """The messages that came after the model last spoke."""
        tail: list[Item] = []
        for item in reversed(self.items):
            if item.message.role == "assistant":
                break
            tail.append(item)
        return tail[::-1]

    def briefings(self, about: Topic) -> list[Briefing]:
        """Those in view, oldest first."""
        return _briefings(self.items, about)

    def apply(self, entry: Entry) -> None:
        self.last_seq = entry.seq
        self._track_turn(entry)
        match entry.body:
            case Reset():
                self.fold, self.pins, self._l2_seq, self.reset_seq = None, {}, None, entry.seq
                self.skills = {}
                self._rewrite([])
            case Evicted(stubs):
                self._rewrite(_evicted(self.items, stubs))
            case Folded(last=last, kept=kept) as fold:
                self.fold, self.pins, self._l2_seq = fold, fold.pins, entry.seq
                self.skills = fold.skills
                self._rewrite([item for item in self.items if item.seq > last or item.seq in kept])
            case Pinned(pins):
                self.pins, self._l2_seq = pins, self._l2_seq or entry.seq
                self._rewrite(self.items)
            case Briefed() as briefed:
                self.skills = with_skills_of(briefed, self.skills)
                self._append(entry)
            case _:
                self._append(entry)

    def _track_turn(self, entry: Entry) -> None:
        if isinstance(entry.body, Queued | Started) and entry.turn not in self.open_turns:
            self.open_turns[entry.turn] = Progress(entry.turn)
        if progress := self.open_turns.get(entry.turn):
            progress.apply(entry)
            if isinstance(entry.body, Ended):
                del self.open_turns[entry.turn]

    def _append(self, entry: Entry) -> None:
        body = entry.body
        if isinstance(body, Reply):
            self._awaited = dict.fromkeys(call.id for call in body.calls)
            self._last_frame, self._intact_from = body.frame, self.intact_from(body.frame)
            if body.usage.input and not body.usage.is_estimate and body.seen >= self.rewritten_seq:
                self.measured = Measured(body.frame, body.usage.input, len(self.items), self.size)
        if (message := render(entry)) is None:
            return
        is_stub = isinstance(body, Started | ToolResult) and bool(body.stub)
        tool, found = (body.name, body.found) if isinstance(body, ToolResult) else ("", ())
        ready = [Item(entry.seq, entry.turn, message, tool, "too_large" if is_stub else "", found)]
        if isinstance(body, ToolResult):
            self._awaited[body.call_id] = ready[0]
            if not all(self._awaited.values()):
                return
            ready = [*filter(None, self._awaited.values()), *self._held]
            self._awaited, self._held = {}, []
        elif isinstance(body, Briefed):
            ready[0].briefings = body.briefings
            if self._awaited:
                self._held += ready
                return
        self.items += ready
        for item in ready:
            self.size += item.weight.size
            self.hides_anything |= bool(item.stubbed)
            self.found += item.found
            self.image_bytes += _image_bytes(item)

    def _rewrite(self, items: list[Item]) -> None:
        """The only way in which a request stops being the start of the next."""
        whole = {item.seq for item in items if not item.stubbed}
        hidden_pins = [self.pins[seq] for seq in sorted(self.pins) if seq not in whole]
        shown = {each.text for each in _briefings([*items, *self._held], "skill")}
        hidden_skills = [text for text in self.skills.values() if text not in shown]
        if (l2 := render_l2(self.fold, hidden_pins, hidden_skills)) != self.l2:
            self.l2, self.l2_weight = l2, Weight(l2)
        self.items, self.measured, self.rewritten_seq = items, None, self.last_seq
        self._intact_from = len(items)
        self.size = self.l2_weight.size + sum(item.weight.size for item in items)
        self.found = tuple(name for item in items for name in item.found)
        self.image_bytes = sum(map(_image_bytes, items))
        self.hides_anything = self.fold is not None or len(whole) < len(items)


def with_skills_of(briefed: Briefed, active: Mapping[str, str]) -> dict[str, str]:
    added = {
        each.name: each.text for each in briefed.briefings if each.about == "skill" and each.name
    }
    return {name: text for name, text in active.items() if name not in briefed.dropped} | added


def _briefings(items: list[Item], about: Topic) -> list[Briefing]:
    whole = (each for item in items if not item.stubbed for each in item.briefings)
    return [each for each in whole if each.about == about]


def _image_bytes(item: Item) -> int:
    return sum(len(image.data) for image in item.message.images)


def _evicted(items: list[Item], stubs: Mapping[int, str]) -> list[Item]:
    return [item.as_stub(stubs[item.seq]) if item.seq in stubs else item for item in items]
