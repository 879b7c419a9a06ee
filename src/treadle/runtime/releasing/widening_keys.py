"""What a change of each key of an agent means. A test fails while a key has no class here."""

from collections.abc import Mapping
from enum import Enum, auto

from treadle.spec import agent, backend, delegation, llm, policy, tools
from treadle.spec.budget import AllowanceSpec, BudgetSpec
from treadle.spec.checks import AnswerChecksSpec
from treadle.spec.documents import DocumentFolderSpec, KnowledgeSpec
from treadle.spec.fields import Spec
from treadle.spec.graph import GraphMemorySpec
from treadle.spec.mcp import McpToolsSpec
from treadle.spec.observability import ObservabilitySpec
from treadle.spec.patterns import PatternsSpec
from treadle.spec.rollout import RolloutSpec
from treadle.spec.skills import SkillsSpec
from treadle.spec.tasks import TaskBoardSpec
from treadle.spec.workspace import FolderSpec


class Wider(Enum):
    """When a key lets its agent do, reach or spend more."""

    NEVER = auto()
    APART = auto()  # a function of widening.py or widening_tools.py looks at it, or at its effect
    INSIDE = auto()  # a block, or a list of blocks, whose own keys say
    PRESENT = auto()  # likewise, and the block switches something on
    HIGHER = auto()  # or no longer set
    LOWER = auto()
    ON = auto()
    OFF = auto()
    LOSING = auto()  # an item of a list
    ONLY = auto()  # a list that stands for everything when it is empty
    SET = auto()  # to anything new
    CHANGED = auto()  # as it cannot be told which way


def _keys(**names: str) -> dict[str, Wider]:
    return {key: Wider[when.upper()] for when, keys in names.items() for key in keys.split()}


_MODEL = _keys(
    never="temperature top_p top_k stop_sequences output_schema tool_calls reserved_output_tokens",
    changed="provider model reasoning_effort cache max_context_tokens price",
    higher="max_tokens timeout_seconds",
    inside="rate_limit",
)
_LIMITS = "max_turns max_tool_executions max_iterations timeout_seconds"

# Keys that have no effect need no class.
KEYS: Mapping[type[Spec], Mapping[str, Wider]] = {
    agent.AgentSpec: _keys(
        never="name description system_prompt rom patterns_dir",
        apart="metadata backend backend_path checks rollout",
        set="system_prompt_file",
        changed="active_provider",
        only="allowed_providers",
        inside="llm compressor_llm judge_llm orchestrator_llm classifier_llm budget tools memory "
        "config knowledge answer_checks ephemeral_agents delegates observability",
    ),
    agent.ConfigSpec: _keys(
        higher=_LIMITS,
        changed="output_token_cb_threshold",
        on="allow_code_execution enable_tracing",
        off="enable_self_healing enable_self_correction",
        apart="allowed_domains",
        present="patterns",
        inside="skills",
    ),
    agent.MemorySpec: _keys(
        never="timestamps max_history max_tool_results shared_memory_threshold_bytes keep_whole "
        "memory_compression",
        on="rerank",
        present="graph_memory",
        inside="task_board",
    ),
    llm.LlmSpec: _MODEL | _keys(apart="fallback"),
    llm.RateLimitSpec: _keys(
        never="retry_backoff_ms max_wait_seconds breaker_failures breaker_seconds "
        "queue_timeout_seconds",
        higher="max_retries requests_per_second burst_capacity tokens_per_minute",
        lower="min_delay_ms",
        on="disabled",
    ),
    BudgetSpec: _keys(inside="turn session agent_per_day user_per_day"),
    AllowanceSpec: _keys(higher="tokens dollars"),
    tools.ToolsSpec: _keys(
        never="minimal none",
        apart="builtin custom contracts hide hooks permissions",
        inside="mcp folders",
        changed="require_first",
    ),
    tools.ContractSpec: _keys(
        never="sequential lazy",
        on="read_only idempotent",
        off="requires_approval hidden",
        higher="timeout max_cost",
        lower="cost",
        changed="retries output_schema compensate on_unknown",
    ),
    policy.PermissionsSpec: _keys(
        losing="disabled_tools",
        off="require_approval",
        apart="allowed_tools yolo default_action timeout_seconds",
    ),
    McpToolsSpec: _keys(never="lazy required", apart="server", only="tools", losing="exclude"),
    FolderSpec: _keys(apart="path", on="writable"),
    backend.BackendSpec: _keys(never="name description", apart="type config config_file"),
    backend.BackendConfig: _keys(
        never="max_idle_connections retry_delay_seconds connection_timeout_seconds",
        apart="dsn driver base_url endpoint files mcp",
        on="allow_writes",
        off="enable_ssl",
        higher="max_rows max_bytes max_connections query_timeout_seconds timeout_seconds "
        "max_retries memory_bytes",
        changed="schema_discovery tool_generation health_check ssl_cert_path views vector_search "
        "auth auth_type auth_token_env api_key_env headers retry_policy",
    ),
    KnowledgeSpec: _keys(
        never="passage_characters overlap_characters limit min_score",
        inside="folders",
        on="rerank",
        changed="index",
    ),
    DocumentFolderSpec: _keys(never="metadata", apart="path", only="include", losing="exclude"),
    GraphMemorySpec: _keys(
        never="max_entities_per_extraction extraction_timeout_seconds extraction_window_messages "
        "context_budget_percent max_context_tokens decay_rate boost_amount default_salience "
        "min_salience_threshold max_recall_candidates",
        on="enabled enable_extraction include_profile",
        lower="extraction_cadence conversation_extraction_cadence",
    ),
    TaskBoardSpec: _keys(
        never="default_strategy context_budget_tokens",
        apart="enabled",
        on="auto_decompose",
        higher="max_depth",
        changed="default_board_id",
    ),
    PatternsSpec: _keys(
        never="min_confidence max_patterns_per_turn enable_tracking",
        on="enabled use_llm_classifier",
    ),
    SkillsSpec: _keys(
        never="max_concurrent_skills min_auto_confidence context_budget_percent tasks_enabled "
        "router_max_candidates router_cache_ttl_seconds",
        apart="enabled bindings enabled_skills disabled_skills skills_dir",
        on="router_enabled",
        set="router_model_override skill_task_board_id",
    ),
    AnswerChecksSpec: _keys(
        never="judge_timeout_seconds judge_figures",
        off="claims ids plan",
        higher="tolerance",
        changed="judge id_patterns criteria",
    ),
    delegation.DelegateSpec: _keys(
        never="description", apart="agent", only="tools", higher="max_turns timeout_seconds"
    ),
    delegation.EphemeralAgentSpec: _keys(
        never="trigger", apart="role", inside="template", higher="max_spawns cost_limit_usd"
    ),
    delegation.TemplateSpec: _keys(
        never="name description system_prompt rom",
        inside="llm config behavior",
        changed="active_provider",
        apart="tools",
    ),
    delegation.TemplateLimitsSpec: _keys(changed=_LIMITS),  # unset, they are its agent's
    RolloutSpec: _keys(
        higher="share max_error_rate max_cost max_latency_seconds max_cost_ratio max_latency_ratio",
        lower="min_turns min_seconds",
    ),
    ObservabilitySpec: _keys(never="tags", on="export_traces export_metrics"),
}

# For the blocks of a list: the key that tells them apart, and what a new one grants.
ITEMS: Mapping[type[Spec], tuple[str, str]] = {
    McpToolsSpec: ("server", "New MCP server"),
    FolderSpec: ("path", "New folder"),
    DocumentFolderSpec: ("path", "New folder of documents"),
    delegation.DelegateSpec: ("agent", "New delegate"),
    delegation.EphemeralAgentSpec: ("role", "New role to spawn"),
}
