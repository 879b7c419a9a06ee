from treadle.knowledge.faculty import Blueprint, Faculty, Keeper


class GraphKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        return None
