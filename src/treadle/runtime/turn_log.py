"""What the log says of a turn."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.core.logs import log, logging_with
from treadle.core.trace_ids import parent_in, trace_id_of
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn


@contextmanager
def logging_turn(session: Session, turn: Turn, name_of: Callable[[str], str]) -> Iterator[None]:
    """Lines that are logged in the block name the turn, and a last one tells how it ended."""

    def facts() -> dict[str, object]:
        known: dict[str, object] = {}  # not the session's id, which its caller may have chosen
        if turn.agent_id:
            known["agent"] = name_of(turn.agent_id)
        if turn.number and (record := session.record):
            known |= {"turn": turn.number, "trace_id": trace_id_of(record, turn.number)}
        if parent := parent_in(turn.question.traceparent):
            known["caller_trace_id"] = parent.trace_id
        return known

    with logging_with(facts):
        yield
        progress = turn.progress
        if progress.ended and log.is_debugging:
            log.debug(
                "turn ended",
                outcome=progress.ended.outcome,
                ms=int((progress.updated_at - progress.began_at) * 1000),
                input_tokens=progress.usage.input,
                output_tokens=progress.usage.output,
            )
