from treadle.knowledge.faculty import Blueprint, Faculty, Keeper


class DocumentKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        return None
