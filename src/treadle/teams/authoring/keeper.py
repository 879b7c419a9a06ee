"""Which agents can write agents."""

from treadle.knowledge.faculty import Blueprint, Faculty
from treadle.teams.authoring.bounds import TOOL
from treadle.teams.authoring.faculty import Authoring
from treadle.teams.keeper import TeamKeeper
from treadle.tools.policy import is_named


class AuthoringKeeper(TeamKeeper):
    """It stores nothing: what was asked, approved and done is in the journal of the session."""

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        if not blueprint.lists(TOOL):
            return None
        definition = blueprint.definition
        for pattern, terms in definition.spec.tools.contracts.items():
            if terms.read_only and is_named([TOOL], [pattern]):  # a check would then run it
                blueprint.report.error(
                    definition.place("tools", "contracts", pattern),
                    f'"{TOOL}" is never read-only. Name only the tools that are.',
                )
        return Authoring(lambda: self.engine, self.site.host.threads)
