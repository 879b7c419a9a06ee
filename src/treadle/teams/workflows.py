"""Workflows as agents: a turn with one is a run."""

import json
import time
from typing import Any

from treadle.core.entries import Concluded, Noted, Question, RunBegun
from treadle.core.errors import Code, TreadleError
from treadle.core.records import TurnRecord
from treadle.core.steps import Steps
from treadle.core.tasks import in_daemon_thread
from treadle.knowledge.faculty import Blueprint, Faculty, Site
from treadle.runtime.conductor import Conductor
from treadle.runtime.scenes import scene_of_turn
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn
from treadle.spec.problems import Report
from treadle.spec.workflow import INLINE_FILE, Workflow, read_inline, schemas_in
from treadle.teams.flows.pipeline import publish_restart_request
from treadle.teams.flows.programs import perform
from treadle.teams.keeper import TeamKeeper
from treadle.teams.run import FAILED_STEP, FAILED_TOO, Run, StepFailed
from treadle.tools.function import FunctionTool
from treadle.tools.output import schema_problem


class WorkflowKeeper(TeamKeeper):
    is_for_workflows = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.lendable = [FunctionTool(publish_restart_request, site.host.threads)]

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        definition, report = blueprint.definition, blueprint.report
        assert definition.workflow is not None
        check_schemas(definition.workflow, report)
        for span in ("agent_per_day", "user_per_day"):
            if getattr(definition.spec.budget, span):
                message = f'"{span}" counts only the orchestrator. "turn" counts a whole run.'
                report.warn(definition.place("budget", span), message)
        return _Runner(self, definition.workflow)


def check_schemas(workflow: Workflow, report: Report) -> None:
    """Blocks."""
    for text in schemas_in(workflow):
        try:
            schema = json.loads(text)
            problem = schema_problem(schema) if isinstance(schema, dict) else "it is no object"
        except (ValueError, RecursionError):
            problem = "it is not JSON"
        if problem:
            report.error(text.place, f'"output_schema" is no valid JSON Schema: {problem}.')


def given_by(question: Question) -> dict[str, str]:
    """A run's variables, without the defaults."""
    return {**({} if question.run else {"input": question.text}), **(question.context or {})}


def require_variables(workflow: Workflow, given: dict[str, str]) -> None:
    if missing := [name for name in workflow.required_variables if name not in given]:
        message = f"The workflow needs a value for: {', '.join(missing)}. Give it as a variable."
        raise TreadleError(Code.INVALID_ARGUMENT, message)


class _Runner(Conductor):
    def __init__(self, keeper: WorkflowKeeper, workflow: Workflow) -> None:
        self._keeper, self._workflow = keeper, workflow

    async def admit(self, turn: Turn) -> None:
        question = turn.question
        if question.images:
            raise TreadleError(Code.INVALID_ARGUMENT, "A workflow takes no images. Leave them out.")
        if question.run and question.run.inline:
            return  # it was checked as it came in
        if self._workflow.flow.tree.place.file == INLINE_FILE:
            message = "This session's workflow came with its request. Name an agent."
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        require_variables(self._workflow, given_by(question))
        await self._cast(self._workflow, turn)

    async def conduct(self, session: Session, turn: Turn) -> Concluded:
        engine, workflow, terms = self._keeper.engine, self._workflow, turn.question.run
        assert turn.agent is not None
        if terms and (inline := terms.inline):
            workflow = await in_daemon_thread(
                lambda: read_inline(inline, engine.spec.limits, Report())
            )
        steps = turn.progress.steps
        if steps.run is None:
            cast = await self._cast(workflow, turn)
            begun = RunBegun(turn.agent.spec.name, workflow.flow.type, cast)
            await session.append(turn, begun)
        assert steps.run is not None
        # Held, so that a revision which is no longer live is built once, and not for each step.
        members = [await engine.registry.built(*each) for each in steps.run.cast.values()]
        has_own = turn.agent.spec.orchestrator_llm or not members
        orchestrators = (turn.agent if has_own else members[0].agent.latest).roles["orchestrator"]
        earlier, began_at = await self._earlier(turn)
        defaults = {name: text for name, text in workflow.variables.items() if text is not None}
        today = {"date": time.strftime("%Y-%m-%d", time.gmtime(began_at))}
        visit = scene_of_turn(engine.visits.services, session, turn, turn.agent)
        variables = today | defaults | given_by(turn.question)
        try:
            outcome = await perform(
                Run(engine, session, turn, visit, orchestrators, variables, earlier), workflow.flow
            )
        except StepFailed as failure:
            others = [Noted(FAILED_TOO, failure.others)] if failure.others else []
            await session.append(turn, Noted(FAILED_STEP, failure.step), *others)
            raise
        metadata = {key: _as_text(value) for key, value in outcome.metadata.items()}
        return Concluded(
            outcome.text, {"results": outcome.results, "metadata": metadata, **outcome.details}
        )

    async def _cast(self, workflow: Workflow, turn: Turn) -> dict[str, tuple[str, str]]:
        """Raises TreadleError unless every member takes calls."""
        registry = self._keeper.engine.registry
        serving = {
            str(name): await registry.ready(name, turn.session, hints=False)
            for name in workflow.members
        }
        return {
            name: (agent_id, built.revision.digest) for name, (agent_id, built) in serving.items()
        }

    async def _earlier(self, turn: Turn) -> tuple[Steps, float]:
        """What a retry takes over, which is all but the step that failed, and the run's date."""
        number = turn.question.run.retry_of if turn.question.run else 0
        before = await self._keeper.engine.runtime.find(TurnRecord(turn.session, number))
        if before is None:
            return Steps(), turn.progress.began_at
        steps = before.progress.steps
        failed = {steps.notes.get(FAILED_STEP), *steps.notes.get(FAILED_TOO, ())} - {None}
        within = tuple(f"{step}{mark}" for step in failed for mark in "/#")

        def holds(step: str) -> bool:
            return not (step in failed or step.startswith(within))

        ended = {step: done for step, done in steps.ended.items() if holds(step)}
        notes = {step: value for step, value in steps.notes.items() if holds(step)}
        return Steps(steps.run, ended=ended, notes=notes), before.progress.began_at


def _as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
