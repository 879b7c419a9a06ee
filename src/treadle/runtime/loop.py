"""The turn loop."""

from collections.abc import Sequence
from functools import partial
from typing import assert_never

from msgspec import Struct

from treadle.core.entries import Ended
from treadle.core.model import ToolCall
from treadle.runtime.briefing import brief
from treadle.runtime.building.agent import Agent
from treadle.runtime.replying import Replier
from treadle.runtime.reviewing import review
from treadle.runtime.scenes import scene_of_turn
from treadle.runtime.services import Services
from treadle.runtime.session import Session
from treadle.runtime.steps import CallModel, Record, Review, RunTools, next_step
from treadle.runtime.tooling.retrieval import Retrieval
from treadle.runtime.tooling.tool_call import Workshop
from treadle.runtime.tooling.tool_calls import ToolRunner
from treadle.runtime.turn import Turn
from treadle.runtime.weighing import page_size, result_limit


class TurnLoop(Struct, frozen=True):
    session: Session
    turn: Turn
    agent: Agent
    services: Services

    async def run(self) -> Ended:
        if self.agent.faculties or self.session.conversation.skills:
            await brief(self.services, self.session, self.turn, self.agent)
        while True:
            match step := next_step(self.turn.progress, self.agent.spec.config):
                case Ended():
                    return step
                case CallModel(with_tools):
                    await self._call_model(with_tools)
                case RunTools(calls):
                    await self._run_tools(calls)
                case Review():
                    await review(self.services, self.session, self.turn, self.agent)
                case Record(bodies):
                    await self.session.append(self.turn, *bodies)
                case _:
                    assert_never(step)

    async def _call_model(self, with_tools: bool) -> None:
        session, turn, services = self.session, self.turn, self.services

        async def reply(agent: Agent) -> None:
            turn.has_fallen_back |= agent is not self.agent
            await Replier(session, turn, agent, services).reply(with_tools)

        await services.models.first_that_works(
            # What a fallback answers says nothing of the model that is on trial.
            (self.agent, *(() if turn.is_trial else self.agent.fallbacks)),
            lambda agent: agent.model,
            reply,
            turn,
        )

    async def _run_tools(self, calls: Sequence[ToolCall]) -> None:
        session, agent, services = self.session, self.agent, self.services
        limit = await result_limit(session, agent, len(calls))
        assert session.record is not None
        ranker = scene_of_turn(services, session, self.turn, agent)
        retrieval = Retrieval(
            services.store,
            services.tables,
            session.record,
            self.turn.progress.question_seq,
            page_size(agent, limit),
            partial(services.search.find, ranker=ranker if agent.spec.memory.rerank else None),
        )
        readers, (_, off) = retrieval.tools(), agent.kit.under(session.conversation.skills)
        tools = {
            **{name: tool for name, tool in agent.kit.tools.items() if name not in off},
            **{each.name: readers[each.name] for each in agent.kit.retrieval},
        }
        shop = Workshop(session, self.turn, agent, services, tools)
        await ToolRunner(shop, services.limits.tool_result_bytes, limit).run(calls)
