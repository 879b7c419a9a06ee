"""Bringing the end of a turn into the journal of the turn that waits for it."""

import asyncio

from treadle.core.entries import Ended, Stepped
from treadle.core.errors import Code
from treadle.core.records import digest_of, turn_id
from treadle.core.trace_ids import span_id_of
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn

UNWANTED = Ended("cancelled", Code.CANCELLED, "The turn that waited for this one no longer does.")


async def end_children(session: Session, turn: Turn) -> None:
    """Cancels flow down, and what was spent flows up."""
    await asyncio.gather(*(end_child(session, turn, step) for step in list(turn.children)))


async def end_child(session: Session, turn: Turn, step: str) -> None:
    """Stops it, if it is still running."""
    if child := turn.children.get(step):
        child.stop(UNWANTED)
        await child.wait()
        if begun := turn.progress.steps.open.get(step):
            await session.append_beside(turn, end_of(step, begun.agent, child))


def step_span_id(trace_id: str, step: str) -> str:
    """`trace_id` is that of the turn that hands the step out."""
    return span_id_of(f"{trace_id}/{step}", 0)


def hash_of(agent: str, prompt: str) -> str:
    return digest_of(f"{agent}\n{prompt}".encode())[:16]


def end_of(step: str, agent: str, child: Turn) -> Stepped:
    progress, error, reply = child.progress, child.error, child.progress.last_reply
    calls = (each.call for each in progress.tools.steps)
    return Stepped(
        step,
        agent,
        turn_id(child.session.id, child.number) if child.number else "",
        hash_of(agent, child.question.text),
        "" if error else progress.answer,
        (progress.ended or Ended("failed", error.code, error.message, error.cause))
        if error
        else None,
        progress.wrapping_up,
        {call.name: call.arguments for call in calls if call.name in child.question.lent_tools},
        reply.provider if reply else "",
        reply.model if reply else "",
        progress.usage,
        progress.cost,
        tuple(sorted(progress.unpriced)),
        progress.all_model_calls,
        progress.all_tool_calls,
        int((progress.updated_at - progress.began_at) * 1000),
    )
