"""treadle.v1.RunService."""

from collections.abc import Iterator

from treadle._proto.treadle.v1 import runs_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import REPLY_BYTES, Call, fitted, page_of, page_size
from treadle.api.rpcs.questions import require_usable, traceparent_of
from treadle.api.rpcs.turn_events import turn_message
from treadle.api.rpcs.workflows.access import saved_for
from treadle.api.rpcs.workflows.run_graph import graph_of
from treadle.core.records import turn_id
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Turn
from treadle.store.turns import RunFilter
from treadle.teams.mermaid import mermaid
from treadle.teams.runs import Order, Runs, run_id_of

_LISTED_BYTES = 2_000


class RunRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._runs = engine, Runs(engine)

    async def StartRun(self, request: pb.StartRunRequest, call: Call) -> pb.StartRunResponse:
        key = request.idempotency_key or call.idempotency_key
        require_usable(key, timeout_seconds=request.timeout_seconds)
        order = Order(
            await saved_for(self._engine, call, request.workflow),
            variables=dict(request.variables),
            key=key,
            timeout_seconds=request.timeout_seconds or None,
            traceparent=traceparent_of(call),
        )
        return pb.StartRunResponse(run=self._described(await self._runs.start(call.owner, order)))

    async def RetryRun(self, request: pb.RetryRunRequest, call: Call) -> pb.RetryRunResponse:
        require_usable(key := request.idempotency_key or call.idempotency_key)
        earlier = await self._runs.find(call.owner, request.id)
        terms = earlier.question.run
        inline = await self._runs.workflow_of(earlier) if terms and terms.inline else None
        for agent in inline.members if inline else [earlier.agent_id]:
            await agent_for(self._engine, call, agent)
        return pb.RetryRunResponse(run=self._described(await self._runs.retry(earlier, key)))

    async def GetRun(self, request: pb.GetRunRequest, call: Call) -> pb.GetRunResponse:
        turn = await self._runs.find(call.owner, request.id)
        graph = await graph_of(self._engine.sessions, turn) if request.with_graph else ()
        return pb.GetRunResponse(run=self._described(turn), graph=graph)

    async def ListRuns(self, request: pb.ListRunsRequest, call: Call) -> pb.ListRunsResponse:
        limit, owner = (
            page_size(request.limit, request.offset),
            call.everyone_if(request.all_users, "operator"),
        )
        turns, total = await self._runs.page(
            owner, RunFilter(request.workflow), request.offset, limit
        )
        page = list(page_of(self._described(turn, _LISTED_BYTES) for turn in turns))
        following = request.offset + len(page)
        return pb.ListRunsResponse(runs=page, next_offset=following if following < total else 0)

    async def GetWorkflow(
        self, request: pb.GetWorkflowRequest, call: Call
    ) -> pb.GetWorkflowResponse:
        slot = self._engine.registry.find(await saved_for(self._engine, call, request.workflow))
        workflow = slot.live.definition.workflow if slot.live else None
        assert workflow is not None
        return pb.GetWorkflowResponse(
            name=slot.name,
            type=workflow.flow.type,
            agents=workflow.members,
            required_variables=workflow.required_variables,
            mermaid=fitted(mermaid(workflow)),
        )

    def _described(self, turn: Turn, text_bytes: int | None = None) -> pb.Run:
        steps, name = turn.progress.steps, self._engine.registry.name_of(turn.agent_id)
        metadata = steps.conclusion.result.get("metadata", {}) if steps.conclusion else {}
        return pb.Run(
            id=run_id_of(turn),
            user=turn.session.owner,
            workflow=steps.run.workflow if steps.run else name,
            type=steps.run.type if steps.run else "",
            turn=turn_message(turn, name, text_bytes),
            steps=() if text_bytes else _steps(turn),
            metadata={key: shorten(value, _LISTED_BYTES) for key, value in metadata.items()},
        )


def _steps(turn: Turn) -> Iterator[pb.RunStep]:
    steps = turn.progress.steps
    limit = max(REPLY_BYTES // 4 // max(len(steps.ended), 1), 200)
    for done in steps.ended.values():
        state = done.error.outcome.replace("interrupted", "failed") if done.error else "completed"
        yield pb.RunStep(
            name=done.step,
            agent=done.agent,
            state=state,
            turn_id=done.turn_id,
            text=fitted(done.error.error if done.error else done.text, limit),
            tokens=done.usage.total,
            cost_usd=None if done.unpriced else done.cost,
            duration_ms=done.duration_ms,
        )
    for step, begun in steps.open.items():
        number = turn.children[step].number if step in turn.children else 0
        state = "cancelled" if turn.progress.ended else "running"
        named = turn_id(begun.session, number) if number else ""
        yield pb.RunStep(name=step, agent=begun.agent, state=state, turn_id=named)
