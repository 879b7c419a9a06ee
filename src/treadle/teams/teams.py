"""Every part of teamwork."""

import asyncio

from treadle.core.logs import log_bug
from treadle.knowledge.faculty import Site
from treadle.runtime.engine import Engine
from treadle.teams.authoring.keeper import AuthoringKeeper
from treadle.teams.delegation.keeper import DelegationKeeper
from treadle.teams.keeper import TeamKeeper
from treadle.teams.messaging.keeper import MessagingKeeper
from treadle.teams.schedules.keeper import ScheduleKeeper
from treadle.teams.workflows import WorkflowKeeper

_KINDS: tuple[type[TeamKeeper], ...] = (
    WorkflowKeeper,
    DelegationKeeper,
    MessagingKeeper,
    ScheduleKeeper,
    AuthoringKeeper,
)


def connect_teams(engine: Engine) -> None:
    """Before any turn runs."""
    keeper = engine.knowledge.keeper
    for kind in _KINDS:
        keeper(kind).engine = engine
    keeper(MessagingKeeper).listeners.append(keeper(ScheduleKeeper).wake)


async def serve_teams(engine: Engine) -> None:
    """Runs until cancelled."""
    async with asyncio.TaskGroup() as group:
        for kind in _KINDS:
            group.create_task(_chores(engine.knowledge.keeper(kind)))


async def _chores(keeper: TeamKeeper) -> None:
    try:
        await keeper.serve()
    except Exception as error:  # which must not stop the others
        log_bug("a part of teamwork stopped", error)


def team_keepers(site: Site) -> list[TeamKeeper]:
    return [kind(site) for kind in _KINDS]
