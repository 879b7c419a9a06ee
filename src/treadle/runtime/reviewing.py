"""Having a stored answer checked, and then ending its turn."""

from treadle.core.checks import STOPPED, Checks
from treadle.core.entries import Notice
from treadle.core.errors import TreadleError
from treadle.core.logs import log, log_bug
from treadle.knowledge.faculty import Faculty
from treadle.runtime.building.agent import Agent
from treadle.runtime.scenes import scene_of_turn
from treadle.runtime.services import Services
from treadle.runtime.session import Session
from treadle.runtime.steps import after_review
from treadle.runtime.turn import Turn

_BROKEN = Checks(gaps=("The checks failed. The server's log has more.",))


def reviewer_of(agent: Agent) -> Faculty | None:
    return next((each for each in agent.faculties if each.reviews_answers), None)


async def review(services: Services, session: Session, turn: Turn, agent: Agent) -> None:
    """Whatever stops the checks, the answer stands: nothing fails, and nothing is undone."""
    reviewer, found = reviewer_of(agent), STOPPED
    assert reviewer is not None
    try:
        if not turn.stopped_by:
            async for step in reviewer.review(scene_of_turn(services, session, turn, agent)):
                if isinstance(step, Notice):
                    await session.append(turn, step)
                else:
                    found = step
    except TreadleError as error:
        log.error("the checks of an answer failed", why=error.loggable)
        found = _BROKEN if found is STOPPED else found
    except Exception as error:
        log_bug("the checks of an answer failed", error)
        found = _BROKEN if found is STOPPED else found
    finally:
        await session.append_these(turn, lambda: after_review(turn.progress, found))
