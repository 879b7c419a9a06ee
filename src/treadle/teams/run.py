"""What the program of a workflow works with.

A program is plain async code that is run again from the top after a restart. So each step has a
name that depends only on earlier results, and anything else that varies goes through `once`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec

from treadle.core.entries import Decided, Ended, Noted, Purpose, Stepped
from treadle.core.errors import Code, TreadleError
from treadle.core.model import Usage
from treadle.core.steps import Steps
from treadle.knowledge.scene import Job, NoAnswer, Visit
from treadle.providers.model import Model
from treadle.runtime.children import hash_of
from treadle.runtime.engine import Engine
from treadle.runtime.session import Session
from treadle.runtime.tooling.asking import Asker
from treadle.runtime.turn import Turn
from treadle.spec.workflow import PLACEHOLDER
from treadle.teams.errands import Errand, parent_for, run_errand
from treadle.teams.messaging.keeper import MessagingKeeper

T = TypeVar("T")
FAILED_STEP, FAILED_TOO = "(failed)", "(failed too)"  # the notes that name them
_ORCHESTRATOR_SECONDS = 300
_PAID_ALREADY = {"usage": Usage(), "cost": 0, "unpriced": (), "model_calls": 0, "tool_calls": 0}


class StepFailed(TreadleError):
    def __init__(self, step: str, code: Code, why: str, cause: str = "") -> None:
        super().__init__(code, f'The step "{step}" failed: {why}', cause or "step_failed")
        self.step, self.others = step, list[str]()

    @property
    def loggable(self) -> str:
        return f"a step failed ({self.cause})"  # its words may quote an answer


@dataclass(frozen=True)
class Outcome:
    text: str
    results: list[dict[str, Any]] = field(default_factory=list)  # each from `result_of`
    metadata: dict[str, object] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # more keys of Loom's WorkflowResult


@dataclass(frozen=True)
class Run:
    engine: Engine
    session: Session
    turn: Turn
    visit: Visit  # which pays for the orchestrator
    orchestrators: tuple[Model, ...]
    variables: Mapping[str, str]
    earlier: Steps  # of the run that this one retries
    prefix: str = ""

    def within(self, name: str) -> "Run":
        return replace(self, prefix=f"{self.prefix}{name}/")

    def fill(self, template: str, **more: str) -> str:
        """In one pass, so that what is put in is never taken for a template."""
        values = {**self.variables, **more}
        return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)

    async def ask(
        self, step: str, member: str, prompt: str, *, seat: str = "", **terms: Any
    ) -> Stepped:
        """The member's failure is in the result. `terms` are those of an Errand.

        Steps with the same `seat` share a session. A retry has new sessions, so a prompt must
        hold all that its step needs.
        """
        steps, name = self.turn.progress.steps, self.prefix + step
        assert steps.run is not None
        (agent_id, revision), prompt = steps.run.cast[member], prompt.strip() or "(nothing)"
        done, before = self.earlier.ended.get(name), self.earlier.run
        if done and before and before.cast.get(member) == (agent_id, revision):
            asked = hash_of(self.engine.registry.name_of(agent_id), prompt)
            if done.asked == asked and not _judged(done).error:
                free = msgspec.structs.replace(done, **_PAID_ALREADY)
                await self.session.append_beside(self.turn, free)
        if (await self.engine.registry.built(agent_id, revision)).definition.workflow:
            terms["context"] = {k: text for k, text in self.variables.items() if k != "input"}
        is_kept = bool(self.turn.question.run and self.turn.question.run.keeps_sessions)
        errand = Errand(
            name, agent_id, prompt, self.prefix + (seat or step), is_kept, revision, **terms
        )
        try:
            return _judged(await run_errand(self.engine, self.session, self.turn, errand))
        except TreadleError as error:
            if error.cause in ("too_deep", "too_many_steps"):
                raise self.failure(step, error.message, error.code, error.cause) from None
            raise

    async def must(self, step: str, member: str, prompt: str, **terms: Any) -> Stepped:
        """The same, but raises StepFailed."""
        done = await self.ask(step, member, prompt, **terms)
        if done.error:
            raise failure_of(done)
        return done

    async def once(self, step: str, make: Callable[[], Awaitable[T]], form: type[T]) -> T:
        """What `make` returned the first time."""
        name, notes = self.prefix + step, self.turn.progress.steps.notes
        if name not in notes:
            await self.session.append_beside(
                self.turn, Noted(name, msgspec.to_builtins(await make()))
            )
        return msgspec.convert(notes[name], form)

    async def consult(
        self, step: str, purpose: Purpose, instructions: str, material: str, form: type[T]
    ) -> T:
        """The orchestrator's answer: its text for `str`, else its JSON. Raises StepFailed."""

        async def ask() -> Any:
            job = Job(purpose, self.orchestrators, instructions, material, _ORCHESTRATOR_SECONDS)
            try:
                return await (
                    self.visit.write(job) if form is str else self.visit.consult(job, form)
                )
            except NoAnswer as error:
                raise self.failure(step, error.message, error.code, error.cause) from None

        # Named after what it is asked, so that a retry can tell whether the answer still holds.
        named = f"{step}#{hash_of(instructions, material)[:8]}"
        known = self.earlier.notes

        async def as_before() -> T:
            return msgspec.convert(known[self.prefix + named], form)

        return await self.once(named, as_before if self.prefix + named in known else ask, form)

    async def ask_person(
        self,
        step: str,
        tool: str,
        question: str,
        seconds: float | None,
        request_type: str = "input",
    ) -> Decided:
        """The verdict is answered, approved, denied or expired."""
        shown = {
            "request_type": request_type,
            "priority": "normal",
            "context": {"step": self.prefix + step},
        }
        asker = Asker(self.session, self.turn, self.prefix + step, tool, shown)
        named = f"{step}#{hash_of(tool, question)[:8]}"
        known = self.earlier.notes.get(self.prefix + named)

        async def ask() -> Decided:
            before = known and msgspec.convert(known, Decided)
            is_settled = before and before.verdict in ("answered", "approved")
            return (
                before if before and is_settled else await asker.ask("question", question, seconds)
            )

        return await self.once(named, ask, Decided)

    async def pause(self, step: str, seconds: float) -> None:
        async def end() -> float:
            return time.time() + seconds

        if seconds:
            await asyncio.sleep(max(await self.once(step, end, float) - time.time(), 0))

    async def share(self, step: str, key: str, text: str) -> str:
        """In shared memory, unless this run is a step of another. Returns why not, if it failed."""

        async def put() -> str:
            try:
                await self._messaging.put_for_run(*self._outermost, key, text.encode())
            except TreadleError as error:
                if error.settles_nothing:
                    raise
                return error.message
            return ""

        return "" if self.turn.question.parent else await self.once(step, put, str)

    async def clear_shared(self, step: str) -> None:
        await self.once(step, lambda: self._messaging.clear_run(*self._outermost), type(None))

    @property
    def _messaging(self) -> MessagingKeeper:
        return self.engine.knowledge.keeper(MessagingKeeper)

    @property
    def _outermost(self) -> tuple[str, int, int]:
        above = parent_for(self.session, self.turn, "")
        return self.session.key.owner, above.root, above.root_turn

    def failure(
        self, step: str, why: str, code: Code = Code.FAILED_PRECONDITION, cause: str = ""
    ) -> StepFailed:
        return StepFailed(self.prefix + step, code, why, cause)


def _judged(done: Stepped) -> Stepped:
    """Last words at a limit, or none at all, are no result."""
    if done.error or not (done.is_capped or not (done.text.strip() or done.lent_calls)):
        return done
    code, why = Code.FAILED_PRECONDITION, "its answer was empty."
    if done.is_capped:
        code, why = Code.RESOURCE_EXHAUSTED, "it reached its limit of calls before it was done."
    return msgspec.structs.replace(done, error=Ended("failed", code, why, "step_unfinished"))


def failure_of(done: Stepped) -> StepFailed:
    assert done.error is not None
    # The run was not cancelled, even if its step was.
    code = done.error.code if done.error.outcome == "failed" else None
    return StepFailed(
        done.step, code or Code.ABORTED, f"{done.agent}: {done.error.error}", done.error.cause
    )


def result_of(
    done: Stepped, confidence: float = 1, metadata: Mapping[str, str] = {}
) -> dict[str, Any]:
    """A step's part in the result. Its text and its cost are in the journal already."""
    return {
        "step": done.step,
        "confidence": 0 if done.error else confidence,
        "metadata": dict(metadata),
    }
