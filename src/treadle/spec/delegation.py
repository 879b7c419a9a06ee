"""The keys that let an agent hand work to others."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from treadle.spec.fields import (
    ANY_CASE,
    Count,
    FreeForm,
    NoEffect,
    Prose,
    Share,
    Spec,
    ZeroIsUnset,
)
from treadle.spec.llm import LlmSpec
from treadle.spec.tools import CustomToolSpec

Trigger = Literal[
    "consensus_not_reached",
    "confidence_below",
    "tie_detected",
    "escalation_requested",
    "always",
    "custom",
]
_PARENTS = NoEffect("a template has that of its agent")
_NOT_HAD = NoEffect("a template has none of its own")
_Name = Annotated[str, Field(min_length=1, max_length=200)]
_LIMITS = {"max_turns", "max_tool_executions", "max_iterations", "timeout_seconds"}


class DelegateSpec(Spec):
    agent: _Name = Field(description="An agent or a workflow. The name alone will do for an item.")
    description: Annotated[str, Prose()] = Field(
        "", description="What the model is told of it. Default: that agent's own."
    )
    tools: tuple[str, ...] | None = Field(
        None, description="The only ones of its tools that it has, by name or `glob*`."
    )
    max_turns: Count | None = Field(None, description="Model calls for one task.")
    timeout_seconds: Count | None = Field(
        None, description="For one task, without its waits for people."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"agent": value} if isinstance(value, str) else value


class SpawnTriggerSpec(Spec):
    type: Annotated[Trigger | None, ANY_CASE] = Field(
        None, description="When the model is told to spawn it. With `always` it need not."
    )
    threshold: Annotated[Share | None, ZeroIsUnset()] = Field(
        None, description="The agreement or the confidence that is too little."
    )
    condition: Annotated[str, Prose()] = Field(
        "", description="The occasion in words, which the model judges."
    )


class TemplateMcpSpec(Spec):
    server: str = Field(description="One of the agent's MCP servers.")
    tools: tuple[str, ...] = Field((), description="Names or `glob*`s. Default: all that it has.")


class TemplateToolsSpec(Spec):
    builtin: tuple[str, ...] = Field(
        (), description="Any of the agent's, by name or `glob*`. `tools: [a, b]` is the same."
    )
    custom: tuple[CustomToolSpec, ...] = Field((), description="Of the agent's Python functions.")
    mcp: tuple[TemplateMcpSpec, ...] = Field((), description="Of the agent's MCP tools.")

    @model_validator(mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        return {"builtin": value} if isinstance(value, list) else value

    @property
    def names(self) -> tuple[str, ...]:
        custom = (each.called for each in self.custom)
        mcp = (f"{each.server}:{name}" for each in self.mcp for name in each.tools or ("*",))
        return (*self.builtin, *custom, *mcp)


class TemplateLimitsSpec(Spec):
    max_turns: Count | None = Field(None, description="Model calls for one task.")
    max_tool_executions: Count | None = Field(None, description="Tool calls for one task.")
    max_iterations: Count | None = Field(None, description="Tool calls in one model reply.")
    timeout_seconds: Count | None = Field(None, description="For one task.")
    allow_code_execution: Annotated[bool, _PARENTS] = False
    allowed_domains: Annotated[tuple[str, ...], _PARENTS] = ()
    output_token_cb_threshold: Annotated[int, _PARENTS] = 0
    enable_self_healing: Annotated[bool, _PARENTS] = True
    patterns: Annotated[FreeForm | None, _NOT_HAD] = None


class TemplateSpec(Spec):
    name: Annotated[str, Field(max_length=200)] = Field(
        "", description="Another name for the role."
    )
    description: Annotated[str, Prose()] = Field("", description="What the model is told of it.")
    system_prompt: Annotated[str, Prose()] = Field("", description="Its instructions.")
    rom: str = Field("", description="As an agent's. Default: its agent's.")
    llm: LlmSpec = Field(LlmSpec(), description="Its model. Default: the server's.")
    active_provider: Annotated[str, ANY_CASE] = Field("", description="As an agent's.")
    tools: TemplateToolsSpec = Field(TemplateToolsSpec(), description="Default: none.")
    config: TemplateLimitsSpec | None = Field(None, description="Limits. Default: its agent's.")
    behavior: TemplateLimitsSpec | None = Field(None, description="The same as `config`.")
    # The rest of Loom's AgentConfig:
    allowed_providers: Annotated[tuple[str, ...], _PARENTS] = ()
    metadata: Annotated[dict[str, str], _PARENTS, Prose()] = {}
    memory: Annotated[FreeForm | None, _PARENTS] = None
    compressor_llm: Annotated[FreeForm | None, _PARENTS] = None
    judge_llm: Annotated[FreeForm | None, _PARENTS] = None
    orchestrator_llm: Annotated[FreeForm | None, _PARENTS] = None
    classifier_llm: Annotated[FreeForm | None, _PARENTS] = None
    skills: Annotated[FreeForm | None, _NOT_HAD] = None
    ephemeral_agents: Annotated[tuple[FreeForm, ...], _NOT_HAD] = ()

    @model_validator(mode="after")
    def _one_block_of_limits(self) -> Self:
        if self.config and self.behavior:
            raise ValueError('has both "config" and "behavior". Keep one of them')
        return self

    @property
    def limits(self) -> dict[str, Any]:
        block = self.config or self.behavior
        return block.model_dump(include=_LIMITS, exclude_none=True) if block else {}


class EphemeralAgentSpec(Spec):
    role: _Name = Field(description="What the model calls it.")
    trigger: SpawnTriggerSpec = Field(SpawnTriggerSpec(), description="When to spawn it.")
    template: TemplateSpec = Field(TemplateSpec(), description="The agent that plays the role.")
    max_spawns: Count | None = Field(None, description="In one session, with those despawned.")
    cost_limit_usd: Annotated[float | None, ZeroIsUnset()] = Field(
        None, ge=0, description="What all who play the role may spend in one session."
    )
