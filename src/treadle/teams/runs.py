"""Beginning runs that belong to the server, and finding them again."""

import posixpath
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from treadle.core.entries import Question, RunTerms
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, TurnRecord, split_turn_id, turn_id
from treadle.core.tasks import in_daemon_thread
from treadle.registry.directory import INLINE
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Turn
from treadle.spec.decoding import check_size
from treadle.spec.problems import Report, SpecError, did_you_mean
from treadle.spec.workflow import Workflow, read_inline
from treadle.store.turns import RunFilter
from treadle.teams.workflows import check_schemas, given_by, require_variables


@dataclass(frozen=True)
class Order:
    """For a run of a saved workflow, by its agent's id, or else of an inline one."""

    agent_id: str = INLINE
    inline: str = ""  # a `spec` as YAML
    variables: Mapping[str, str] = field(default_factory=dict)
    key: str = ""  # the same key gives the same run. Default: a new one
    session: str = ""  # default: a new one
    keeps_sessions: bool = False  # its steps remember that session's earlier runs
    timeout_seconds: int | None = None
    traceparent: str = ""


class Runs(Struct, frozen=True):
    engine: Engine

    def saved(self) -> list[Slot[Deployment]]:
        listed = self.engine.registry.listed()
        return [slot for slot in listed if slot.live and slot.live.definition.workflow]

    def named(self, reference: str) -> Slot[Deployment]:
        """By its name, its id or its file's stem."""
        saved = self.saved()
        found = [slot for slot in saved if reference in (slot.name, slot.id)]
        found = found or [slot for slot in saved if _stem(slot) == reference]
        if len(found) == 1:
            return found[0]
        if found:
            message = (
                f"Several workflows are in files of that name: {', '.join(s.name for s in found)}."
            )
            raise TreadleError(Code.INVALID_ARGUMENT, f"{message} Name one.")
        for slot in self.engine.registry.listed():
            if reference in (slot.name, slot.id):
                self.engine.registry.serving(slot.id)  # which says why, if its file is broken
                message = (
                    f'"{slot.name}" is no typed workflow. Talk to it with Weave or `treadle chat`.'
                )
                raise TreadleError(Code.FAILED_PRECONDITION, message)
        hint = did_you_mean(reference, [slot.name for slot in saved])
        raise TreadleError(Code.NOT_FOUND, f'There is no workflow "{reference[:200]}".{hint}')

    async def read(self, inline: str) -> tuple[Workflow, list[str]]:
        """An inline workflow and its warnings. Raises TreadleError."""
        limits, report = self.engine.spec.limits, Report()

        def read() -> Workflow:
            check_size(INLINE, inline.encode(), limits)
            check_schemas(workflow := read_inline(inline, limits, report), report)
            report.raise_errors()
            return workflow

        try:
            return await in_daemon_thread(read), [each.message for each in report.problems]
        except SpecError as error:
            problems = " ".join(each.message for each in error.problems if not each.is_warning)
            raise TreadleError(
                Code.INVALID_ARGUMENT, f"The workflow is invalid: {problems}"
            ) from None

    async def start(self, owner: str, order: Order) -> Turn:
        """Returns once the run is stored. Raises TreadleError."""
        name = self.engine.registry.name_of(order.agent_id)
        question = Question(
            order.variables.get("input") or f"Run the workflow {name}.",
            dict(order.variables) or None,
            reset=bool(order.session),  # so that earlier runs need not be read
            timeout_seconds=order.timeout_seconds,
            key=order.key or secrets.token_hex(16),
            traceparent=order.traceparent,
            run=RunTerms(order.inline, order.keeps_sessions),
        )
        if order.inline and not await self.engine.runtime.with_key(owner, question.key):
            workflow = (await self.read(order.inline))[0]
            require_variables(workflow, given_by(question))
            for member in workflow.members:
                await self.engine.registry.ready(member, hints=False)
        return await self._submit(owner, order.session, order.agent_id, question)

    async def retry(self, earlier: Turn, key: str) -> Turn:
        """A new run, on the live revisions, which takes over the steps that still hold."""
        ended, question = earlier.progress.ended, earlier.question
        if ended is None or ended.outcome == "completed":
            why = "has completed" if ended else "has not ended"
            raise TreadleError(Code.FAILED_PRECONDITION, f"The run {why}, so it cannot be retried.")
        if above := question.parent:  # whose limits on tools and spending bind it
            message = f"This run is a step of {turn_id(above.session, above.turn)}. Retry that."
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        terms = msgspec.structs.replace(question.run or RunTerms(), retry_of=earlier.number)
        again = Question(
            question.text,
            given_by(question) or None,
            timeout_seconds=question.timeout_seconds,
            key=key or secrets.token_hex(16),
            run=terms,
        )
        return await self._submit(*earlier.session, earlier.agent_id, again)

    async def find(self, owner: str, run_id: str) -> Turn:
        session_id, number = split_turn_id(run_id) or (run_id, 1)
        turn = await self.engine.runtime.find(TurnRecord(SessionKey(owner, session_id), number))
        if turn is None or not (turn.question.run or turn.progress.steps.run):
            raise TreadleError(Code.NOT_FOUND, f'There is no run "{run_id[:200]}".')
        return turn

    async def page(
        self, owner: str | None, wanted: RunFilter, offset: int, limit: int
    ) -> tuple[list[Turn], int]:
        records, total = await self.engine.sessions.store.turns.runs(owner, wanted, offset, limit)
        return [turn for each in records if (turn := await self.engine.runtime.find(each))], total

    async def workflow_of(self, turn: Turn) -> Workflow | None:
        """As it was when the run began. None if that can no longer be built."""
        terms, started = turn.question.run, turn.progress.started
        with suppress(TreadleError):
            if terms and terms.inline:
                return (await self.read(terms.inline))[0]
            if started:
                built = await self.engine.registry.built(started.agent_id, started.revision)
                return built.definition.workflow
        return None

    async def _submit(self, owner: str, session: str, agent_id: str, question: Question) -> Turn:
        turn = await self.engine.runtime.submit(owner, session, agent_id, question, watched=False)
        await turn.require_stored()
        return turn


def run_id_of(turn: Turn) -> str:
    """Its turn's id. For the first turn of a session, the session's, which is Loom's form."""
    session_id = turn.session.id
    is_plain = turn.number == 1 and not split_turn_id(session_id)
    return session_id if is_plain else turn_id(session_id, turn.number)


def _stem(slot: Slot[Deployment]) -> str:
    assert slot.live is not None
    return posixpath.splitext(posixpath.basename(slot.live.revision.entry))[0]
