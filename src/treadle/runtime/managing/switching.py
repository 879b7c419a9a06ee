"""Changing the model of one session."""

from msgspec import Struct

from treadle.core.entries import ModelRole, Switched
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey
from treadle.core.tasks import in_daemon_thread
from treadle.providers.model import Model
from treadle.registry.registry import Registry
from treadle.runtime.building.cast import Cast, Choice
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.managing.sessions import Sessions
from treadle.runtime.session import NO_TURN

_MAX_NAME = 300


class Switching(Struct, frozen=True):
    sessions: Sessions
    registry: Registry[Deployment]

    async def switch(
        self, key: SessionKey, agent: str, role: ModelRole, choice: Choice
    ) -> tuple[Model, Model]:
        """Returns the model before and after. The agent's own model ends an earlier switch."""
        async with self.sessions.using(key) as (session, record):
            agent_id, built = await self.registry.ready(agent or record.agent_id, key)
            deployment, cast, switches = built.agent, built.agent.cast, session.switches(agent_id)
            model = await usable(cast, role, choice)
            if model.is_human and role != "agent":
                raise TreadleError(Code.INVALID_ARGUMENT, "A person does no side jobs.")
            others = {each: to for each, to in switches.items() if each != role}
            is_own = await in_daemon_thread(lambda: cast.is_own(role, model, others))
            before = await deployment.current(switches)
            # Building it shows whether the prompt and the tools fit the new window.
            after = await (
                deployment.current(others)
                if is_own
                else deployment.switched({**others, role: choice})
            )
            await session.append(
                NO_TURN, Switched(agent_id, role, *(("", "") if is_own else choice))
            )
            return before.roles[role][0], after.roles[role][0]


async def usable(cast: Cast, role: ModelRole, choice: Choice) -> Model:
    """Raises TreadleError unless a caller may choose it, and the server can call it."""
    if not all(len(name) <= _MAX_NAME and name.isprintable() for name in choice):
        message = f"A provider's or a model's name is one line of at most {_MAX_NAME} characters."
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    model = await in_daemon_thread(lambda: cast.chosen(role, choice))
    if model.problem:
        raise TreadleError(Code.FAILED_PRECONDITION, f"Cannot use {model.label}: {model.problem}")
    return model
