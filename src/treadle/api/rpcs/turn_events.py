"""A turn and its events as treadle.v1 messages, from a cursor on."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from treadle._proto.treadle.v1 import approvals_pb2
from treadle._proto.treadle.v1 import turns_pb2 as pb
from treadle.api.rpcs.approvals import approval_message
from treadle.api.rpcs.calls import REPLY_BYTES, fitted, page_of
from treadle.core.advice import advice_for
from treadle.core.entries import (
    Asked,
    Body,
    Briefed,
    Checked,
    Compensation,
    Decided,
    Entry,
    Failing,
    Judged,
    Notice,
    Queued,
    Reply,
    Resumed,
    Started,
    Stepped,
    Stepping,
    ToolResult,
    ToolStarted,
)
from treadle.core.errors import Code, TreadleError
from treadle.core.model import ToolCall, Waiting
from treadle.core.records import ApprovalRecord, turn_id
from treadle.core.text import clip_bytes
from treadle.runtime.turn import Draft, Event, Heartbeat, Relayed, Turn

_CURSOR = re.compile(r"(\d{1,10})\.(\d{1,10})\.([0-9a-f]{1,8})", re.ASCII)
_TEXT_BYTES = 256 * 1024
_APPROVALS_SHOWN, _APPROVALS_BYTES = 100, REPLY_BYTES // 3
_DELTA_CHARACTERS = 250_000


@dataclass(slots=True)
class Cursor:
    """Deltas are not stored, so it says what text its holder has: how much, and its checksum."""

    seq: int = 0
    length: int = 0
    checksum: int = 0

    @staticmethod
    def parse(text: str, turn: Turn) -> "Cursor":
        if not text:
            return Cursor()
        found = _CURSOR.fullmatch(text)
        if not found or int(found[1]) > turn.last_seq or 0 < int(found[1]) < turn.number:
            message = "The cursor is not of this turn. Leave it out to watch from the start."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        return Cursor(int(found[1]), int(found[2]), int(found[3], 16))

    def __str__(self) -> str:
        return f"{self.seq}.{self.length}.{self.checksum:x}"


class Teller:
    """Is shown every event of a turn, and tells what its watcher has not had."""

    def __init__(self, turn: Turn, agent: str, cursor: Cursor) -> None:
        self._turn, self._agent, self._cursor = turn, agent, cursor
        self._reached = 0
        self._calls: dict[str, ToolCall] = {}
        self._asked: dict[str, ApprovalRecord] = {}

    def tell(self, event: Event) -> Iterator[pb.WatchTurnResponse]:
        if isinstance(event, Entry):
            yield from self._stored(event)
        elif isinstance(event, Heartbeat):
            yield self._response(heartbeat=True)
        elif isinstance(event, Relayed):
            yield from self._relayed(event)
        elif self._reached < self._cursor.seq:
            pass
        elif isinstance(event, Draft):
            yield from self._text(event.text)
        elif isinstance(event, Waiting):
            yield self._response(note=pb.TurnNote(kind="waiting", text=event.reason))

    def finish(self, turn: pb.Turn) -> Iterator[pb.WatchTurnResponse]:
        yield from self._text("")
        yield self._response(ended=turn)

    def _relayed(self, event: Relayed) -> Iterator[pb.WatchTurnResponse]:
        """It is not in this turn's journal, so a watcher who comes back may be told again."""
        ledger, asked = event.turn.progress.tools, event.asked
        record = _approval(event.turn, asked, ledger.asked_at[asked.id])._replace(
            decided=event.decided
        )
        if self._reached >= self._cursor.seq:
            message = approval_message(record, _name_of(event.turn, self._agent))
            yield self._response(**{"decided" if event.decided else "asked": message})

    def _stored(self, entry: Entry) -> Iterator[pb.WatchTurnResponse]:
        self._reached, event, cursor = entry.seq, self._event(entry), self._cursor
        if entry.seq <= cursor.seq or not event:
            return
        if isinstance(entry.body, Reply):
            yield from self._text(entry.body.text)
            cursor.length = cursor.checksum = 0
        cursor.seq = entry.seq
        yield self._response(**event)

    def _text(self, text: str) -> Iterator[pb.WatchTurnResponse]:
        cursor = self._cursor
        had = text[: cursor.length]
        if len(had) < cursor.length or zlib.crc32(had.encode()) != cursor.checksum:
            cursor.length = cursor.checksum = 0
            yield self._response(text_reset=True)
        while delta := text[cursor.length : cursor.length + _DELTA_CHARACTERS]:
            cursor.length += len(delta)
            cursor.checksum = zlib.crc32(delta.encode(), cursor.checksum)
            yield self._response(text_delta=delta)

    def _event(self, entry: Entry) -> dict[str, Any]:
        match body := entry.body:
            case Reply():
                self._calls = {call.id: call for call in body.calls}
                reasoning = fitted(body.reasoning)
                return {"reply": pb.ModelReply(reasoning=reasoning, tool_calls=len(body.calls))}
            case ToolStarted(call_id):
                call = self._calls[call_id]
                tool, arguments = call.name[:200], fitted(call.arguments, _TEXT_BYTES)
                start = pb.ToolStart(call_id=call_id, tool=tool, arguments_json=arguments)
                return {"tool_started": start}
            case ToolResult():
                return {"tool_ended": _tool_end(body)}
            case Asked():
                self._asked[body.id] = _approval(self._turn, body, entry.at)
                return {"asked": approval_message(self._asked[body.id], self._agent)}
            case Decided():
                record = self._asked[body.id]._replace(decided=body)
                return {"decided": approval_message(record, self._agent)}
        kind, text = note_of(body)
        return {"note": pb.TurnNote(kind=kind, text=fitted(text, _TEXT_BYTES))} if kind else {}

    def _response(self, **event: Any) -> pb.WatchTurnResponse:
        return pb.WatchTurnResponse(cursor=str(self._cursor), **event)


def note_of(body: Body) -> tuple[str, str]:
    match body:
        case Queued():
            return "queued", "Waiting for the session's earlier turns"
        case Started():
            return "started", ""
        case Resumed():
            return "resumed", "Going on after a restart of the server"
        case Judged(rule=rule) if rule:
            return "judged", f"{body.tool}: {body.verdict}, by {rule}"
        case Notice():
            return body.purpose, body.text
        case Briefed(note=note) if note:
            return "briefed", note
        case Checked(checks) if report := str(checks):
            return "checked", report
        case Stepping():
            return "stepping", f"{body.step}: {body.agent} is at work"
        case Stepped(error=error):
            return "stepped", f"{body.step}: {body.agent} " + (
                f"failed: {error.error}" if error else "has answered"
            )
        case Failing():
            return "failing", body.ending.error
        case Compensation():
            return "compensation", f"{body.tool} for msg:{body.step}: {body.outcome or 'running'}"
    return "", ""


def turn_message(turn: Turn, agent: str, text_bytes: int | None = None) -> pb.Turn:
    progress, state, error = turn.progress, _state(turn), turn.error

    def shown(text: str) -> str:
        return clip_bytes(text, text_bytes) if text_bytes else fitted(text, REPLY_BYTES // 3)

    is_over = state >= pb.TURN_STATE_COMPLETED
    return pb.Turn(
        id=turn_id(turn.session.id, turn.number),
        user=turn.session.owner,
        session_id=turn.session.id,
        agent=agent,
        revision=progress.started.revision if progress.started else "",
        idempotency_key=turn.question.key,
        state=state,
        question=shown(turn.question.text),
        answer=shown(progress.answer) if state == pb.TURN_STATE_COMPLETED else "",
        error=_error(error) if error and is_over else None,
        approvals=() if is_over else _open_approvals(turn, agent),
        created_at=progress.began_at,
        updated_at=progress.updated_at,
        model_calls=progress.all_model_calls,
        tool_calls=progress.all_tool_calls,
        input_tokens=progress.usage.input,
        output_tokens=progress.usage.output,
        cost_usd=None if progress.unpriced else progress.cost,
        crashes=progress.crashes,
        is_incomplete=bool(progress.last_reply and progress.last_reply.stop != "end"),
        answer_checks=pb.AnswerChecks(**asdict(progress.checks))
        if progress.checks and not text_bytes
        else None,
    )


def _state(turn: Turn) -> pb.TurnState.ValueType:
    progress = turn.progress
    if progress.ended:
        return pb.TurnState.Value(f"TURN_STATE_{progress.ended.outcome.upper()}")
    if turn.failure and turn.failure.cause != "suspended":
        return pb.TURN_STATE_FAILED
    if progress.failing:
        return pb.TURN_STATE_COMPENSATING
    if any(each.progress.tools.undecided for each in (turn, *turn.descendants())):
        return pb.TURN_STATE_WAITING
    return pb.TURN_STATE_RUNNING if progress.started else pb.TURN_STATE_QUEUED


def _error(error: TreadleError) -> pb.TurnError:
    retryable, advice = advice_for(error.cause)
    message = fitted(error.message, _TEXT_BYTES)
    return pb.TurnError(
        code=error.code.name, cause=error.cause, message=message, retryable=retryable, advice=advice
    )


def _open_approvals(turn: Turn, agent: str) -> list[approvals_pb2.Approval]:
    """With those of the turns that it waits for, as far as they fit. ListApprovals has all."""
    messages = (
        approval_message(
            _approval(each, asked, each.progress.tools.asked_at[name]), _name_of(each, agent)
        )
        for each in (turn, *turn.descendants())
        for name, asked in each.progress.tools.undecided.items()
    )
    return list(page_of(islice(messages, _APPROVALS_SHOWN), _APPROVALS_BYTES))


def _name_of(turn: Turn, usual: str) -> str:
    return turn.agent.spec.name if turn.agent else usual


def _approval(turn: Turn, asked: Asked, at: float) -> ApprovalRecord:
    return ApprovalRecord(turn.session, turn.number, turn.agent_id, at, asked, None)


def _tool_end(result: ToolResult) -> pb.ToolEnd:
    return pb.ToolEnd(
        call_id=result.call_id,
        tool=result.name[:200],
        outcome=result.outcome,
        text=fitted(result.text, _TEXT_BYTES),
        duration_ms=result.duration_ms,
    )
