"""Running recorded turns again, on another revision."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from treadle.core.entries import Ended, Entry, Reply, ToolResult
from treadle.core.errors import Code, TreadleError
from treadle.core.model import ToolCall, Usage
from treadle.core.progress import Progress
from treadle.core.records import TurnRecord, agent_id
from treadle.core.tasks import cancel_and_wait
from treadle.core.tool import OF_THE_SESSION, ToolError, parse_arguments
from treadle.registry.compiler import Built
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.releasing.trial import Trial
from treadle.runtime.releasing.trials import AT_ONCE, Trials
from treadle.spec.cases import StubSpec
from treadle.store.sessions import SessionStore


class Take(NamedTuple):
    """How a turn went, without its side jobs."""

    revision: str = ""
    answer: str = ""
    calls: Sequence[ToolCall] = ()
    usage: Usage = Usage()
    cost: float | None = 0.0
    seconds: float = 0.0  # in the model
    error: str = ""


class Replayed(NamedTuple):
    turn: TurnRecord
    question: str
    before: Take
    after: Take


class Estimate(NamedTuple):
    turns: list[TurnRecord]
    usage: Usage
    cost: float | None


class Replay(Struct, frozen=True):
    trials: Trials
    store: SessionStore
    built: Built[Deployment]

    async def estimate(self, last: int) -> Estimate:
        """With no cache hit, as an edit may lose them all."""
        if self.built.definition.workflow:
            message = "A workflow has no replay. Replay the agents that it runs."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        turns, usages = [], []
        for turn in await self.store.turns.last_completed(agent_id(self.built.name), last):
            entries = await self._entries(turn)
            question = _progress(entries).question
            if question and not question.role:  # a role has a prompt of its own
                turns.append(turn)
                usages += [Usage(each.usage.input, each.usage.output) for each in _replies(entries)]
        costs = [self.built.agent.model.cost(usage) for usage in usages]
        return Estimate(turns, sum(usages, Usage()), _total(costs))

    async def run(self, turns: Sequence[TurnRecord]) -> AsyncGenerator[Replayed, None]:
        """In their order, a few at a time. One that was deleted meanwhile is left out."""
        ahead: list[asyncio.Task[Replayed | None]] = []
        waiting = list(reversed(turns))
        try:
            while waiting or ahead:
                while waiting and len(ahead) < AT_ONCE:
                    ahead.append(asyncio.create_task(self._replay(waiting.pop())))
                if replayed := await ahead[0]:
                    yield replayed
                del ahead[0]
        finally:
            await cancel_and_wait(ahead)

    async def _replay(self, which: TurnRecord) -> Replayed | None:
        session, entries = await self.store.get(which.session), await self._entries(which)
        recorded = _progress(entries)
        if not (session and recorded.question):
            return None
        question = replace(
            recorded.question,
            occurred_at=recorded.question.occurred_at or recorded.began_at,
            **dict.fromkeys(("key", "request", "traceparent", "revision"), ""),
            parent=None,
        )
        trial = Trial(self.built, self._stubs(entries))
        try:
            async with self.trials.talking(trial, (session, recorded.question_seq - 1)) as talk:
                turn = await talk.say(question)
                after = _take(await self._entries(TurnRecord(talk.key, turn.number)))
            error = turn.error.message if turn.error else ""
        except TreadleError as raised:
            after, error = Take(), raised.message
        after = after._replace(revision=self.built.revision.digest, error=error)
        return Replayed(which, question.text, _take(entries), after)

    def _stubs(self, entries: Sequence[Entry]) -> list[StubSpec]:
        """A call gets the result of the same call, or else those of the same tool in order."""
        exact, calls = [], dict[str, ToolCall]()
        for body in (entry.body for entry in entries):
            if isinstance(body, Reply):
                calls |= {call.id: call for call in body.calls}
            if not isinstance(body, ToolResult) or body.outcome == "skipped":
                continue
            if body.name not in OF_THE_SESSION:
                with suppress(ToolError, KeyError):
                    exact.append(_stub(calls[body.call_id], body))
        return [*exact, *(s.model_copy(update={"arguments": {}}) for s in exact if s.arguments)]

    async def _entries(self, which: TurnRecord) -> list[Entry]:
        session, entries = await self.store.get(which.session), []
        if session and which.number:
            async for entry in self.store.entries(session, which.number):
                if entry.turn == which.number:
                    entries.append(entry)
                    if isinstance(entry.body, Ended):
                        break
        return entries


def _stub(call: ToolCall, result: ToolResult) -> StubSpec:
    outcome = {"result" if result.outcome == "ok" else "error": result.text}
    arguments = parse_arguments(call.arguments)
    return StubSpec.model_validate({"tool": call.name, "arguments": arguments, **outcome})


def _progress(entries: Sequence[Entry]) -> Progress:
    progress = Progress(0)
    for entry in entries:
        progress.apply(entry)
    return progress


def _replies(entries: Sequence[Entry]) -> list[Reply]:
    return [entry.body for entry in entries if isinstance(entry.body, Reply)]


def _take(entries: Sequence[Entry]) -> Take:
    progress, replies = _progress(entries), _replies(entries)
    return Take(
        progress.started.revision if progress.started else "",
        progress.answer,
        [call for reply in replies for call in reply.calls],
        sum((reply.usage for reply in replies), Usage()),
        _total([reply.cost for reply in replies]),
        sum(reply.duration_ms for reply in replies) / 1000,
    )


def _total(costs: Sequence[float | None]) -> float | None:
    return None if None in costs else sum(filter(None, costs))
