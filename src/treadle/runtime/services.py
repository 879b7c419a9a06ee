"""What all turns share."""

from dataclasses import dataclass, field
from weakref import WeakSet

from treadle.knowledge.search import Search
from treadle.runtime.afterwork import Afterwork
from treadle.runtime.building.agent import Agent
from treadle.runtime.memory import Memory
from treadle.runtime.models.model_calls import ModelCalls
from treadle.spec.limits import Limits
from treadle.store.sessions import SessionStore
from treadle.store.tables import Tables
from treadle.tools.host import Host


@dataclass(frozen=True)
class Services:
    store: SessionStore
    models: ModelCalls
    memory: Memory
    tables: Tables
    limits: Limits
    host: Host
    search: Search
    afterwork: Afterwork
    without_tools: WeakSet[Agent] = field(default_factory=WeakSet)  # their models take none
