"""Lending turns and models to an agent's faculties."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import Struct

from treadle.core.entries import FailedCall, Purpose, SideCall
from treadle.core.model import Finished, ModelRequest
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.scene import Scene, Visit
from treadle.providers.model import Model
from treadle.registry.compiler import Built
from treadle.registry.registry import Registry
from treadle.runtime.building.agent import Agent
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.models.model_calls import ModelCalls
from treadle.runtime.models.payer import Payer, in_session, outside_turns
from treadle.runtime.services import Services
from treadle.runtime.session import Session
from treadle.runtime.tooling.asking import Asker
from treadle.runtime.turn import Turn
from treadle.runtime.weighing import BRIEFING_SHARE, room_in_turn
from treadle.tools.policy import Policy


def scene_of_turn(services: Services, session: Session, turn: Turn, agent: Agent) -> Scene:
    return _scene(services, session, turn, agent, in_session("reply", session, agent, turn))


def scene_after_turn(services: Services, session: Session, turn: Turn, agent: Agent) -> Scene:
    """Its model calls are the session's, and no turn's."""
    usage, owner = services.store.usage, session.key.owner
    payer = outside_turns("reply", usage, owner, turn.agent_id, agent, session)
    return _scene(services, session, turn, agent, payer)


class Visits(Struct, frozen=True):
    """The way to an agent's faculties where there is no turn."""

    registry: Registry[Deployment]
    services: Services

    def faculties(self) -> Iterator[Faculty]:
        for slot in self.registry.listed():
            yield from slot.live.agent.faculties if slot.live else ()

    def visit(self, owner: str, agent: str) -> Visit:
        return self.visit_of(owner, *self.registry.serving(agent))

    def visit_of(
        self,
        owner: str,
        agent_id: str,
        built: Built[Deployment],
        on_cost: Callable[[float], None] = lambda _: None,
    ) -> Visit:
        latest, services = built.agent.latest, self.services
        payer = outside_turns("reply", services.store.usage, owner, agent_id, latest, None)

        async def record(call: SideCall | FailedCall) -> None:
            on_cost(call.cost or 0)
            await payer.record(call)

        call = partial(side_job, services.models, replace(payer, record=record))
        return Visit(owner, agent_id, latest.spec, latest.faculties, latest.roles, call)


def _scene(services: Services, session: Session, turn: Turn, agent: Agent, payer: Payer) -> Scene:
    async def approve(call_id: str, tool: str, arguments: Mapping[str, Any], question: str) -> bool:
        seconds = Policy(services.host.settings().spec.tools, agent.spec.tools).approval_seconds
        asker = Asker(session, turn, call_id, tool, arguments)
        return (await asker.ask("approval", question, seconds)).verdict == "approved"

    async def room() -> int:
        return int(max(await room_in_turn(session, agent), 0) * BRIEFING_SHARE)

    assert session.record is not None
    return Scene(
        session.key.owner,
        turn.agent_id,
        agent.spec,
        agent.faculties,
        agent.roles,
        partial(side_job, services.models, payer),
        session=session.record,
        conversation=session.conversation,
        progress=turn.progress,
        entries=partial(services.store.entries, session.record),
        approve=approve,
        room=room,
    )


async def side_job(
    models: ModelCalls,
    payer: Payer,
    purpose: Purpose,
    chain: Sequence[Model],
    request_for: Callable[[Model], ModelRequest],
) -> Finished:
    paying = replace(payer, purpose=purpose)
    answer = await models.first_that_works(
        chain,
        lambda model: model,
        lambda model: models.side_call(paying, model, request_for(model)),
    )
    return answer.finished
