"""Which graph a request means."""

from typing import NamedTuple

from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code, TreadleError
from treadle.knowledge.graph.faculty import GraphFaculty
from treadle.knowledge.graph.graph import Graph
from treadle.knowledge.graph.keeper import GraphKeeper
from treadle.runtime.engine import Engine
from treadle.spec.graph import GraphMemorySpec
from treadle.store.graph.records import Scope

_BUDGET_WHEN_OFF = 8_000


class Opened(NamedTuple):
    graph: Graph
    budget: int  # of a recall, in tokens


async def open_graph(
    engine: Engine, call: Call, agent: str, owner: str = "", *, to_add: bool = False
) -> Opened:
    """Users can still read and erase what an agent knows once it is stopped, or its block gone."""
    user, registry = call.user(owner), engine.registry
    slot = registry.find(await agent_for(engine, call, agent) or registry.serving("")[0])
    faculty = GraphFaculty.among(slot.live.agent.faculties) if slot.live else None
    if to_add and not faculty:
        message = f'The agent "{slot.name}" has no graph memory. Give it memory.graph_memory.'
        raise TreadleError(Code.FAILED_PRECONDITION, message)
    spec = faculty.spec if faculty else GraphMemorySpec()
    graph = engine.knowledge.keeper(GraphKeeper).graph(Scope(user, slot.id), spec)
    return Opened(graph, faculty.budget if faculty else _BUDGET_WHEN_OFF)
