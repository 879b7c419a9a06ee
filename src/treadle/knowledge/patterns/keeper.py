from treadle.knowledge.faculty import Blueprint, Faculty, Keeper


class PatternKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        return None
