"""The keys of treadle.yaml."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.budget import BudgetSpec
from treadle.spec.embedding import EmbeddingSpec
from treadle.spec.fields import ANY_CASE, FreeForm, NoEffect, Spec
from treadle.spec.graph import GraphMemorySpec
from treadle.spec.limits import Limits
from treadle.spec.listener import ListenerSpec
from treadle.spec.llm import PoolEntrySpec, ServerLlmSpec
from treadle.spec.mcp import McpSpec
from treadle.spec.messaging import CommunicationSpec, SharedMemorySpec
from treadle.spec.observability import ServerObservabilitySpec
from treadle.spec.schedule import SchedulerSpec
from treadle.spec.storage import StorageSpec
from treadle.spec.tools import ServerToolsSpec
from treadle.spec.workspace import ArtifactsSpec

FILE_NAMES = ("treadle.yaml", "treadle.yml", "looms.yaml")
DATABASE = "storage.postgres.dsn"  # which --database sets
_UNUSED = NoEffect("Treadle has no such feature")


class LoggingSpec(Spec):
    level: Annotated[Literal["debug", "info", "warn", "warning", "error"], ANY_CASE] = Field(
        "info", description="The least severe events to log."
    )
    format: Annotated[Literal["text", "console", "json"], ANY_CASE] = Field(
        "text", description="`console` is the same as `text`."
    )
    file: str = Field("", description="Append to this file instead of standard error.")


class ServerSpec(Spec):
    server: ListenerSpec = ListenerSpec()
    llm: ServerLlmSpec = ServerLlmSpec()
    storage: StorageSpec = StorageSpec()
    logging: LoggingSpec = LoggingSpec()
    limits: Limits = Limits()
    providers: tuple[PoolEntrySpec, ...] = Field(
        (), description="The pool: each a `name`, and keys of `llm`."
    )
    active_provider: Annotated[str, ANY_CASE] = Field(
        "", description="The pool entry for agents that name no provider."
    )
    budget: BudgetSpec = Field(BudgetSpec(), description="Applies beside each agent's own.")
    mcp: McpSpec = Field(McpSpec(), repr=False)
    tools: ServerToolsSpec = ServerToolsSpec()
    observability: ServerObservabilitySpec = Field(ServerObservabilitySpec(), repr=False)
    scheduler: SchedulerSpec = SchedulerSpec()
    artifacts: ArtifactsSpec = ArtifactsSpec()
    shared_memory: SharedMemorySpec = SharedMemorySpec()
    communication: CommunicationSpec = CommunicationSpec()
    embedding: EmbeddingSpec = EmbeddingSpec()
    graph_memory: GraphMemorySpec | None = Field(
        None, description="For agents without a block of their own, with the same keys."
    )
    database: Annotated[FreeForm | None, NoEffect("there is one store, in --data")] = None
    agents: Annotated[FreeForm | None, NoEffect("agents are files in agents/")] = None
    prompts: Annotated[FreeForm | None, _UNUSED] = None
    learning: Annotated[FreeForm | None, _UNUSED] = None
    docker: Annotated[FreeForm | None, _UNUSED] = None
    tui: Annotated[FreeForm | None, _UNUSED] = None
