"""Telling the model what its agent knows about a question, before its first reply."""

from functools import partial

from treadle.context import tokens
from treadle.core.entries import Briefed
from treadle.core.tasks import in_daemon_thread
from treadle.knowledge.skills.roster import all_ended
from treadle.runtime.building.agent import Agent
from treadle.runtime.scenes import scene_of_turn
from treadle.runtime.services import Services
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn


async def brief(services: Services, session: Session, turn: Turn, agent: Agent) -> None:
    """In one entry, so a turn that is resumed has had all of it or none."""
    progress = turn.progress
    if progress.model_calls or progress.briefed or progress.failing:
        return
    scene, told = scene_of_turn(services, session, turn, agent), Briefed(())
    if agent.skills is None:
        told = all_ended(session.conversation.skills) or told
    room = await scene.room()
    for faculty in agent.faculties:
        if more := await faculty.brief(scene, room):
            told = Briefed(told.briefings + more.briefings, told.dropped + more.dropped)
            room = max(room - await in_daemon_thread(partial(tokens.count, more.text)), 0)
    if told.briefings or told.dropped:
        await session.append(turn, told)
