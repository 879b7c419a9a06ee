"""On whose behalf a model is called."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from treadle.core.entries import FailedCall, Purpose, SideCall
from treadle.runtime.agent import Agent
from treadle.runtime.session import NO_TURN, Session
from treadle.runtime.turn import Turn


@dataclass(frozen=True, slots=True)
class Payer:
    purpose: Purpose
    owner: str
    agent_id: str
    agent: Agent
    record: Callable[[SideCall | FailedCall], Awaitable[None]]
    session: Session | None = None
    turn: Turn | None = None


def in_session(purpose: Purpose, session: Session, agent: Agent, turn: Turn | None) -> Payer:
    agent_id = session.record.agent_id if session.record else ""
    record = partial(session.append, turn or NO_TURN)
    return Payer(purpose, session.key.owner, agent_id, agent, record, session, turn)
