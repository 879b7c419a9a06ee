"""The keys of a skill, and those that give an agent its skills."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from treadle.spec.fields import ANY_CASE, Count, FreeForm, NoEffect, Percent, Prose, Share, Spec

MANAGE_SKILLS = "manage_skills"
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
Words = Annotated[str, Prose()]
Phrases = Annotated[tuple[str, ...], Prose()]


def _usable_name(name: str) -> str:
    if len(name) > 64 or not _NAME.fullmatch(name):
        raise ValueError("must be lower-case words joined by hyphens, such as review-code")
    return name


def version_key(version: str) -> tuple[int, ...]:
    """1.10 comes after 1.9, and is the same as v1.10.0."""
    found = re.search(r"\d{1,9}(\.\d{1,9}){0,3}", version)
    numbers = tuple(map(int, found[0].split("."))) if found else ()
    return numbers + (0,) * (4 - len(numbers))


def _usable_version(version: str) -> str:
    if not re.match(r"v?\d", version):
        raise ValueError("must be a version, such as 1.2.0")
    return version


class SkillBindingSpec(Spec):
    name: str = Field("*", description="A skill's name, or a `glob*`.")
    mode: Annotated[Literal["eager", "lazy", "always"], ANY_CASE] = Field(
        "lazy", description="Or `eager`: active as a session starts. Or `always`."
    )
    priority: int = Field(0, gt=-(2**31), lt=2**31, description="The higher keeps its place.")
    label_match: Annotated[dict[str, str], Prose()] = Field(
        {}, description="Only skills with all of these labels."
    )
    min_version: Annotated[str, AfterValidator(_usable_version)] = Field(
        "", description="Only skills of this version or a later one."
    )


class SkillsSpec(Spec):
    enabled: bool = Field(True, description="Without this block, an agent has no skills.")
    bindings: tuple[SkillBindingSpec, ...] = Field((), description="Its skills. Default: all.")
    enabled_skills: tuple[str, ...] = Field((), description="Short for lazy bindings.")
    disabled_skills: tuple[str, ...] = Field((), description="Left out, whatever binds them.")
    skills_dir: str = Field("skills", description="A folder of the project.")
    max_concurrent_skills: Count = Field(3, description="Active at once in a session.")
    min_auto_confidence: Share = Field(0.7, description="For a skill to be activated unasked.")
    context_budget_percent: Percent | None = Field(
        None, description="Of the window. Default: 5, or more, up to 20, to reach 4,000 tokens."
    )
    router_enabled: bool | None = Field(
        None, description="A model picks skills. Default: if `router_model_override` is set."
    )
    router_max_candidates: Count = Field(3, description="How many it may pick for a message.")
    router_cache_ttl_seconds: Count = Field(300, description="For which its answer is kept.")
    router_model_override: str = Field(
        "", description="A pool entry or PROVIDER/MODEL, in place of `classifier_llm`."
    )
    tasks_enabled: bool | None = Field(
        None, description="Put a skill's template on the task board. Default: if there is one."
    )
    skill_task_board_id: str = Field("", description="Default: the agent's board.")
    hygiene: Annotated[FreeForm | None, NoEffect("tasks that a skill leaves open stay open")] = None


class SkillMetadataSpec(Spec):
    name: Annotated[str, AfterValidator(_usable_name)] = Field(description="As in `review-code`.")
    title: Words = Field("", description="Heads its text.")
    description: Words = Field("", description="When to use it. The model's menu shows this.")
    version: str = Field("1.0.0", description="For `min_version`.")
    domain: str = Field("general", description="Shown in lists, and a label for `label_match`.")
    author: Words = Field("", description="Likewise.")
    status: str = Field("", description="Likewise.")
    labels: Annotated[dict[str, str], Prose()] = Field({}, description="For `label_match`.")
    confidence: Share = Field(1, description="Scales how well its keywords match.")
    last_validated_ms: Annotated[int, NoEffect("a skill does not age")] = 0
    risk_level: Annotated[Literal["low", "medium", "high", "restricted"], ANY_CASE] = Field(
        "low", description="A person must approve a skill that is `high` or `restricted`."
    )


class TriggerSpec(Spec):
    mode: Annotated[Literal["manual", "auto", "hybrid", "always"], ANY_CASE] = Field(
        "manual", description="With `auto` or `hybrid`, a message can activate it. Or `always`."
    )
    slash_commands: tuple[str, ...] = Field((), description="Besides `/NAME`.")
    keywords: Phrases = Field((), description="Phrases, one of which a message has to match.")
    intent_categories: tuple[str, ...] = Field((), description="Shown to the router.")
    min_confidence: Share | None = Field(None, description="Default: `min_auto_confidence`.")


class ExampleSpec(Spec):
    user_input: Words = ""
    expected_output: Words = ""
    explanation: Words = ""


class PromptSpec(Spec):
    instructions: Words = Field(description="What the model is told.")
    constraints: Phrases = Field((), description="Rules, shown as a list.")
    output_format: Words = Field("", description="The form of the answer.")
    examples: tuple[ExampleSpec, ...] = Field(
        (), description="Each a `user_input`, an `expected_output` and an `explanation`."
    )


class SkillToolsSpec(Spec):
    required_tools: tuple[str, ...] = Field((), description="Added while the skill is active.")
    excluded_tools: tuple[str, ...] = Field((), description="Off while it is, by name or `glob*`.")
    preferred_order: tuple[str, ...] = Field((), description="Recommended to the model.")
    mcp_servers: tuple[str, ...] = Field((), description="An agent without them gets a warning.")


class TaskStepSpec(Spec):
    title: Words = Field(description="Of the task.")
    objective: Words = ""
    acceptance_criteria: Words = ""
    category: str = ""
    priority: str = ""
    depends_on: tuple[int, ...] = Field((), description="Earlier steps, counted from 0.")
    estimated_effort: str = ""
    tags: tuple[str, ...] = ()


class TaskTemplateSpec(Spec):
    root_title: Words = Field("", description="Of a parent task for the steps.")
    max_tasks: Count = Field(50, description="Later steps are left out.")
    ephemeral_on_deactivate: bool = Field(False, description="Open tasks end with the skill.")
    steps: tuple[TaskStepSpec, ...] = Field((), description="Each has the keys of a task.")


class SkillSpec(Spec):
    metadata: SkillMetadataSpec
    trigger: TriggerSpec = TriggerSpec()
    prompt: PromptSpec
    tools: SkillToolsSpec = SkillToolsSpec()
    pattern_refs: tuple[str, ...] = Field((), description="Patterns that the model is pointed to.")
    skill_refs: tuple[str, ...] = Field((), description="Skills, likewise.")
    max_prompt_tokens: Count | None = Field(None, description="The rest is read on demand.")
    sticky: bool = Field(False, description="It never makes way for another skill.")
    backend: str = Field("", description="A label for `label_match`.")
    parent_index_path: Annotated[str, NoEffect("the router has no index")] = ""
    emit_tasks: bool = Field(True, description="If false, `task_template` makes no tasks.")
    task_template: TaskTemplateSpec | None = Field(None, description="Tasks made on activation.")
