"""What one turn's tool calls came to, read from its entries."""

from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.core.entries import (
    Asked,
    AskKind,
    Compensation,
    Decided,
    Entry,
    Judged,
    Reply,
    ToolResult,
    ToolStarted,
)
from treadle.core.model import ToolCall
from treadle.core.tool import identity_of

_KEPT_CHARACTERS = 1_000_000


class Step(NamedTuple):
    """A call that ran to its end."""

    seq: int
    reply_seq: int
    call: ToolCall
    result: str  # empty if it is huge


@dataclass(slots=True)
class Streak:
    """A tool's failures since it last worked.

    Those of one reply count once, as the model made them all before it saw the first.
    """

    _replies: dict[int, set[int]] = field(default_factory=dict)  # by a hash of call and error

    @property
    def failures(self) -> int:
        return len(set().union(*self._replies.values()))

    @property
    def identical(self) -> int:
        """The most that had the same arguments and the same error."""
        return max(map(len, self._replies.values()))

    def add(self, reply_seq: int, call: ToolCall, error: str) -> None:
        self._replies.setdefault(hash((identity_of(call), error[:1000])), set()).add(reply_seq)


@dataclass(slots=True)
class Ledger:
    # Of the last reply:
    reply_seq: int = 0
    calls: dict[str, ToolCall] = field(default_factory=dict)
    begun: set[str] = field(default_factory=set)
    answered: set[str] = field(default_factory=set)
    asks: dict[tuple[str, AskKind], Asked] = field(default_factory=dict)
    # Of the whole turn:
    executions: int = 0
    tried: set[str] = field(default_factory=set)  # tools that ran, or were refused by policy
    rules: set[str] = field(default_factory=set)  # of policy, that applied
    undecided: dict[str, Asked] = field(default_factory=dict)
    asked_at: dict[str, float] = field(default_factory=dict)
    decisions: dict[str, Decided] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    compensations: dict[int, Compensation] = field(default_factory=dict)
    streaks: dict[str, Streak] = field(default_factory=dict)
    spent: dict[str, float] = field(default_factory=dict)

    @property
    def open_calls(self) -> list[ToolCall]:
        return [call for call in self.calls.values() if call.id not in self.answered]

    @property
    def only_waits(self) -> bool:
        """For people, while no tool runs."""
        return bool(self.undecided) and not self.running

    @property
    def running(self) -> set[str]:
        """The ids of the calls that have begun, and wait for no person."""
        return self.begun - self.answered - {asked.call_id for asked in self.undecided.values()}

    def apply(self, entry: Entry) -> None:
        match body := entry.body:
            case Reply():
                self.reply_seq, self.calls = entry.seq, {call.id: call for call in body.calls}
                self.begun, self.answered, self.asks = set(), set(), {}
            case ToolStarted(call_id):
                self.executions += call_id not in self.begun
                self.begun.add(call_id)
                self.asks.pop((call_id, "unknown"), None)  # which was about an earlier try
            case ToolResult():
                self._settle(entry.seq, body)
            case Judged(rule=rule) if rule:
                self.rules.add(rule)
            case Asked():
                self.asks[body.call_id, body.about] = self.undecided[body.id] = body
                self.asked_at[body.id] = entry.at
            case Decided():
                self.decisions[body.id] = body
                self.undecided.pop(body.id, None)
            case Compensation():
                self.compensations[body.step] = body

    def _settle(self, seq: int, result: ToolResult) -> None:
        self.answered.add(result.call_id)
        name, call = result.name, self.calls.get(result.call_id)
        if result.cost:
            self.spent[name] = self.spent.get(name, 0) + result.cost
        if call is None or not (call.id in self.begun or result.outcome == "denied"):
            return  # it was skipped, or its twin ran
        if result.outcome != "skipped":
            self.tried.add(name)
        if result.outcome in ("ok", "invalid"):
            kept = result.text if len(result.text) <= _KEPT_CHARACTERS else ""
            self.steps.append(
                Step(seq, self.reply_seq, call, kept if result.outcome == "ok" else "")
            )
        if result.outcome == "ok":
            self.streaks.pop(name, None)
        else:
            self.streaks.setdefault(name, Streak()).add(self.reply_seq, call, result.text)
