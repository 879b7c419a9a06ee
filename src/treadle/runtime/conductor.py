"""An agent whose turns are programs, and call no model of their own."""

from treadle.core.entries import Concluded
from treadle.knowledge.faculty import Faculty
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn


class Conductor(Faculty):
    async def admit(self, turn: Turn) -> None:
        """Before the turn is stored. Raises TreadleError."""

    async def conduct(self, session: Session, turn: Turn) -> Concluded:
        """From the top, also after a restart. Raises TreadleError."""
        raise NotImplementedError


def conductor_among(faculties: tuple[Faculty, ...]) -> Conductor | None:
    return next((each for each in faculties if isinstance(each, Conductor)), None)
