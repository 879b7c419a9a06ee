"""The keys of each type of workflow. Those of councils, debates and swarms are in council.py."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, AgentName, Count, NoEffect, Share, Spec, ZeroIsUnset

Merge = Annotated[
    Literal["concatenate", "first", "voting", "best", "consensus", "summary"], ANY_CASE
]
Rounds = Annotated[int, Field(ge=1, le=100), ZeroIsUnset()]


class RetrySpec(Spec):
    max_retries: int = Field(0, ge=0, le=10, description="After an answer that fails its check.")
    include_valid_values: bool = Field(True, description="Repeat the schema, or the choices.")
    session_mode: Annotated[Literal["continue", "fresh", "escalate"], ANY_CASE] = Field(
        "continue", description="Or a `fresh` session, or `escalate`: fresh from the second retry."
    )
    feedback_template: str = Field("", description="With `{{error}}` and `{{output}}`.")
    cooldown_ms: int = Field(0, ge=0, le=3_600_000, description="Before each retry.")
    on_exhausted: Annotated[Literal["warn", "fail"], ANY_CASE] = Field(
        "warn", description="With `warn`, the last answer goes on."
    )


class OutputPolicySpec(Spec):
    output_schema: str = Field("", description="A JSON Schema, as JSON text.")
    acceptance_criteria: str = Field("", description="What a model checks the answer against.")
    validator_agent_id: str = Field("", description="Checks that, in place of the orchestrator.")
    judge_config_id: Annotated[str, NoEffect("a validator_agent_id does that")] = ""
    retry_policy: RetrySpec = Field(RetrySpec(), description="With no retries, a bad answer fails.")


class GateSpec(Spec):
    prompt_template: str = Field("{{output}}", description="What the person reads.")
    request_type: Annotated[Literal["approval", "input", "decision", "review"], ANY_CASE] = Field(
        "approval", description="Passed to the client."
    )
    timeout_seconds: Count | None = Field(None, description="Default: it waits for ever.")
    on_timeout: Annotated[Literal["fail", "reject", "approve"], ANY_CASE] = Field(
        "fail", description="Or `reject`, or `approve`."
    )
    max_revisions: Rounds = Field(3, description="How often the work may be sent back.")
    revise_target_stage_id: str = Field("", description="An earlier stage's agent. Default: this.")


class StageSpec(Spec):
    agent_id: AgentName = Field(description="An agent, or another workflow.")
    prompt_template: str = Field("{{previous}}", description="What it is asked.")
    validation_prompt: str = Field("", description="A question about `{{output}}`, for a model.")
    output_schema: str = Field("", description="A JSON Schema, as JSON text.")
    retry_policy: RetrySpec | None = Field(None, description="As in `output_policy`.")
    output_policy: OutputPolicySpec = Field(OutputPolicySpec(), description="Those three as one.")
    hitl_gate: GateSpec | None = Field(None, description="A person passes the stage's output.")

    @property
    def policy(self) -> OutputPolicySpec:
        own = {
            "output_schema": self.output_schema,
            "acceptance_criteria": self.validation_prompt,
            "retry_policy": self.retry_policy,
        }
        return self.output_policy.model_copy(update={k: value for k, value in own.items() if value})


class PipelineSpec(Spec):
    initial_prompt: str = Field(description="The first stage's `{{previous}}`.")
    stages: tuple[StageSpec, ...] = Field(min_length=1, max_length=1000, description="In order.")
    pass_full_history: bool = Field(False, description="To stages that use no earlier output.")


class RestartSpec(Spec):
    enabled: bool = Field(False, description="If not, the workflow is a plain pipeline.")
    restartable_stages: tuple[str, ...] = Field((), description="By their agents. Default: any.")
    cooldown_seconds: Count = Field(0, description="Before each restart.")
    reset_shared_memory: bool = Field(False, description="Empty the run's at a restart.")
    preserve_outputs: bool = Field(True, description="Keep those from before it in the history.")
    max_validation_retries: int = Field(0, ge=0, le=10, description="For stages that set none.")


class IterativeSpec(Spec):
    pipeline: PipelineSpec = Field(description="The keys of a pipeline.")
    max_iterations: Rounds = Field(3, description="Each restart begins another.")
    restart_policy: RestartSpec = RestartSpec()
    restart_triggers: tuple[str, ...] = Field((), description="Who may ask. Default: any stage.")
    restart_topic: Annotated[str, NoEffect("a restart is asked for with a tool")] = ""


class TaskSpec(Spec):
    agent_id: AgentName = Field(description="An agent, or another workflow.")
    prompt: str = Field(description="What it is asked.")
    metadata: dict[str, str] = Field({}, description="Repeated in its result.")
    output_policy: OutputPolicySpec = Field(OutputPolicySpec(), description="As for a stage.")


class _Merging(Spec):
    merge_strategy: Merge = Field("concatenate", description="How the answers become one.")
    timeout_seconds: Count | None = Field(None, description="For each agent's turn.")


class ParallelSpec(_Merging):
    tasks: tuple[TaskSpec, ...] = Field(min_length=1, description="All at once.")


class ForkJoinSpec(_Merging):
    prompt: str = Field(description="What each agent is asked.")
    agent_ids: tuple[AgentName, ...] = Field(
        min_length=1, description="One may be named many times."
    )
    agent_output_policy: OutputPolicySpec = Field(OutputPolicySpec(), description="For each.")


class ConditionalSpec(Spec):
    """Its `branches` and `default_branch` are workflows of their own."""

    condition_agent_id: AgentName = Field(
        description="Answers with the label of one of `branches`."
    )
    condition_prompt: str = Field(description="What it is asked.")
    retry_policy: RetrySpec = Field(RetrySpec(), description="Before `default_branch` is taken.")


class PairSpec(Spec):
    task: str = Field(description="What is to be written.")
    driver_agent_id: AgentName = Field(description="Writes.")
    navigator_agent_id: AgentName = Field(description="Reviews.")
    review_cycles: Rounds = Field(3, description="At most. An approval ends the run sooner.")
    swap_roles: bool = Field(False, description="After each cycle.")
    language: str = Field("", description="Told to both.")
    quality_criteria: tuple[str, ...] = Field((), description="Likewise.")


class LessonSpec(Spec):
    name: str = Field(description="Of the step.")
    concepts: tuple[str, ...] = Field((), description="What is taught.")
    examples: tuple[str, ...] = Field((), description="For the teacher.")
    success_criteria: str = Field("", description="What the student is graded on.")


class TeachingSpec(Spec):
    objective: str = Field(description="What is to be learnt.")
    teacher_agent_id: AgentName = Field(description="Teaches, sets the exercises, and grades.")
    student_agent_id: AgentName = Field(description="Does them.")
    steps: tuple[LessonSpec, ...] = Field((), description="Default: one, for the objective.")
    iterations_per_step: Rounds = Field(2, description="Tries at each.")
    assessment: Annotated[
        Literal["quiz", "practical", "teacher_review", "self_assessment"], ANY_CASE
    ] = Field("quiz", description="Or `practical`, `teacher_review` or `self_assessment`.")
    mastery_threshold: Share = Field(0.8, description="The grade that ends a step.")
