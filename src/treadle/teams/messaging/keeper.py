from treadle.knowledge.faculty import Blueprint, Faculty
from treadle.teams.keeper import TeamKeeper


class MessagingKeeper(TeamKeeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        return None
