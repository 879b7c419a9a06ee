from treadle.knowledge.faculty import Blueprint, Faculty
from treadle.teams.keeper import TeamKeeper


class ScheduleKeeper(TeamKeeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        return None
