"""What an agent with a task board has: the tool, a summary in each turn, and skills' tasks."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import WithJsonSchema

from treadle.core.entries import Briefed, Briefing
from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import ToolContext, ToolError
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.scene import Scene, scene_of
from treadle.knowledge.tasks import templates
from treadle.knowledge.tasks.actions import Action, Actions
from treadle.knowledge.tasks.planning import PLANNING_SECONDS, Goal, plan
from treadle.knowledge.tasks.wording import Overview, listing, overview
from treadle.spec.agent import AgentSpec
from treadle.spec.skills import TaskTemplateSpec
from treadle.spec.tasks import Strategy, TaskBoardSpec
from treadle.store.tasks.editing import Editing
from treadle.store.tasks.records import STATUSES, Status
from treadle.store.tasks.store import TaskStore
from treadle.tools.function import FunctionTool, tool
from treadle.tools.threads import ToolThreads

_SHORTEST_GOAL = 60  # in bytes, for auto_decompose
# What is checked is more lenient than what the model is shown, which is paid in every request.
_Text = Annotated[str | None, WithJsonSchema({"type": "string"})]
_LIST = WithJsonSchema({"type": "array", "items": {"type": "string"}})
_Status = Annotated[
    Status | Literal[""] | None, WithJsonSchema({"type": "string", "enum": list(STATUSES)})
]
_Strategy = Annotated[
    Strategy | Literal[""] | None,
    WithJsonSchema({"type": "string", "enum": ["backward", "forward", "parallel"]}),
]


def board_keys(agent: AgentSpec) -> TaskBoardSpec:
    return agent.memory.task_board or TaskBoardSpec()


def home_of(agent: AgentSpec) -> str:
    return board_keys(agent).default_board_id or agent.name


class TaskBoard(Faculty):
    rom = (
        "Keep work of several steps on your task board, which outlasts this conversation. Claim a "
        "ready task before you work on it, note what you find, and close it when it is done."
    )

    def __init__(
        self, agent: AgentSpec, store: Callable[[], TaskStore], threads: ToolThreads
    ) -> None:
        self._spec, self._home, self._store = board_keys(agent), home_of(agent), store
        function = FunctionTool(self.task_board, threads)
        for argument in function.schema.parameters["properties"].values():
            argument.pop("default", None)
        self.tools = (function,)

    @tool(idempotent=True, sequential=True, timeout=PLANNING_SECONDS + 30)
    async def task_board(
        self,
        caller: ToolContext,
        action: Action,
        task_id: _Text = None,
        goal: _Text = None,
        context: _Text = None,
        strategy: _Strategy = None,
        title: _Text = None,
        description: _Text = None,
        objective: _Text = None,
        approach: _Text = None,
        notes: _Text = None,
        reason: _Text = None,
        status: _Status = None,
        priority: _Text = None,
        category: _Text = None,
        estimated_effort: _Text = None,
        tags: Annotated[list[str] | None, _LIST] = None,
        parent_id: _Text = None,
        depends_on: Annotated[list[str] | str | None, _LIST] = None,
        query: _Text = None,
        board_id: _Text = None,
    ) -> str:
        """Plan and track tasks, which have ids such as t12.

        decompose(goal or parent_id): a model plans tasks. create(title). ready: what can start.
        claim(task_id). update(task_id): adds notes, changes fields; status open releases it.
        close(task_id, reason). add_dep(task_id, depends_on): it waits for those. list(query or
        status). show(task_id). board: a summary. Priorities: critical, high, medium, low, backlog.
        """
        given = {name: value for name, value in locals().items() if value}
        del given["self"], given["caller"], given["action"]
        key = f"call:{caller.idempotency_key}"
        actions = Actions(self._store(), self._spec, self._home, scene_of(caller), key, given)
        try:
            return await actions.run(action)
        except TreadleError as error:
            raise ToolError(error.message) from None

    async def brief(self, scene: Scene, room: int) -> Briefed | None:
        seen = await self._look(scene)
        may_plan = self._spec.auto_decompose and not scene.is_trial
        if may_plan and not seen.has_work and await self._plan_message(scene):
            seen = await self._look(scene)
        earlier = scene.conversation.briefings("tasks")
        if seen.is_empty and not earlier:
            return None
        budget = min(self._spec.context_budget_tokens, room)
        text = await in_daemon_thread(lambda: seen.text(budget))
        if not text or (earlier and earlier[-1].text == text):
            return None
        return Briefed((Briefing("tasks", text),))

    async def add_template(
        self, scene: Scene, skill: str, template: TaskTemplateSpec, board_id: str
    ) -> str:
        """Once for each session and skill, unless `cancel_template` cancelled some of its tasks.

        Empty if there are no steps. Raises TreadleError at a limit.
        """
        agent, depth, board = scene.spec.name, self._spec.max_depth, board_id or self._home
        if not (steps := templates.steps_of(template, skill, agent, may_nest=depth > 1)):
            return ""

        def add(editing: Editing) -> str:
            key = templates.key_of(skill)
            tasks = editing.once(scene.session.number, key, lambda: editing.add(board, steps))
            heading = f'Its tasks, on the board "{board}":\n'
            return heading + listing(editing, tasks) if tasks else ""

        return await self._store().write(scene.owner, add, agent)

    async def cancel_template(self, scene: Scene, skill: str) -> None:
        """Cancels the unfinished tasks that `add_template` made in this session."""
        session, agent = scene.session.number, scene.spec.name
        await self._store().write(scene.owner, lambda e: templates.cancel(e, session, skill), agent)

    async def _look(self, scene: Scene) -> Overview:
        agent, session = scene.spec.name, scene.session.number
        return await self._store().read(
            scene.owner, lambda reading: overview(reading, self._home, agent, session)
        )

    async def _plan_message(self, scene: Scene) -> bool:
        """Whether tasks were made. The turn goes on without them if planning fails."""
        spec, store, message = self._spec, self._store(), scene.question.text
        if len(message.encode()) < _SHORTEST_GOAL:
            return False
        goal = Goal(message, self._home, spec.strategy, spec.max_depth, may_be_simple=True)
        try:
            if not (planned := await plan(store, scene, goal)).steps:
                return False
            await store.write(scene.owner, planned.add, scene.spec.name)
        except TreadleError as error:
            log.warning("auto_decompose made no plan", agent=scene.spec.name, cause=error.cause)
            return False
        return True
