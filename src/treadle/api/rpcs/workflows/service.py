"""Loom's five workflow RPCs."""

import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from treadle._proto.loom.v1 import workflow_pb2 as pb
from treadle._proto.loom.v1.workflow_result_pb2 import AgentResult
from treadle.api.rpcs.calls import REPLY_BYTES, Call, page_of, page_size
from treadle.api.rpcs.questions import require_usable, traceparent_of
from treadle.api.rpcs.turn_events import note_of
from treadle.api.rpcs.workflows.access import inline_for, saved_for
from treadle.api.rpcs.workflows.pattern import from_flow
from treadle.api.rpcs.workflows.result import agent_result, pattern_type, workflow_result
from treadle.core.entries import Asked, Entry, Stepped, Stepping
from treadle.core.errors import Code, TreadleError
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Heartbeat, Relayed, Turn
from treadle.spec.workflow import type_named
from treadle.store.turns import RunFilter
from treadle.teams.runs import Order, Runs, run_id_of

_OUTCOMES = {
    "running": ("",),
    "completed": ("completed",),
    "failed": ("failed", "interrupted"),
    "canceled": ("cancelled",),
}
_LISTED_BYTES = 8_000
_STREAMED_BYTES = 512 * 1024  # of the results in one event, as each repeats the earlier ones


class WorkflowRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._runs = engine, Runs(engine)

    async def ExecuteWorkflow(
        self, request: pb.ExecuteWorkflowRequest, call: Call
    ) -> pb.ExecuteWorkflowResponse:
        turn = await self._start(request, call)
        await turn.wait()
        call.note_unpriced(turn.progress.unpriced)
        turn.raise_if_failed()
        result = workflow_result(turn.progress)
        result.trace_id = await self._engine.runtime.trace_id(turn)
        return pb.ExecuteWorkflowResponse(execution_id=run_id_of(turn), result=result)

    async def StreamWorkflow(
        self, request: pb.ExecuteWorkflowRequest, call: Call
    ) -> AsyncGenerator[pb.WorkflowProgress, None]:
        turn, begun, ended = await self._start(request, call), 0, list[Stepped]()

        def event(message: str, agent: str = "", percent: int | None = None) -> pb.WorkflowProgress:
            run, limit = turn.progress.steps.run, _STREAMED_BYTES // max(len(ended), 1)
            expected = max(begun, len(run.cast) if run else 1, 1)
            return pb.WorkflowProgress(
                execution_id=run_id_of(turn),
                pattern_type=pattern_type(turn.progress),
                current_agent_id=agent,
                progress=10 + 80 * len(ended) // max(expected, len(ended))
                if percent is None
                else percent,
                message=shorten(message, 2_000),
                timestamp=int(time.time()),
                partial_results=(agent_result(each, limit) for each in ended),
            )

        yield event("Started", percent=0)
        async for seen in turn.watch(self._engine.spec.server.heartbeat_seconds):
            match seen:
                case Entry(body=Stepping() | Stepped() as step):
                    begun += isinstance(step, Stepping)
                    ended += [step] if isinstance(step, Stepped) else []
                    yield event(note_of(step)[1], step.agent)
                case Entry(body=Asked() as asked) | Relayed(asked=asked, decided=None):
                    yield event(f"Waiting for a person ({asked.id}): {asked.question}")
                case Heartbeat():
                    yield event("Still working")
        call.note_unpriced(turn.progress.unpriced)
        if (error := turn.error) and error.cause != "suspended":
            yield event(error.message, percent=0)
        turn.raise_if_failed()
        ended, result = [], workflow_result(turn.progress)
        last, about = event("Completed", percent=100), {**result.metadata, "merged_output": "true"}
        merged = AgentResult(
            agent_id=self._name_of(turn), output=result.merged_output, metadata=about
        )
        last.partial_results.extend([*result.agent_results, merged])
        yield last

    async def ListWorkflows(
        self, request: pb.ListWorkflowsRequest, call: Call
    ) -> pb.ListWorkflowsResponse:
        summaries = (
            pb.WorkflowSummary(
                name=slot.name,
                description=shorten(definition.shown.description, 2_000),
                type=str(definition.workflow.flow.tree["type"]) if definition.workflow else "",
            )
            for slot in self._engine.registry.listed()
            if slot.live and call.caller.may_use(slot.name)
            if (definition := slot.live.definition).is_workflow
        )
        return pb.ListWorkflowsResponse(workflows=page_of(summaries))

    async def GetWorkflowExecution(
        self, request: pb.GetWorkflowExecutionRequest, call: Call
    ) -> pb.WorkflowExecution:
        turn = await self._runs.find(call.owner, request.execution_id)
        execution = _execution(turn, REPLY_BYTES // 2)
        execution.result.trace_id = await self._engine.runtime.trace_id(turn)
        if workflow := await self._runs.workflow_of(turn):
            pattern = from_flow(workflow.flow)
            if 0 < pattern.ByteSize() < REPLY_BYTES // 3:
                execution.pattern.CopyFrom(pattern)
        return execution

    async def ListWorkflowExecutions(
        self, request: pb.ListWorkflowExecutionsRequest, call: Call
    ) -> pb.ListWorkflowExecutionsResponse:
        status, token = request.status_filter.lower().replace("ll", "l"), request.page_token or "0"
        if status not in ("", *_OUTCOMES):
            message = f"status_filter is one of: {', '.join(_OUTCOMES)}."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        if not (token.isascii() and token.isdecimal() and len(token) < 10):
            raise TreadleError(Code.INVALID_ARGUMENT, "page_token is not one that a reply gave.")
        wanted = RunFilter("", type_named(request.pattern_type_filter), _OUTCOMES.get(status, ()))
        offset, limit = int(token), page_size(request.page_size, 0)
        turns, total = await self._runs.page(call.owner, wanted, offset, limit)
        page = list(page_of(_execution(turn, _LISTED_BYTES) for turn in turns))
        following = offset + len(page)
        return pb.ListWorkflowExecutionsResponse(
            executions=page,
            next_page_token=str(following) if following < total else "",
            total_count=total,
        )

    async def _start(self, request: pb.ExecuteWorkflowRequest, call: Call) -> Turn:
        if request.registry_id:
            call.warn("registry_id has no effect")
        require_usable(call.idempotency_key, timeout_seconds=request.timeout_seconds)
        shared = request.pattern.workflow_id
        order = Order(
            variables=dict(request.variables),
            key=call.idempotency_key,
            session=shared and call.session(f"workflow:{shared}").id,
            keeps_sessions=bool(shared),
            timeout_seconds=request.timeout_seconds or None,
            traceparent=traceparent_of(call),
        )
        if request.pattern.WhichOneof("pattern"):
            order = replace(order, inline=await inline_for(self._engine, call, request.pattern))
        else:
            order = replace(
                order, agent_id=await saved_for(self._engine, call, request.workflow_ref)
            )
        turn = await self._runs.start(call.owner, order)
        call.facts["execution_id"] = run_id_of(turn)
        return turn

    def _name_of(self, turn: Turn) -> str:
        return self._engine.registry.name_of(turn.agent_id)


def _execution(turn: Turn, size: int) -> pb.WorkflowExecution:
    progress = turn.progress
    outcome = progress.ended.outcome if progress.ended else ""
    return pb.WorkflowExecution(
        id=run_id_of(turn),
        status=next(status for status, outcomes in _OUTCOMES.items() if outcome in outcomes),
        result=workflow_result(progress, size),
        started_at=int(progress.began_at),
        completed_at=int(progress.updated_at) if progress.ended else 0,
        error=shorten(progress.ended.error, 2_000) if progress.ended else "",
    )
