"""The one way in which a turn has another agent take a turn, and waits for it."""

import asyncio
from dataclasses import dataclass

from treadle.core.entries import Ended, Parent, Question, Stepped, Stepping
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, TurnRecord, digest_of
from treadle.core.tasks import uninterrupted
from treadle.knowledge.scene import Scene
from treadle.runtime.children import end_child, end_of
from treadle.runtime.engine import Engine
from treadle.runtime.lifecycle import INTERRUPTED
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
    timeout_seconds: int | None = None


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
    return Parent(session.key.id, turn.number, step, root, root_turn, depth)


def session_under(session: Session, *names: object) -> str:
    """An id that no other session, and no later one of the same id, leads to."""
    assert session.record is not None
    identity = session.record.number, session.record.created_at, *names
    return f"step_{digest_of(repr(identity).encode())[:20]}"


async def run_errand(engine: Engine, session: Session, turn: Turn, errand: Errand) -> Stepped:
    """Once, however often it is called. The other agent's failure is in the result.

    Cancelling it cancels that agent's turn, unless the server is stopping.
    """
    steps, step = turn.progress.steps, errand.step
    if step in steps.ended:
        return steps.ended[step]
    if step not in steps.open:
        _require_room(engine, turn)
        of_turn = 0 if errand.is_seat_kept else turn.number
        seat = session_under(session, of_turn, errand.seat or step, errand.agent)
        name = engine.registry.name_of(errand.agent)
        await session.append_beside(turn, Stepping(step, name, seat))
    try:
        ended = await _outcome(engine, session, turn, errand)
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


async def _outcome(engine: Engine, session: Session, turn: Turn, errand: Errand) -> Stepped:
    step, runtime = errand.step, engine.runtime
    begun = turn.progress.steps.open[step]
    question = Question(
        errand.prompt,
        max_rounds=errand.max_rounds,
        timeout_seconds=errand.timeout_seconds,
        # It is the server's for as long as the turn that waits for it is.
        key=session_under(session, turn.number, step) if turn.question.key else "",
        parent=parent_for(session, turn, step),
        revision=errand.revision,
        only_tools=errand.only_tools,
        lent_tools=errand.lent_tools,
    )
    try:
        child = turn.children.get(step) or await runtime.submit(
            session.key.owner, begun.session, errand.agent, question, watched=False
        )
        await child.wait()
        if child.failure and not child.progress.ended and _is_passing(child.failure):
            raise child.failure
    except TreadleError as error:
        if error.cause == "suspended":  # the server is stopping, so this turn is too
            turn.stop(INTERRUPTED)
            raise asyncio.CancelledError from None
        if _is_passing(error):
            raise
        return Stepped(
            step, begun.agent, error=Ended("failed", error.code, error.message, error.cause)
        )
    return end_of(step, begun.agent, child)


def _is_passing(error: TreadleError) -> bool:
    """So it says nothing of the step."""
    return error.cause in ("suspended", "store_failed")
