"""Which agents can hand work on."""

from weakref import WeakKeyDictionary

from treadle.knowledge.faculty import Blueprint, Faculty, Site
from treadle.runtime.engine import Engine
from treadle.runtime.session import Session
from treadle.teams.delegation.faculty import MANAGE, Delegation
from treadle.teams.delegation.menu import Menu, check_menu
from treadle.teams.delegation.roster import Roster
from treadle.teams.keeper import TeamKeeper


class DelegationKeeper(TeamKeeper):
    """It stores nothing: who was spawned is in the journal of the session."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._rosters: WeakKeyDictionary[Session, Roster] = WeakKeyDictionary()

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        spec = blueprint.definition.spec
        if not (spec.delegates or spec.ephemeral_agents):
            return None
        check_menu(blueprint.definition, blueprint.report)
        may_spawn = bool(spec.ephemeral_agents) or blueprint.lists(MANAGE)
        return Delegation(
            Menu(spec), self._engine_now, self._roster, self.site.host.threads, may_spawn=may_spawn
        )

    def _engine_now(self) -> Engine | None:
        return getattr(self, "engine", None)

    def _roster(self, session: Session) -> Roster:
        assert session.record is not None
        roster = self._rosters.get(session)
        if roster is None or roster.number != session.record.number:  # an id can be used again
            roster = self._rosters[session] = Roster(session.record.number)
        return roster
