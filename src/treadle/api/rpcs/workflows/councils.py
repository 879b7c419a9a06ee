"""treadle.v1.CouncilService."""

from treadle._proto.treadle.v1 import councils_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.questions import require_usable
from treadle.runtime.engine import Engine
from treadle.teams.council.audience import Remark, interject
from treadle.teams.runs import Runs


class CouncilRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._runs = engine, Runs(engine)

    async def Interject(self, request: pb.InterjectRequest, call: Call) -> pb.InterjectResponse:
        require_usable(key := request.idempotency_key or call.idempotency_key)
        turn = await self._runs.find(call.owner, request.id)
        workflow, terms = await self._runs.workflow_of(turn), turn.question.run
        is_inline = terms and terms.inline
        for agent in workflow.members if workflow and is_inline else [turn.agent_id]:
            await agent_for(self._engine, call, agent)
        remark = Remark(request.text.strip(), " ".join(request.speaker.split()), key)
        number = await interject(turn, workflow.flow.type if workflow else "", remark)
        return pb.InterjectResponse(number=number)
