from treadle.knowledge.faculty import Blueprint, Faculty, Keeper


class CheckKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        return None
