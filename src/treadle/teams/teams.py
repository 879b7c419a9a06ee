"""Every part of teamwork."""

from treadle.knowledge.faculty import Site
from treadle.teams.delegation.keeper import DelegationKeeper
from treadle.teams.keeper import TeamKeeper
from treadle.teams.messaging.keeper import MessagingKeeper
from treadle.teams.schedules.keeper import ScheduleKeeper
from treadle.teams.workflows import WorkflowKeeper


def team_keepers(site: Site) -> list[TeamKeeper]:
    return [
        WorkflowKeeper(site),
        DelegationKeeper(site),
        MessagingKeeper(site),
        ScheduleKeeper(site),
    ]
