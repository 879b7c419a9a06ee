"""Weave and StreamWeave."""

import string
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from urllib.parse import quote

from treadle._proto.loom.v1 import weave_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import REPLY_BYTES, Call, fitted
from treadle.api.rpcs.checks import checks_metadata, guardrails_checked
from treadle.api.rpcs.progress import Narrator, context_state, corrections, turn_cost
from treadle.api.rpcs.questions import checked, traceparent_of
from treadle.core.entries import Question
from treadle.core.errors import Code, TreadleError
from treadle.core.records import turn_id
from treadle.runtime.endings import CANCELLED
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Turn

_MAX_SECONDS_AHEAD = 300


class WeaveRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Weave(self, request: pb.WeaveRequest, call: Call) -> pb.WeaveResponse:
        turn = await self._submit(request, call, watched=False)
        with owned_by_call(turn):
            await turn.wait()
        _raise_for_outcome(turn, call)
        progress, found = turn.progress, checks_metadata(turn.progress)
        return pb.WeaveResponse(
            text=fitted(progress.answer, REPLY_BYTES // 2 if found else REPLY_BYTES),
            result=pb.ExecutionResult(backend_metadata=found) if found else None,
            session_id=turn.session.id,
            trace_id=await self._engine.runtime.trace_id(turn),
            agent_id=turn.agent_id,
            cost=turn_cost(progress),
            context_state=context_state(turn),
            corrections=(made := corrections(progress)),
            metadata=pb.ExecutionMetadata(
                pattern_name=next(iter(progress.patterns), ""),
                llm_calls=progress.all_model_calls,
                tool_executions=progress.all_tool_calls,
                correction_attempts=len(made),
                total_duration_ms=int((progress.updated_at - progress.began_at) * 1000),
                guardrails_checked=guardrails_checked(progress),
            ),
        )

    async def StreamWeave(
        self, request: pb.WeaveRequest, call: Call
    ) -> AsyncGenerator[pb.WeaveProgress, None]:
        turn = await self._submit(request, call, watched=True)
        narrator = Narrator(turn)
        with owned_by_call(turn):
            await turn.wait_until_stored()
            if turn.number:
                session_id = quote(turn.session.id, safe=string.punctuation.replace("%", ""))
                metadata = (
                    ("session-id", session_id),
                    ("turn-id", turn_id(session_id, turn.number)),
                    ("trace-id", await self._engine.runtime.trace_id(turn)),
                )
                await call.begin(metadata)
            async for event in turn.watch(self._engine.spec.server.heartbeat_seconds):
                for progress in narrator.tell(event):
                    yield progress
        try:
            _raise_for_outcome(turn, call)
        except TreadleError as error:
            if turn.number and error.cause != "suspended":
                yield narrator.failed(error)
            raise
        yield narrator.completed()

    async def _submit(self, request: pb.WeaveRequest, call: Call, *, watched: bool) -> Turn:
        if request.backend_config:
            call.warn("backend_config has no effect in this version")
        question = Question(
            request.query,
            dict(request.context) or None,
            self._occurred_at(request),
            request.reset_context,
            request.max_rounds or None,
            request.timeout_seconds or None,
            key=call.idempotency_key,
            traceparent=traceparent_of(call),
            pattern=request.force_pattern.strip(),
        )
        return await self._engine.runtime.submit(
            call.owner,
            request.session_id and call.session(request.session_id).id,
            await agent_for(self._engine, call, request.agent_id, request.session_id),
            checked(question, "query"),
            watched=watched,
        )

    def _occurred_at(self, request: pb.WeaveRequest) -> float | None:
        if not request.HasField("occurred_at"):
            return None
        if not self._engine.spec.server.allow_time_override:
            message = "occurred_at needs server.allow_time_override: true in the server's file."
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        try:
            request.occurred_at.ToDatetime()
        except (ValueError, OverflowError):
            raise TreadleError(Code.INVALID_ARGUMENT, "occurred_at is no valid time.") from None
        at = request.occurred_at.seconds + request.occurred_at.nanos / 1e9
        if at > time.time() + _MAX_SECONDS_AHEAD:
            raise TreadleError(Code.INVALID_ARGUMENT, "occurred_at is over 5 minutes ahead.")
        return at


@contextmanager
def owned_by_call(turn: Turn) -> Iterator[None]:
    """Unless it has a key, which makes it the server's."""
    try:
        yield
    finally:
        if not turn.question.key:
            turn.stop(CANCELLED)


def _raise_for_outcome(turn: Turn, call: Call) -> None:
    if turn.number:
        call.facts["session_id"] = turn.session.id
    call.note_unpriced(turn.progress.unpriced)
    turn.raise_if_failed()
    reply = turn.progress.last_reply
    if reply and reply.stop != "end":
        why = (
            "reached its length limit" if reply.stop == "length" else "was blocked by the provider"
        )
        call.warn(f"the answer {why}, and may be incomplete")
