from treadle.knowledge.faculty import Blueprint, Faculty, Keeper


class SkillKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        return None
