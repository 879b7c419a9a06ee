"""From protobuf messages to the client's values."""

from dataclasses import fields
from typing import Any, TypeVar

from google.protobuf.message import Message

from treadle import events
from treadle._proto.treadle.v1 import approvals_pb2, turns_pb2
from treadle.client.values import Approval, Turn
from treadle.connection import CallError
from treadle.core.checks import CheckedClaim, Checks, Judgement, PlanReport, PlanStep

T = TypeVar("T")


def turn_of(message: turns_pb2.Turn) -> Turn:
    has_error = message.HasField("error")
    return _filled(
        Turn,
        message,
        state=_word(turns_pb2.TurnState.Name(message.state)),
        text=message.answer,
        cost_usd=message.cost_usd if message.HasField("cost_usd") else None,
        error=_filled(CallError, message.error, turn_id=message.id, key="", retry_after=0)
        if has_error
        else None,
        approvals=tuple(map(approval_of, message.approvals)),
        answer_checks=_checks_of(message.answer_checks)
        if message.HasField("answer_checks")
        else None,
    )


def _checks_of(message: turns_pb2.AnswerChecks) -> Checks:
    plan = message.plan
    steps = tuple(_filled(PlanStep, step, tools=tuple(step.tools)) for step in plan.steps)
    return Checks(
        ran=tuple(message.ran),
        claims=tuple(_filled(CheckedClaim, claim) for claim in message.claims),
        unknown_ids=tuple(message.unknown_ids),
        plan=PlanReport(plan.title, steps, tuple(plan.unplanned_tools)) if steps else None,
        judge=_filled(Judgement, message.judge) if message.HasField("judge") else None,
        gaps=tuple(message.gaps),
    )


def approval_of(message: approvals_pb2.Approval) -> Approval:
    return _filled(
        Approval,
        message,
        kind=_word(approvals_pb2.ApprovalKind.Name(message.kind)),
        expires_at=message.expires_at or None,
        verdict=_word(approvals_pb2.Verdict.Name(message.verdict)) if message.verdict else None,
    )


def event_of(response: turns_pb2.WatchTurnResponse) -> events.Event | None:
    """None for a heartbeat, and for what a newer server adds."""
    cursor = response.cursor
    match response.WhichOneof("event"):
        case "text_delta":
            return events.TextDelta(response.text_delta, cursor=cursor)
        case "text_reset":
            return events.TextReset(cursor=cursor)
        case "reply":
            return _filled(events.Replied, response.reply, cursor=cursor)
        case "tool_started":
            return _filled(events.ToolStarted, response.tool_started, cursor=cursor)
        case "tool_ended":
            return _filled(events.ToolEnded, response.tool_ended, cursor=cursor)
        case "asked":
            return events.Asked(approval_of(response.asked), cursor=cursor)
        case "decided":
            return events.Decided(approval_of(response.decided), cursor=cursor)
        case "note":
            return _filled(events.Note, response.note, cursor=cursor)
        case "ended":
            return events.Ended(turn_of(response.ended), cursor=cursor)
    return None


def _filled(kind: type[T], message: Message, /, **given: Any) -> T:
    """Each field that is not given comes from the message's field of the same name."""
    names = (field.name for field in fields(kind))  # type: ignore[arg-type]
    return kind(**{name: getattr(message, name) for name in names if name not in given}, **given)


def _word(constant: str) -> str:
    return constant.rpartition("_")[2].lower()
