"""Graph memory, as one revision of an agent has it."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from treadle.context import tokens
from treadle.core.entries import Briefed
from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.core.tasks import in_daemon_thread
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.graph.briefing import memory_briefing, profile_briefing
from treadle.knowledge.graph.extraction import Extraction
from treadle.knowledge.graph.graph import Graph
from treadle.knowledge.graph.tool import GraphTool, origin_of
from treadle.knowledge.scene import Scene, Visit
from treadle.spec.graph import GraphMemorySpec
from treadle.store.graph.records import Scope
from treadle.tools.function import FunctionTool

if TYPE_CHECKING:
    from treadle.knowledge.graph.keeper import GraphKeeper


class GraphFaculty(Faculty):
    def __init__(self, keeper: "GraphKeeper", spec: GraphMemorySpec, window: int) -> None:
        self._keeper, self.spec, self._problem = keeper, spec, ""
        self.budget = spec.max_context_tokens or window * spec.context_budget_percent // 100
        self.works_after_turns = spec.enable_extraction
        tool = GraphTool(self._graph, self.budget)
        self.tools = [FunctionTool(tool.graph_memory, keeper.site.host.threads)]

    async def brief(self, scene: Scene, room: int) -> Briefed | None:
        graph, budget = self._graph(scene), min(self.budget, room)
        if self.spec.enable_extraction and not scene.is_trial:  # now, as a crash may come soon
            await graph.store.unread.add(graph.scope, origin_of(scene), scene.progress.turn)
        profile = None
        if self.spec.include_profile and (
            profile := await profile_briefing(graph, scene, budget // 2)
        ):
            budget -= await in_daemon_thread(partial(tokens.count, f"{profile.text}\n\n"))
        told = tuple(filter(None, (profile, await memory_briefing(graph, scene, budget))))
        return Briefed(told) if told else None

    async def after_turn(self, scene: Scene) -> None:
        if not (self.spec.enable_extraction and scene.progress.started):
            return
        calls = scene.progress.tools.executions
        if calls and self.spec.conversation_extraction_cadence > 1:
            await self._keeper.store.unread.count_calls(origin_of(scene), calls)
        await self.extract(scene, scene.session.number, is_forced=False)

    async def extract(self, visit: Visit, session: int, *, is_forced: bool) -> None:
        graph = self._graph(visit)
        try:
            async with self._keeper.extracting(graph.scope):
                if await Extraction(graph, visit, session).run(is_forced=is_forced):
                    self._problem = ""
        except TreadleError as error:
            log.warning("cannot extract memories", agent=visit.spec.name, why=error.loggable)
            self._problem = f"The last extraction of memories failed ({error.cause})."

    def problems(self) -> Sequence[str]:
        return [*filter(None, [self._problem]), *self._keeper.site.search.problems()]

    def _graph(self, visit: Visit) -> Graph:
        return self._keeper.graph(Scope(visit.owner, visit.agent_id), self.spec)
