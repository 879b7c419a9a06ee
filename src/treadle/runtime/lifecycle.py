"""One turn from its place in the queue to its last entry, whatever comes between."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from treadle.core.entries import Ended, Entry, Failing, Queued, Reset, Resumed, Started, Suspended
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.progress import Progress
from treadle.core.speech import whole_text
from treadle.core.tasks import uninterrupted
from treadle.knowledge.patterns.patterns import require_pattern
from treadle.registry.compiler import Built
from treadle.registry.registry import Registry
from treadle.runtime.building.agent import Agent
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.children import end_children
from treadle.runtime.conductor import conductor_among
from treadle.runtime.endings import INTERRUPTED, REPLACED
from treadle.runtime.loop import TurnLoop
from treadle.runtime.releasing.canary import Canaries
from treadle.runtime.replicas import Replicas
from treadle.runtime.scenes import scene_after_turn
from treadle.runtime.services import Services
from treadle.runtime.session import Draft, Session, with_stub
from treadle.runtime.steps import allowed, closing, loose_ends
from treadle.runtime.tooling.compensation import compensate, to_undo
from treadle.runtime.tooling.tool_call import Workshop
from treadle.runtime.turn import Turn, error_of
from treadle.runtime.weighing import new_question_limit, stub_if_over, tokens_in_use
from treadle.spec.limits import Limits

_BUG = Ended("failed", Code.INTERNAL, "A bug in Treadle ended the turn. The server's log has more.")
_TRIES = 3
_SET_ASIDE = Ended(
    "failed",
    Code.ABORTED,
    f"The server died during each of {_TRIES} tries to resume the turn, so it was set aside.",
    "crash_loop",
)
_CALLER_GONE = Ended("interrupted", Code.UNAVAILABLE, "The replica that took the call has stopped.")
_SUSPENDED = "The server is stopping. The turn goes on when it is back."
_ALONE_SECONDS = 5
_REWRITE_SECONDS = 0.5


OnBusy = Literal["queue", "reject", "interrupt"]


class _Overtaken(Exception):
    """Another replica has begun a turn in the session meanwhile."""


@dataclass
class Stage:
    """What the turns of one process share."""

    registry: Registry[Deployment]
    services: Services
    canaries: Canaries
    replicas: Replicas
    last_try: asyncio.Lock  # so that a turn is not set aside for its neighbour's crash
    is_draining: bool = False


@dataclass
class Lifecycle:
    stage: Stage
    session: Session
    turn: Turn
    on_busy: OnBusy = "queue"
    _built: Built[Deployment] | None = None  # held, so that its tools stay connected
    _began: float | None = None  # None for a turn that is resumed

    async def run(self) -> None:
        turn = self.turn
        ending = turn.stopped_by or await self._attempt(self._take_turn)
        if turn.is_mirror:
            return
        if ending and not turn.progress.ended:
            await self._end_early(ending)
        if turn.children and turn.progress.ended:  # such as of a call that a new rule refused
            await end_children(self.session, turn)
        if self._built:
            self.stage.canaries.note(turn, self._built, self._began)
        if turn.agent:
            await self._take_stock(turn.agent)

    async def _attempt(self, work: Callable[[ExitStack], Awaitable[Ended | None]]) -> Ended | None:
        turn = self.turn
        task = turn.task = asyncio.current_task()
        assert task is not None
        try:
            with ExitStack() as timers:
                return await work(timers)
        except asyncio.CancelledError:
            task.uncancel()
            return turn.stopped_by or INTERRUPTED
        except TreadleError as error:
            if turn.number:
                agent = self.stage.registry.name_of(turn.agent_id)
                log.warning("turn failed", agent=agent, why=error.loggable)
            return Ended("failed", error.code, error.message, error.cause)
        except Exception as error:
            log_bug("turn failed", error)
            return _BUG
        finally:
            turn.task = None

    async def _take_turn(self, timers: ExitStack) -> Ended | None:
        session, turn = self.session, self.turn
        seconds = turn.question.timeout_seconds
        # A caller's limit is a deadline. A step's, like an agent's, leaves out waits for people.
        deadline = None if turn.question.parent and turn.question.parent.turn else seconds
        if seconds and deadline:
            expire = partial(turn.stop, _late(seconds, "the request's"))
            timers.callback(asyncio.get_running_loop().call_later(seconds, expire).cancel)
        if turn.question.run and turn.question.run.inline:
            await self.stage.registry.serve_inline()
        await session.load()
        for earlier in [each for each in session.turns if each.stopped_by == REPLACED]:
            await earlier.wait()  # or a crash could bring it back, in front of this one
        agent = None
        while agent is None:
            if not (turn.number or self._is_next()):
                await self._queue()
            if turn.is_mirror:
                return None
            if not turn.may_run.is_set():
                await turn.may_run.wait()
                await session.load()
            if not session.is_busy_elsewhere:
                await close_abandoned(session)
            if started := turn.progress.started:
                self._built = await self.stage.registry.built(started.agent_id, started.revision)
                agent = turn.agent = await self._built.agent.for_turn(
                    started.switches, turn.question
                )
                if not await self._resume(timers):
                    return _SET_ASIDE
            elif await self._has_lost_caller():
                return _CALLER_GONE
            else:
                with suppress(_Overtaken):
                    agent = await self._start()
        limit = allowed(agent.spec.config, "timeout_seconds", seconds)
        if limit != deadline:
            whose = "the step's" if limit == seconds else "the agent's"
            turn.clock.start(limit, partial(turn.stop, _late(limit, whose)))
            timers.callback(turn.clock.stop)
        if conductor := conductor_among(agent.faculties):
            conclusion, ending = await conductor.conduct(session, turn), Ended("completed")
            await end_children(session, turn)
            await session.append(turn, conclusion, ending)
            return ending
        return await TurnLoop(session, turn, agent, self.stage.services).run()

    async def _has_lost_caller(self) -> bool:
        progress, fleet = self.turn.progress, self.stage.services.store.fleet
        is_of_a_call = progress.guest_at and not progress.outlives_process
        return bool(is_of_a_call) and not await fleet.is_alive(progress.guest_at)

    def _is_next(self) -> bool:
        return self.turn.may_run.is_set() and not self.session.is_busy_elsewhere

    async def _queue(self) -> None:
        """Behind this process's turns, or as a guest behind another replica's."""
        session, turn, limits = self.session, self.turn, self.stage.services.limits
        (agent_id, _), fleet = await self._serving(), self.stage.services.store.fleet
        if session.is_busy_elsewhere and self.on_busy == "interrupt":
            await self.stage.replicas.stop_all(session, REPLACED)

        def queued() -> list[Queued]:
            if is_guest := session.is_busy_elsewhere:
                require_room(self.on_busy, len(session.conversation.open_turns), limits)
            return [Queued(agent_id, turn.question, fleet.number if is_guest else 0)]

        async def store() -> None:
            await session.append_these(turn, queued)
            if turn.progress.guest_at:
                self.stage.replicas.mirror(session, turn)

        await uninterrupted(store())

    async def _serving(self) -> tuple[str, Built[Deployment]]:
        """A step's error reaches callers who may not know of other agents."""
        turn, is_step = self.turn, bool(self.turn.question.parent)
        if turn.trial and not is_step:
            return turn.wanted_agent, turn.trial.built
        reference = self.session.agent_for(turn)
        return await self.stage.registry.ready(reference, turn.session, hints=not is_step)

    async def _start(self) -> Agent:
        session, turn, question = self.session, self.turn, self.turn.question
        turn.agent_id, self._built = await self._serving()
        if question.revision:
            self._built = await self.stage.registry.built(turn.agent_id, question.revision)
        self._began = time.monotonic()
        switches = {} if turn.is_trial else dict(session.switches(turn.agent_id))
        agent = turn.agent = await self._built.agent.for_turn(switches, question)
        if question.pattern:
            require_pattern(agent.faculties, question.pattern)
        if conductor := conductor_among(agent.faculties):
            await conductor.admit(turn)
        started = Started(turn.agent_id, self._built.revision.digest, question, switches=switches)
        text = whole_text(Entry(0, 0, 0, started))
        limit = await new_question_limit(session, agent, resets=question.reset)
        stub = await stub_if_over(text, limit, None, agent.budget.result)

        def opening() -> list[Draft]:
            if not (turn.number or self._is_next()):
                turn.agent = None
                raise _Overtaken
            return [*([Reset()] if question.reset else []), with_stub(started, stub)]

        async with session.viewing:
            await session.append_these(turn, opening)
        return agent

    async def _resume(self, timers: ExitStack) -> bool:
        progress, lock = self.turn.progress, self.stage.last_try
        after_crash = not (progress.is_suspended or _was_idle(progress))
        if after_crash and progress.crashes >= _TRIES:
            log.error("a turn was set aside", agent=self.stage.registry.name_of(progress.agent_id))
            if progress.failing:  # its compensation is what crashes
                self.turn.agent = None
            return False
        if after_crash and progress.crashes == _TRIES - 1:
            await lock.acquire()
            alone = timers.enter_context(ExitStack())
            alone.callback(lock.release)
            alone.callback(
                asyncio.get_running_loop().call_later(_ALONE_SECONDS, alone.close).cancel
            )
        await self.session.append(self.turn, Resumed(after_crash))
        return True

    async def _end_early(self, ending: Ended) -> None:
        """If the store fails, callers are told at once, and the end is written when it can be."""
        turn, record = self.turn, self.session.record
        turn.stopped_by = turn.stopped_by or ending  # no approval counts from here on
        while turn.number and record and not turn.is_lost:
            try:
                await self._catch_up(record.number)
                await self._write_end(ending)
                return
            except TreadleError as error:
                turn.failure = turn.failure or error
                if error.cause != "store_failed" or self.stage.is_draining:
                    return
            turn.finish()
            await asyncio.sleep(_REWRITE_SECONDS)
        turn.failure = turn.failure or error_of(ending)

    async def _catch_up(self, number: int) -> None:
        """A commit that failed may still have reached the disk."""
        session = self.session
        await session.load()
        if not (session.record and session.record.number == number):
            raise TreadleError(Code.ABORTED, "The session was deleted meanwhile.")
        async for entry in self.stage.services.store.entries(
            session.record, self.turn.last_seq + 1
        ):
            if entry.turn == self.turn.number and entry.seq > self.turn.last_seq:
                self.turn.record(entry)

    async def _write_end(self, ending: Ended) -> None:
        session, turn, progress = self.session, self.turn, self.turn.progress
        if progress.ended or turn.is_lost:
            return
        if ending is INTERRUPTED and progress.is_waiting_guest and not progress.outlives_process:
            turn.failure = error_of(ending)
            return  # the session's next holder runs it
        if not (ending is INTERRUPTED and progress.outlives_process):
            await end_children(session, turn)
        if (
            ending.outcome == "failed"
            and not (progress.answered or turn.is_trial)
            and turn.agent
            and to_undo(progress.tools.steps, turn.agent.kit)
        ):
            if not progress.failing:
                await session.append_these(
                    turn, lambda: [*loose_ends(progress, ending), Failing(ending)]
                )
            stopped = await self._attempt(self._compensate)
            if stopped and stopped.cause == "store_failed":
                raise error_of(stopped)
            ending = stopped or ending
        if ending is INTERRUPTED and progress.outlives_process:
            turn.failure = TreadleError(Code.UNAVAILABLE, _SUSPENDED, "suspended")
            await session.append(turn, Suspended())
        else:
            await session.append_these(turn, lambda: closing(progress, ending))

    async def _compensate(self, _: ExitStack) -> None:
        agent, services = self.turn.agent, self.stage.services
        assert agent is not None
        await compensate(Workshop(self.session, self.turn, agent, services, agent.kit.tools))

    async def _take_stock(self, agent: Agent) -> None:
        session, turn = self.session, self.turn
        if (reply := turn.progress.last_reply) and turn.progress.ended:
            turn.tokens_in_use = await tokens_in_use(session, agent, reply.usage.output)
            turn.tools = [schema.name for schema in agent.frame_for(session.conversation).tools]
            if not (self.stage.is_draining or turn.is_trial):
                self.stage.services.memory.after_turn(session, agent)
        if agent.faculties and turn.progress.ended and session.record and not turn.is_trial:
            services = self.stage.services
            services.afterwork.add(session, scene_after_turn(services, session, turn, agent))


async def close_abandoned(session: Session) -> None:
    """Turns that are open in the journal, and that nobody runs. No other replica may hold it."""
    alive = {turn.number for turn in session.turns}
    for progress in list(session.conversation.open_turns.values()):
        if progress.turn not in alive:
            await session.append_these(progress.turn, partial(closing, progress, INTERRUPTED))


def require_room(on_busy: OnBusy, ahead: int, limits: Limits) -> None:
    if ahead and on_busy == "reject":
        raise TreadleError(Code.ABORTED, "The session is busy with another turn.", "busy")
    if on_busy != "interrupt" and ahead > limits.waiting_turns:
        raise overloaded("The session queues", limits.waiting_turns, "waiting_turns")


def overloaded(subject: str, limit: int, key: str) -> TreadleError:
    message = f"{subject} {limit} turns already (limits.{key}). Try again later."
    return TreadleError(Code.RESOURCE_EXHAUSTED, message)


def _was_idle(progress: Progress) -> bool:
    """It only waited, for people or for other agents, so it cannot have caused a crash."""
    ledger = progress.tools
    waiting = {each.call_id for each in ledger.undecided.values()}
    waiting |= {each.call_id for each in progress.steps.open.values()}
    return bool(waiting) and ledger.begun - ledger.answered <= waiting


def _late(seconds: int, whose: str) -> Ended:
    message = f"The turn took longer than {whose} timeout_seconds of {seconds}."
    return Ended("failed", Code.DEADLINE_EXCEEDED, message)
