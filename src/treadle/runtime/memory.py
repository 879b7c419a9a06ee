"""Keeping every session within its window: when to relieve, and who waits for it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from msgspec import Struct

from treadle.context import tokens
from treadle.context.relief import Plan, Pressure, plan_by_count, plan_compaction, plan_relief
from treadle.core.entries import Evicted, Folded
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.model import Waiting
from treadle.core.tasks import cancel_and_wait
from treadle.runtime.building.agent import Agent
from treadle.runtime.models.model_calls import ModelCalls
from treadle.runtime.models.payer import Payer, in_session
from treadle.runtime.session import NO_TURN, Draft, Session
from treadle.runtime.session_cache import SessionCache
from treadle.runtime.summaries import summarise
from treadle.runtime.turn import Turn
from treadle.runtime.weighing import estimate, is_over

_ROUNDS = 3  # a fold that was dropped, or did less than planned, is followed by another
_LEAST_SUMMARY = 200  # tokens, however often a provider refuses


@dataclass
class _Relief:
    """Belongs to the session, so that it is not lost if the turn that waits for it ends."""

    task: "asyncio.Task[TreadleError | None]"
    payer: Turn | None = None


class Memory:
    def __init__(self, sessions: SessionCache, models: ModelCalls, max_folds: int) -> None:
        self._sessions, self._models, self._max_folds = sessions, models, max_folds
        self._running: dict[Session, _Relief] = {}

    @asynccontextmanager
    async def holding_view(self, session: Session, turn: Turn, agent: Agent) -> AsyncIterator[None]:
        """For a model call. A pin can fill the room that was just made, so it looks again."""
        for tries_left in reversed(range(_ROUNDS)):
            before = session.conversation.rewritten_seq
            await self.make_room(session, turn, agent)
            async with session.viewing:
                is_settled = session.conversation.rewritten_seq == before or not tries_left
                if is_settled or not await is_over(session, agent, agent.budget.ceiling):
                    yield
                    return

    async def make_room(self, session: Session, turn: Turn, agent: Agent) -> None:
        """It waits for a summary only if the request might not fit."""
        budget = agent.budget
        for _ in range(_ROUNDS):
            if not await is_over(session, agent, budget.start):
                return
            is_urgent = await estimate(session, agent) > budget.ceiling
            if session not in self._running:
                pressure = await _pressure(session, agent, budget.release, budget.start)
                plan = plan_relief(session.conversation, budget, turn.number, pressure)
                if not plan or (plan.folds and not is_urgent):
                    return
                self._begin(session, agent, plan)
            elif not is_urgent:
                return
            await self._wait(session, turn)

    async def make_more_room(self, session: Session, turn: Turn, agent: Agent) -> None:
        """After an overflow. The true window is not known, so at least half has to go."""
        await self._wait(session, turn)
        refused = await estimate(session, agent)
        target, agent = min(agent.budget.harder, refused // 2), _narrowed(agent, refused)
        pressure = await _pressure(session, agent, target, target, refused=True)
        await self._carry_out(
            session,
            agent,
            turn,
            lambda: plan_relief(session.conversation, agent.budget, turn.number, pressure),
        )

    async def compact(self, session: Session, agent: Agent, keep_turns: int) -> None:
        await estimate(session, agent)
        plan = await self._carry_out(
            session,
            agent,
            None,
            lambda: plan_compaction(
                session.conversation, agent.budget, session.live_turn, keep_turns
            ),
        )
        fold = session.conversation.fold
        if plan.folded and not (fold and fold.last >= max(item.seq for item in plan.folded)):
            raise TreadleError(
                Code.ABORTED,
                "Nothing was folded: the session was reset or deleted, or the server is stopping.",
            )

    def after_turn(self, session: Session, agent: Agent) -> None:
        """In the background, so that the next question finds the room already made."""
        budget, frame = agent.budget, agent.frame_for(session.conversation)
        may_need = (
            budget.counts_messages
            or session.meter.at_most(session.conversation, frame) > budget.start
        )
        if may_need and session not in self._running and len(self._running) < self._max_folds:
            self._begin(session, agent, None)

    async def cancel(self, sessions: Iterable[Session] | None = None) -> None:
        """Nothing is lost: a session's next turn relieves it."""
        chosen = self._running if sessions is None else sessions
        await cancel_and_wait(self._running[each].task for each in chosen if each in self._running)

    async def _carry_out(
        self, session: Session, agent: Agent, turn: Turn | None, plan: Callable[[], Plan]
    ) -> Plan:
        while session in self._running:
            await self._wait(session, turn)
        self._begin(session, agent, planned := plan())
        await self._wait(session, turn)
        return planned

    async def _wait(self, session: Session, turn: Turn | None) -> None:
        if (relief := self._running.get(session)) is None:
            return
        relief.payer = turn or relief.payer
        if turn:
            turn.announce(Waiting("Making room in the context window"))
        try:
            await asyncio.wait([relief.task])
        finally:
            relief.payer = None
        if not relief.task.cancelled() and (error := relief.task.result()):
            raise error

    def _begin(self, session: Session, agent: Agent, plan: Plan | None) -> None:
        def release(_: object) -> None:
            del self._running[session]
            self._sessions.release(session)

        self._sessions.acquire(session.key)
        task = asyncio.create_task(self._relieve(session, agent, plan, _Base.of(session)))
        task.add_done_callback(release)
        self._running[session] = _Relief(task)

    async def _relieve(
        self, session: Session, agent: Agent, plan: Plan | None, base: "_Base"
    ) -> TreadleError | None:
        try:
            if plan is None:
                plan, base = await _routine_plan(session, agent), _Base.of(session)
            if plan:
                await self._apply(session, agent, plan, base)
        except TreadleError as error:
            if error.cause != "busy":  # at another replica, which will see to it
                log.error("cannot relieve a session", agent=agent.spec.name, why=error.loggable)
            return error
        except Exception as error:
            log_bug("cannot relieve a session", error)
            return TreadleError(Code.INTERNAL, "A bug in Treadle stopped a fold. See its log.")
        return None

    async def _apply(self, session: Session, agent: Agent, plan: Plan, base: "_Base") -> None:
        async def record(*drafts: Draft) -> None:
            await session.append(self._running[session].payer or NO_TURN, *drafts)

        def payer() -> Payer:
            """The turn that waits now, which may have ended by the time that the call does."""
            waiting = self._running[session].payer
            return replace(in_session("summary", session, agent, waiting), record=record)

        drafts: list[Draft] = [Evicted(plan.stubs)] if plan.stubs else []
        if plan.folds:
            last = max([base.fold.last if base.fold else 0, *(item.seq for item in plan.folded)])
            kept = [item for item in plan.kept if item.seq < last]
            # The summariser reads the kept question too, as the steps after it make no sense alone.
            region = sorted(plan.folded + kept, key=lambda item: item.seq) if plan.folded else []
            said = [item for item in region if not item.briefings]
            scale = session.meter.scale if _summarises_itself(agent) else 1.0
            written, extract = await summarise(base.fold, said, self._models, payer, scale)
            drafts.append(
                lambda _: Folded(  # made as it is written, since a tool may load a skill until then
                    version=session.conversation.version + 1,
                    first=base.fold.first if base.fold else region[0].seq,
                    last=last,
                    summary=written,
                    extract=extract,
                    kept=tuple(item.seq for item in kept),
                    pins=_pins_that_fit(session.conversation.pins, agent),
                    skills=session.conversation.skills,
                )
            )
        async with session.viewing:
            if _Base.of(session) == base:  # no reset, and no other fold, came between
                await record(*drafts)


class _Base(Struct, frozen=True):
    """What a plan was made on."""

    session: int
    fold: Folded | None
    reset_seq: int

    @staticmethod
    def of(session: Session) -> "_Base":
        number = session.record.number if session.record else 0
        return _Base(number, session.conversation.fold, session.conversation.reset_seq)


def _summarises_itself(agent: Agent) -> bool:
    return any(each.model.label == agent.model.label for each in agent.compressors)


def _narrowed(agent: Agent, refused: int) -> Agent:
    """For a window known to be under `refused` tokens, which a full-size summary might fill."""
    budget = agent.budget
    summary = min(budget.summary, max((refused - budget.fixed) // 6, _LEAST_SUMMARY))
    compressors = tuple(
        replace(each, usable=min(each.usable, refused))
        if each.model.label == agent.model.label
        else each
        for each in agent.compressors
    )
    return replace(agent, budget=replace(budget, summary=summary), compressors=compressors)


async def _routine_plan(session: Session, agent: Agent) -> Plan:
    budget = agent.budget
    pressure = await _pressure(session, agent, budget.release, budget.start)
    if pressure.over_start <= 0 and not budget.counts_messages:
        return Plan()
    planner = plan_relief if pressure.over_start > 0 else plan_by_count
    return planner(session.conversation, budget, session.live_turn, pressure)


async def _pressure(
    session: Session, agent: Agent, target: int, start: int, *, refused: bool = False
) -> Pressure:
    size, scale = await estimate(session, agent), session.meter.scale
    # Relief loses any discount, and brings the retrieval tools.
    added = agent.frame.weight.tokens - agent.frame_for(session.conversation).weight.tokens
    after = size - min(session.meter.offset, 0) + added * scale
    return Pressure(
        over_target=(after - target) / scale,
        over_start=((after if size > start else size) - start) / scale,
        over_usable=((after if size > start else size) - agent.budget.usable) / scale,
        refused=refused,
    )


def _pins_that_fit(pins: dict[int, str], agent: Agent) -> dict[int, str]:
    """They fitted when they were made, but the window may have shrunk since."""
    kept, room = {}, agent.budget.pins
    for seq, text in pins.items():
        if (room := room - tokens.count(text)) >= 0:
            kept[seq] = text
        else:
            log.warning("a pin no longer fits, and is dropped", agent=agent.spec.name, message=seq)
    return kept
