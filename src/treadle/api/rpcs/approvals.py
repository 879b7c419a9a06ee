"""The approval RPCs, Loom's and ours."""

import re
import zlib

from treadle._proto.loom.v1 import approval_pb2
from treadle._proto.treadle.v1 import approvals_pb2 as pb
from treadle.api.rpcs.calls import Call, fitted, page_of, page_size
from treadle.core.entries import AskKind, Decided, Verdict
from treadle.core.errors import Code, TreadleError
from treadle.core.records import ApprovalRecord, TurnRecord, turn_id
from treadle.runtime.engine import Engine
from treadle.runtime.tooling.approvals import VERDICTS

_KINDS = {
    "approval": pb.APPROVAL_KIND_CALL,
    "question": pb.APPROVAL_KIND_QUESTION,
    "unknown": pb.APPROVAL_KIND_OUTCOME,
}
WORDS: dict[str, Verdict] = {
    "approve": "approved",
    "deny": "denied",
    "done": "done",
    "failed": "failed",
    "retry": "retry",
}
_ANSWER = re.compile(r"\s*(\w+)\s*(?::(.*))?", re.DOTALL)
_TEXT_BYTES = 256 * 1024
_MOST_COUNTED = 100


class ApprovalRpcs:
    def __init__(self, engine: Engine) -> None:
        self._approvals, self._registry = engine.approvals, engine.registry
        self._runtime = engine.runtime

    async def ListApprovals(
        self, request: pb.ListApprovalsRequest, call: Call
    ) -> pb.ListApprovalsResponse:
        limit = page_size(request.limit, request.offset)
        records = await self._approvals.index.approvals(
            call.everyone_if(request.all_users, "approver"),
            [self._registry.id_of(name) for name in call.caller.agents],
            request.session_id,
            only_open=not request.include_decided,
            offset=request.offset,
            limit=limit + 1,
        )
        page = list(page_of(map(self._described, records[:limit])))
        more = request.offset + len(page) if len(page) < len(records) else 0
        return pb.ListApprovalsResponse(approvals=page, next_offset=more)

    async def CountApprovals(
        self, request: pb.CountApprovalsRequest, call: Call
    ) -> pb.CountApprovalsResponse:
        records = await self._approvals.index.approvals(
            call.everyone_if(True, "approver"),
            [self._registry.id_of(name) for name in call.caller.agents],
            "",
            only_open=True,
            offset=0,
            limit=_MOST_COUNTED,
        )
        ids = " ".join(each.asked.id for each in records)
        return pb.CountApprovalsResponse(open=len(records), version=f"{zlib.crc32(ids.encode()):x}")

    async def DecideApproval(
        self, request: pb.DecideApprovalRequest, call: Call
    ) -> pb.DecideApprovalResponse:
        record = await self._to_decide(call, request.id, of_anyone=request.all_users)
        fitting = (
            each for each in VERDICTS[record.asked.about] if _verdict(each) == request.verdict
        )
        decision = Decided(request.id, next(fitting, "closed"), call.caller.user, request.text)
        decided = await self._approvals.decide(record, decision)
        return pb.DecideApprovalResponse(approval=self._described(decided))

    async def AnswerClarificationQuestion(
        self, request: approval_pb2.AnswerClarificationRequest, call: Call
    ) -> approval_pb2.AnswerClarificationResponse:
        if not (request.question_id and request.answer.strip()):
            raise TreadleError(Code.INVALID_ARGUMENT, "Give both question_id and answer.")
        try:
            # On an open server everyone is an approver, and x-user-id says whose is meant.
            record = await self._to_decide(
                call, request.question_id, of_anyone=call.caller.via != "open"
            )
            if not await self._is_under(request.session_id, record):
                raise TreadleError(Code.NOT_FOUND, "That session has no such question.")
            verdict, text = _read(record.asked.about, request.answer)
            await self._approvals.decide(
                record, Decided(record.asked.id, verdict, call.caller.user, text)
            )
        except TreadleError as error:
            if error.code not in (Code.NOT_FOUND, Code.FAILED_PRECONDITION):
                raise
            call.facts["cause"] = error.code.value  # for the audit log, as the status is OK
            return approval_pb2.AnswerClarificationResponse(error=error.message)
        return approval_pb2.AnswerClarificationResponse(success=True, accepted=True)

    async def _to_decide(self, call: Call, name: str, *, of_anyone: bool) -> ApprovalRecord:
        """A caller answers what the agent asks them. All else would defeat the rule that asks."""
        agents = [self._registry.id_of(each) for each in call.caller.agents]
        record = await self._approvals.get(call.everyone_if(of_anyone, "approver"), name, agents)
        if not (record.asked.is_for_caller or call.caller.has("approver")):
            message = f"{name} needs the role approver, and this token's is {call.caller.role}."
            raise TreadleError(Code.PERMISSION_DENIED, message)
        return record

    async def _is_under(self, session_id: str, record: ApprovalRecord) -> bool:
        """A question is also put to those who watch the turn that handed its work down."""
        if session_id in ("", record.session.id):
            return True
        turn = await self._runtime.find(TurnRecord(record.session, record.turn))
        return bool(turn and any(each.session.id == session_id for each in turn.ancestors()))

    def _described(self, record: ApprovalRecord) -> pb.Approval:
        return approval_message(record, self._registry.name_of(record.agent_id))


def options_for(about: AskKind) -> list[str]:
    return [word for word in WORDS if WORDS[word] in VERDICTS[about] and about != "question"]


def approval_message(record: ApprovalRecord, agent: str) -> pb.Approval:
    asked, decided = record.asked, record.decided
    return pb.Approval(
        id=asked.id,
        kind=_KINDS[asked.about],
        user=record.session.owner,
        session_id=record.session.id,
        turn_id=turn_id(record.session.id, record.turn),
        agent=agent,
        call_id=asked.call_id,
        tool=asked.tool,
        arguments_json=fitted(asked.arguments, _TEXT_BYTES),
        question=fitted(asked.question, _TEXT_BYTES),
        asked_at=record.at,
        expires_at=asked.expires_at or 0,
        verdict=_verdict(decided.verdict) if decided else pb.VERDICT_UNSPECIFIED,
        decided_by=decided.by if decided else "",
        text=fitted(decided.text, _TEXT_BYTES) if decided else "",
    )


def _verdict(verdict: Verdict) -> pb.Verdict.ValueType:
    return pb.Verdict.Value(f"VERDICT_{verdict.upper()}")


def _read(about: AskKind, answer: str) -> tuple[Verdict, str]:
    if about == "question":
        return "answered", answer
    found, options = _ANSWER.fullmatch(answer), options_for(about)
    if not found or found[1].lower() not in options:
        message = f"Answer {' or '.join(options)}. A reason may follow, after a colon."
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    return WORDS[found[1].lower()], (found[2] or "").strip()
