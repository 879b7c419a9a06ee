"""On whose behalf a model is called."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from treadle.core.entries import FailedCall, Purpose, SideCall
from treadle.core.errors import Code, TreadleError
from treadle.core.records import charge_for
from treadle.runtime.building.agent import Agent
from treadle.runtime.session import NO_TURN, Session
from treadle.runtime.turn import Turn
from treadle.store.usage import UsageStore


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


def outside_turns(
    purpose: Purpose,
    usage: UsageStore,
    owner: str,
    agent_id: str,
    agent: Agent,
    session: Session | None,
) -> Payer:
    async def record(call: SideCall | FailedCall) -> None:
        try:
            if session:
                await session.append(NO_TURN, call)
                return
        except TreadleError as error:
            if error.code is not Code.ABORTED:  # deleting the session must not cancel the bill
                raise
        if charge := charge_for(call, time.time(), owner, agent_id):
            await usage.add(charge)

    return Payer(purpose, owner, agent_id, agent, record, session)
