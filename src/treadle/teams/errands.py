"""The one way in which a turn has another agent take a turn, and waits for it."""

import asyncio
from dataclasses import dataclass

from treadle.core.entries import Ended, Parent, Question, Stepped, Stepping
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, TurnRecord, digest_of
from treadle.core.tasks import uninterrupted
from treadle.core.trace_ids import parent_in, trace_id_of
from treadle.knowledge.scene import Scene
from treadle.runtime.children import end_child, end_of, step_span_id
from treadle.runtime.endings import INTERRUPTED
from treadle.runtime.engine import Engine
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn


@dataclass(frozen=True)
class Errand:
    step: str  # no other errand of the turn has it, and it is the same after a restart
    agent: str  # a name or an id
    prompt: str
    seat: str = ""  # errands with the same seat share a session. Default: one of its own
    is_seat_kept: bool = False  # from one turn of this session to the next
    revision: str = ""
    only_tools: tuple[str, ...] | None = None
    lent_tools: tuple[str, ...] = ()
    max_rounds: int | None = None
    timeout_seconds: int | None = None  # without its waits for people
    role: str = ""  # of that agent's `ephemeral_agents`
    max_cost: float | None = None
    context: dict[str, str] | None = None
    call_id: str = ""  # of the tool that it is run by


async def live_turn(engine: Engine, scene: Scene) -> tuple[Session, Turn]:
    """For a tool."""
    key = SessionKey(scene.owner, scene.session.id)
    turn = await engine.runtime.find(TurnRecord(key, scene.progress.turn))
    if not (turn and turn.home):
        raise TreadleError(Code.ABORTED, "The turn has ended.")
    return turn.home, turn


def parent_for(session: Session, turn: Turn, step: str) -> Parent:
    assert session.record is not None
    above, root = turn.question.parent, session.record.root or session.record.number
    root_turn, depth = (above.root_turn, above.depth + 1) if above else (turn.number, 1)
    return Parent(
        session.key.id, turn.number, step, root, root_turn, depth, turn.question.tool_lists
    )


def session_under(session: Session, *names: object) -> str:
    """An id that no other session, and no later one of the same id, leads to."""
    assert session.record is not None
    identity = session.record.number, session.record.created_at, *names
    return f"step_{digest_of(repr(identity).encode())[:20]}"


def seat_of(session: Session, turn: Turn, errand: Errand) -> str:
    """The id of the session in which it is done."""
    of_turn = 0 if errand.is_seat_kept else turn.number
    return session_under(session, of_turn, errand.seat or errand.step, errand.agent)


async def run_errand(engine: Engine, session: Session, turn: Turn, errand: Errand) -> Stepped:
    """Once, however often it is called. The other agent's failure is in the result.

    Cancelling it cancels that agent's turn, unless the server is stopping.
    """
    steps, step = turn.progress.steps, errand.step
    if step in steps.ended:
        return steps.ended[step]
    if not (was_begun := step in steps.open):
        _require_room(engine, turn)
        name = "/".join(filter(None, (engine.registry.name_of(errand.agent), errand.role)))
        seat = seat_of(session, turn, errand)
        await session.append_beside(turn, Stepping(step, name, seat, errand.call_id))
    try:
        ended = await _outcome(engine, session, turn, errand, was_begun)
    except asyncio.CancelledError:
        if not (turn.stopped_by is INTERRUPTED and turn.progress.outlives_process):
            await uninterrupted(end_child(session, turn, step))
        raise
    await session.append_beside(turn, ended)
    return ended


def _require_room(engine: Engine, turn: Turn) -> None:
    limits, steps, above = engine.spec.limits, turn.progress.steps, turn.question.parent
    if above and above.depth >= limits.agent_depth:
        message = f"Agents are {limits.agent_depth} deep already (limits.agent_depth)."
        raise TreadleError(Code.RESOURCE_EXHAUSTED, message, "too_deep")
    if len(steps.open) + len(steps.ended) + len(turn.unwritten) >= limits.run_steps:
        message = f"The turn has handed out {limits.run_steps:,} steps already (limits.run_steps)."
        raise TreadleError(Code.RESOURCE_EXHAUSTED, message, "too_many_steps")


async def _outcome(
    engine: Engine, session: Session, turn: Turn, errand: Errand, was_begun: bool
) -> Stepped:
    step, runtime, steps = errand.step, engine.runtime, turn.progress.steps
    begun = steps.open[step]
    is_first = not (was_begun or errand.is_seat_kept) and steps.seats[begun.session] == 1
    question = Question(
        errand.prompt,
        errand.context,
        max_rounds=errand.max_rounds,
        timeout_seconds=errand.timeout_seconds,
        # It is the server's for as long as the turn that waits for it is.
        key=session_under(session, turn.number, step) if turn.question.key else "",
        traceparent=_traceparent(session, turn, step),
        parent=parent_for(session, turn, step),
        revision=errand.revision,
        only_tools=errand.only_tools,
        lent_tools=errand.lent_tools,
        role=errand.role,
        max_cost=errand.max_cost,
    )
    try:
        child = await _begun(engine, turn, step, question.key) if was_begun else None
        child = child or await runtime.submit(
            session.key.owner,
            begun.session,
            errand.agent,
            question,
            watched=False,
            is_first=is_first,
        )
        await child.wait()
        if child.failure and not child.progress.ended and child.failure.settles_nothing:
            raise child.failure
    except TreadleError as error:
        if error.cause == "suspended":  # the server is stopping, so this turn is too
            turn.stop(INTERRUPTED)
            raise asyncio.CancelledError from None
        if error.settles_nothing:
            raise
        return Stepped(
            step, begun.agent, error=Ended("failed", error.code, error.message, error.cause)
        )
    return end_of(step, begun.agent, child)


async def _begun(engine: Engine, turn: Turn, step: str, key: str) -> Turn | None:
    """Its turn, if it has one. A start takes sessions up one by one, and that one's comes later."""
    await engine.runtime.recovered.wait()
    if step in turn.children or not key:
        return turn.children.get(step)
    child = await engine.runtime.with_key(turn.session.owner, key)
    if child and not child.is_done:  # it was taken up before this one, or by another replica
        turn.adopt(step, child)
    return child


def _traceparent(session: Session, turn: Turn, step: str) -> str:
    assert session.record is not None
    own, above = trace_id_of(session.record, turn.number), parent_in(turn.question.traceparent)
    trace_id, flags = (above.trace_id, above.flags) if above else (own, "01")
    return f"00-{trace_id}-{step_span_id(own, step)}-{flags}"
