"""What the client takes and returns. Times are in seconds since 1970."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from treadle.connection import CallError
from treadle.core.checks import Checks

TurnState = Literal[
    "queued",
    "running",
    "waiting",
    "compensating",
    "completed",
    "failed",
    "cancelled",
    "interrupted",
]
Decision = Literal["approved", "denied", "answered", "done", "failed", "retry"]
Verdict = Literal[Decision, "expired", "closed"]


class TurnOptions(TypedDict, total=False):
    """None is the same as leaving one out."""

    agent: str | None
    session: str | None
    key: str | None
    on_busy: Literal["queue", "reject", "interrupt"] | None
    images: Sequence[bytes] | None
    context: Mapping[str, str] | None
    reset_context: bool | None
    max_rounds: int | None
    timeout_seconds: int | None


@dataclass(frozen=True, kw_only=True)
class Approval:
    """What a turn asks a person: whether a call may run, a question, or how a call ended."""

    id: str
    kind: Literal["call", "question", "outcome"]
    user: str
    session_id: str
    turn_id: str
    agent: str
    call_id: str
    tool: str
    arguments_json: str
    question: str
    asked_at: float
    expires_at: float | None
    verdict: Verdict | None  # None while it is open
    decided_by: str
    text: str  # the answer, the reason, or the call's result


@dataclass(frozen=True, kw_only=True)
class Turn:
    """A turn as it was when the server was asked."""

    id: str
    user: str
    session_id: str
    agent: str
    revision: str
    idempotency_key: str
    state: TurnState
    question: str
    text: str  # the answer, once it has completed
    is_incomplete: bool  # the model's last reply was cut short or blocked
    error: CallError | None  # once it has ended in any other way
    approvals: tuple[Approval, ...]  # the open ones
    created_at: float
    updated_at: float
    model_calls: int
    tool_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None  # None if the price of any of its calls is unknown
    crashes: int
    answer_checks: Checks | None  # once it has completed; not in a list of turns
