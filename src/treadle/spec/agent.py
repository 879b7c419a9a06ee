"""Every key of an agent. The descriptions are the reference: docs and editors show them."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from treadle.spec.backend import BackendSpec
from treadle.spec.budget import BudgetSpec
from treadle.spec.cases import CaseSpec
from treadle.spec.checks import AnswerChecksSpec
from treadle.spec.delegation import DelegateSpec, EphemeralAgentSpec
from treadle.spec.documents import KnowledgeSpec
from treadle.spec.fields import (
    ANY_CASE,
    Count,
    FreeForm,
    NoEffect,
    Percent,
    Prose,
    Spec,
    ZeroIsUnset,
)
from treadle.spec.graph import GraphMemorySpec
from treadle.spec.llm import LlmSpec
from treadle.spec.observability import ObservabilitySpec
from treadle.spec.patterns import PatternsSpec
from treadle.spec.rollout import RolloutSpec
from treadle.spec.skills import SkillsSpec
from treadle.spec.tasks import TaskBoardSpec
from treadle.spec.tools import ToolsSpec

_ONE_STORE = NoEffect("every agent uses the server's one store")
_MAX_NAME = 200


class BatchSizesSpec(Spec):
    normal: Count | None = Field(None, description="The fewest messages that a fold takes.")
    warning: Count | None = Field(None, description="The same, past the warning threshold.")
    critical: Count | None = Field(None, description="The same, past the critical threshold.")


class CompressionSpec(Spec):
    workload_profile: Annotated[
        Literal["balanced", "data_intensive", "conversational"], ANY_CASE
    ] = Field("balanced", description="Or `data_intensive` or `conversational`.")
    critical_threshold_percent: Percent = Field(90, description="Where relief starts.")
    warning_threshold_percent: Percent = Field(60, description="Where relief stops.")
    protected_turns: int = Field(16, ge=0, description="Recent turns, which relief takes last.")
    min_l1_messages: Count | None = Field(None, description="Recent messages, protected likewise.")
    max_l1_messages: Count | None = Field(None, description="Fold when more messages are in view.")
    batch_sizes: BatchSizesSpec = BatchSizesSpec()
    timeout_seconds: Count = Field(120, description="For each call that writes a summary.")


class MemorySpec(Spec):
    type: Annotated[Literal["memory", "sqlite", "postgres"] | None, ANY_CASE, _ONE_STORE] = None
    path: Annotated[str, _ONE_STORE] = ""
    dsn: Annotated[str, _ONE_STORE] = ""
    timestamps: bool | None = Field(
        None, description="Show the time of each user message. Default: yes, but not to `local`."
    )
    max_history: Count | None = Field(None, description="Fold when more turns are in view.")
    max_tool_results: Count | None = Field(None, description="Evict all results but this many.")
    shared_memory_threshold_bytes: int | None = Field(
        None, lt=2**31, description="A larger result is shown as a stub. Default: 16,384."
    )
    keep_whole: tuple[str, ...] = Field((), description="Tools exempt from that threshold.")
    memory_compression: CompressionSpec = CompressionSpec()
    rerank: bool = Field(False, description="`classifier_llm` orders what `recall` finds.")
    graph_memory: GraphMemorySpec | None = Field(None, description="Memory across sessions.")
    task_board: TaskBoardSpec | None = Field(None, description="Tasks that outlast a session.")


class ConfigSpec(Spec):
    max_turns: Count = Field(25, description="Model calls in one turn, before the wrap-up.")
    max_tool_executions: Count = Field(50, description="Tool calls in one turn.")
    max_iterations: Count = Field(10, description="Tool calls in one model reply.")
    timeout_seconds: Count = Field(300, description="How long a turn may take.")
    allow_code_execution: bool = Field(False, description="For `shell_execute` and `run_python`.")
    allowed_domains: tuple[str, ...] = Field(
        (), description="The hosts that network tools may reach. Default: any public one."
    )
    output_token_cb_threshold: Annotated[int, ZeroIsUnset()] = Field(
        8, gt=-(2**31), lt=2**31, description="Cut-off tool calls in a row that fail the turn."
    )
    enable_self_healing: bool = Field(True, description="Withdraw a tool that keeps failing.")
    enable_self_correction: bool = Field(True, description="Circuit breakers and reminders.")
    enable_tracing: bool = Field(True, description="If false, no span of this agent is exported.")
    patterns: PatternsSpec | None = Field(None, description="Patterns, chosen for each message.")
    skills: SkillsSpec | None = Field(None, description="Skills. `spec.skills` is the same.")


class AgentSpec(Spec):
    name: str = Field(description="What clients call the agent. Usually `metadata.name`.")
    description: Annotated[str, Prose()] = Field("", description="Shown in lists of agents.")
    metadata: Annotated[dict[str, str], Prose()] = Field(
        {}, description="Labels, shown by GetAgent."
    )
    system_prompt: Annotated[str, Prose()] = Field("", description="The agent's instructions.")
    system_prompt_file: str = Field(
        "", description="A text file in the project folder, put before `system_prompt`."
    )
    rom: str = Field(
        "auto",
        description="`none`, `teradata`, or a file in `roms/`. For `local` the default is `none`.",
    )
    llm: LlmSpec = Field(LlmSpec(), description="The model that answers.")
    compressor_llm: LlmSpec | None = Field(
        None, description="Writes the summaries, with the keys of `llm`. Default: `llm`."
    )
    judge_llm: LlmSpec | None = Field(None, description="Judges answers, likewise.")
    orchestrator_llm: LlmSpec | None = Field(
        None, description="Plans tasks, and merges a workflow's answers."
    )
    classifier_llm: LlmSpec | None = Field(
        None, description="Picks skills and patterns, and reranks, likewise."
    )
    active_provider: Annotated[str, ANY_CASE] = Field(
        "", description="The pool entry that answers, in place of `llm.provider`."
    )
    allowed_providers: tuple[Annotated[str, ANY_CASE], ...] = Field(
        (), description="The pool entries and providers that callers may choose. Default: all."
    )
    retry: Annotated[FreeForm | None, NoEffect("retries are set in llm.rate_limit")] = None
    budget: BudgetSpec = Field(BudgetSpec(), description="What the agent may spend.")
    tools: ToolsSpec = Field(ToolsSpec(), description="What the model may call.")
    memory: MemorySpec = Field(MemorySpec(), description="How the conversation is kept in view.")
    config: ConfigSpec = Field(ConfigSpec(), description="Limits. `behavior` is the same.")
    backend: BackendSpec | None = Field(None, description="A database or an API, as tools.")
    backend_path: str = Field("", description="The same, from a file of `kind: Backend`.")
    patterns_dir: str = Field("", description="A folder of the project. Default: `patterns`.")
    knowledge: KnowledgeSpec | None = Field(None, description="Documents that it can search.")
    answer_checks: AnswerChecksSpec = Field(
        AnswerChecksSpec(), description="How its answers are checked."
    )
    checks: tuple[CaseSpec, ...] = Field(
        (), max_length=500, description="Cases that a revision must pass before it goes live."
    )
    rollout: RolloutSpec | None = Field(None, description="A canary for each new revision.")
    ephemeral_agents: tuple[EphemeralAgentSpec, ...] = Field(
        (), description="Agents that it may spawn."
    )
    delegates: tuple[DelegateSpec, ...] = Field(
        (), description="Agents that `task` can hand work to."
    )
    observability: ObservabilitySpec = Field(ObservabilitySpec(), description="What is exported.")

    @property
    def pattern_folder(self) -> str:
        """Empty unless the file names one."""
        return self.patterns_dir or self.metadata.get("patterns_dir", "")

    @field_validator("name")
    @classmethod
    def _usable_name(cls, name: str) -> str:
        name = name.strip()
        if not (0 < len(name) <= _MAX_NAME and name.isprintable()):
            raise ValueError(f"must be one line of 1 to {_MAX_NAME} printable characters")
        return name
