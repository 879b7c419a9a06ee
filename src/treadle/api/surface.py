"""What the listeners serve."""

from dataclasses import dataclass, field

from treadle.api.access.gate import Gate
from treadle.api.rpcs.access import AccessRpcs
from treadle.api.rpcs.admin import AdminRpcs
from treadle.api.rpcs.agents import AgentRpcs
from treadle.api.rpcs.approvals import ApprovalRpcs
from treadle.api.rpcs.artifacts import ArtifactRpcs
from treadle.api.rpcs.context import ContextRpcs
from treadle.api.rpcs.deployments import DeploymentRpcs
from treadle.api.rpcs.dispatch import Rpc, rpcs_of
from treadle.api.rpcs.documents import DocumentRpcs
from treadle.api.rpcs.graph.memories import MemoryRpcs
from treadle.api.rpcs.graph.service import GraphRpcs
from treadle.api.rpcs.mcp import McpRpcs
from treadle.api.rpcs.messaging import MessagingRpcs
from treadle.api.rpcs.models import ModelRpcs
from treadle.api.rpcs.patterns import PatternRpcs
from treadle.api.rpcs.schedules.service import ScheduleRpcs
from treadle.api.rpcs.sessions import SessionRpcs
from treadle.api.rpcs.shared_memory import SharedMemoryRpcs
from treadle.api.rpcs.skills import SkillRpcs
from treadle.api.rpcs.status.service import Addresses, StatusRpcs
from treadle.api.rpcs.store import StoreRpcs
from treadle.api.rpcs.tasks.service import TaskRpcs
from treadle.api.rpcs.tls import TlsRpcs
from treadle.api.rpcs.traces import TraceRpcs
from treadle.api.rpcs.turns import TurnRpcs
from treadle.api.rpcs.usage import UsageRpcs
from treadle.api.rpcs.weave import WeaveRpcs
from treadle.api.rpcs.workflows.councils import CouncilRpcs
from treadle.api.rpcs.workflows.runs import RunRpcs
from treadle.api.rpcs.workflows.service import WorkflowRpcs
from treadle.api.tls.certificates import Certificates
from treadle.runtime.engine import Engine


@dataclass
class Surface:
    engine: Engine
    gate: Gate
    tls: Certificates | None
    addresses: Addresses = field(default_factory=Addresses)  # filled in as the ports are bound
    is_draining: bool = False
    rpcs: dict[str, Rpc] = field(init=False)

    def __post_init__(self) -> None:
        engine = self.engine
        parts = (
            AccessRpcs(engine.database, self.gate.ring),
            AdminRpcs(engine),
            AgentRpcs(engine),
            ApprovalRpcs(engine),
            ArtifactRpcs(engine),
            ContextRpcs(engine),
            CouncilRpcs(engine),
            DeploymentRpcs(engine),
            DocumentRpcs(engine),
            GraphRpcs(engine),
            McpRpcs(engine),
            MemoryRpcs(engine),
            MessagingRpcs(engine),
            ModelRpcs(engine),
            PatternRpcs(engine),
            RunRpcs(engine),
            ScheduleRpcs(engine),
            SessionRpcs(engine),
            SharedMemoryRpcs(engine),
            SkillRpcs(engine),
            StatusRpcs(engine, self.addresses),
            StoreRpcs(engine),
            TaskRpcs(engine),
            TlsRpcs(self.tls),
            TraceRpcs(engine),
            TurnRpcs(engine),
            UsageRpcs(engine),
            WeaveRpcs(engine),
            WorkflowRpcs(engine),
        )
        self.rpcs = rpcs_of(parts, self.gate)
