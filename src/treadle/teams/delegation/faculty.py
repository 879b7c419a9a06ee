"""The tools `task` and `manage_ephemeral_agents`."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Field

from treadle.core.entries import Spawned
from treadle.core.errors import TreadleError
from treadle.core.model import ToolSchema
from treadle.core.tool import Contract, ToolContext, ToolError
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.scene import scene_of
from treadle.runtime.building.kit import NO_TIMEOUT
from treadle.runtime.engine import Engine
from treadle.runtime.session import Session
from treadle.spec.delegation import DelegateSpec
from treadle.teams.delegation.handing import Handing
from treadle.teams.delegation.menu import Menu
from treadle.teams.delegation.roster import Roster
from treadle.teams.errands import live_turn
from treadle.tools.function import FunctionTool
from treadle.tools.threads import ToolThreads

MANAGE = "manage_ephemeral_agents"
_INSTEAD = {
    "preset": "there are no presets. Name an agent or a role in agent_id",
    "auto_subscribe": "a spawned agent hears no topics. Give it work with the task tool",
    "workflow_id": "a spawned agent belongs to this conversation, and to no workflow. Leave it out",
}


class _Described:
    """A tool whose description ends with a list, which may change while its agent lives."""

    aliases = ()
    contract = Contract(idempotent=True, timeout=NO_TIMEOUT)  # run again, it joins the same child

    def __init__(self, plain: FunctionTool, listing: Callable[[], str]) -> None:
        self._plain, self._listing, self.prepare = plain.schema, listing, plain.prepare

    @property
    def schema(self) -> ToolSchema:
        description = f"{self._plain.description}\n\n{self._listing()}".strip()
        return replace(self._plain, description=description)


class Delegation(Faculty):
    runs_in_trials = True

    def __init__(
        self,
        menu: Menu,
        engine: Callable[[], Engine | None],
        roster: Callable[[Session], Roster],
        threads: ToolThreads,
        *,
        may_spawn: bool,
    ) -> None:
        self._menu, self._engine, self._roster = menu, engine, roster
        tools = [_Described(FunctionTool(self.task, threads), lambda: menu.for_tasks(engine()))]
        if may_spawn:
            tools.append(_Described(FunctionTool(self.manage, threads, MANAGE), menu.for_spawning))
        self.tools = tools

    def problems(self) -> Sequence[str]:
        return self._menu.problems(engine) if (engine := self._engine()) else ()

    async def task(
        self, caller: ToolContext, agent: str, prompt: Annotated[str, Field(pattern=r"\S")]
    ) -> str:
        """Hand one piece of work to another agent, and get its answer.

        Calls in one reply run at the same time.

        Args:
            agent: Its name, or the sub_agent_id of one that you spawned.
            prompt: The work and all that it needs to know, as it cannot see this conversation.
        """
        async with self._handing(caller) as handing:
            if "#" in agent and (spawned := (await handing.read_roster()).spawned.get(agent)):
                return await handing.ask(self._menu.find(spawned.name), prompt, spawned)
            if isinstance(target := self._menu.find(agent), DelegateSpec):
                return await handing.ask(target, prompt)
            if target.trigger.type != "always":
                raise ToolError(f'"{agent}" is a role. Spawn it, and give its sub_agent_id here.')
            return await handing.ask(target, prompt, await handing.spawn(target, any_will_do=True))

    async def manage(
        self,
        caller: ToolContext,
        command: Literal["list", "spawn", "despawn"],
        agent_id: str = "",
        initial_message: str = "",
        sub_agent_id: str = "",
        reason: Annotated[str, Field(max_length=1_000)] = "",
        preset: str = "",
        workflow_id: str = "",
        auto_subscribe: tuple[str, ...] = (),
    ) -> dict[str, Any]:
        """Spawn an agent that remembers the tasks you give it, until you despawn it.

        Args:
            agent_id: For spawn: an agent or a role.
            initial_message: For spawn: its first task, whose answer you get.
            sub_agent_id: For despawn.
            reason: For despawn.
            preset: Leave it out.
            workflow_id: Leave it out.
            auto_subscribe: Leave it out.
        """
        given = {"preset": preset, "workflow_id": workflow_id, "auto_subscribe": auto_subscribe}
        if refused := [f"{name}: {_INSTEAD[name]}." for name in given if given[name]]:
            raise ToolError(f"invalid_arguments: {' '.join(refused)} Nothing was done.")
        async with self._handing(caller) as handing:
            if command == "spawn":
                return await self._spawn(handing, agent_id, initial_message)
            roster = await handing.read_roster()
            live = [each for each in roster.spawned.values() if each.id not in roster.despawned]
            if command == "list":
                return {"spawned": [_shown(each) for each in live]}
            if sub_agent_id not in roster.spawned:
                known = ", ".join(each.id for each in live) or "none"
                raise ToolError(
                    f'unknown_agent: "{sub_agent_id[:200]}". You have spawned: {known}.'
                )
            await roster.despawn(handing.turn, roster.spawned[sub_agent_id], reason)
            return {"sub_agent_id": sub_agent_id, "status": "despawned"}

    async def _spawn(self, handing: Handing, name: str, message: str) -> dict[str, Any]:
        spawned = await handing.spawn(target := self._menu.find(name))
        if not message.strip():
            return _shown(spawned)
        try:
            return _shown(spawned) | {"answer": await handing.ask(target, message, spawned)}
        except (ToolError, TreadleError) as error:
            why = error.message if isinstance(error, TreadleError) else error
            raise ToolError(f'{why}\nIt stays spawned, as "{spawned.id}".') from None

    @asynccontextmanager
    async def _handing(self, caller: ToolContext) -> AsyncIterator[Handing]:
        engine = self._engine()
        assert engine is not None
        try:
            session, turn = await live_turn(engine, scene_of(caller))
            yield Handing(engine, session, turn, caller, self._roster(session))
        except TreadleError as error:
            raise ToolError(f"task_failed: {error.message}") from None


def _shown(spawned: Spawned) -> dict[str, Any]:
    return {"sub_agent_id": spawned.id, "agent_id": spawned.name}
