"""Sizes of a live session, counted off the event loop where that takes long."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from treadle.context import tokens
from treadle.context.paging import PageSize
from treadle.context.stubs import OversizeStub, oversize_stub
from treadle.context.tokens import Weight
from treadle.core.tasks import in_daemon_thread
from treadle.runtime.building.agent import Agent
from treadle.runtime.session import Session

T = TypeVar("T")
BRIEFING_SHARE = 2 / 3  # of the room in a turn; the rest is for tools
_QUICK_BYTES = 8_192
_AROUND_A_MESSAGE = 30  # tokens: its role, time or call id
_AROUND_L2 = 50
_BYTES_A_TOKEN = 3  # on the low side
_LEAST_RESULT = 80
_LEAST_QUESTION = 200
_MOST_PART_BYTES = 2_000


async def is_over(session: Session, agent: Agent, mark: int) -> bool:
    frame = agent.frame_for(session.conversation)
    return (
        session.meter.at_most(session.conversation, frame) > mark
        and await estimate(session, agent) > mark
    )


async def estimate(session: Session, agent: Agent) -> int:
    """Of the request that the view would make now."""
    conversation = session.conversation
    frames = agent.frame.weight, agent.frame_for(conversation).weight, conversation.l2_weight
    await _count([*frames, *(item.weight for item in conversation.items)])
    return session.meter.estimate(session.conversation, agent.frame_for(session.conversation))


async def tokens_in_use(session: Session, agent: Agent, reply_tokens: int) -> int:
    """Reasoning counts as output but is not sent again, hence the lesser of the two sizes."""
    conversation = session.conversation
    if measured := conversation.measured:
        return measured.tokens + min(reply_tokens, conversation.size - measured.size)
    return await estimate(session, agent)


def question_limit(session: Session, agent: Agent, *, is_in_view: bool = False) -> int:
    """What is left for a question when everything before it has been folded."""
    conversation, budget = session.conversation, agent.budget
    room = _unfixed(session, agent, budget.ceiling) - _AROUND_A_MESSAGE
    if is_in_view or conversation.items or conversation.l2:
        room -= budget.summary + _AROUND_L2 + (budget.pins if conversation.pins else 0)
        skills = sum(map(tokens.size_of, conversation.skills.values())) // _BYTES_A_TOKEN
        room -= skills and min(skills, agent.skill_tokens)  # more is dropped as the turn starts
    return room


async def new_question_limit(session: Session, agent: Agent, *, resets: bool) -> int:
    """It leaves room for the skills that must follow it."""
    limit, active = question_limit(session, agent), () if resets else session.conversation.skills
    owed = await agent.skills.owed_tokens(active, agent.model.window) if agent.skills else 0
    if not owed:
        return limit
    beside = int(owed / BRIEFING_SHARE) + _AROUND_A_MESSAGE
    return max(
        question_limit(session, agent, is_in_view=True) - beside, min(limit, _LEAST_QUESTION)
    )


async def result_limit(session: Session, agent: Agent, calls: int) -> int:
    """Each result's share of what is left beside the live question and the reply that asked."""
    return max(await room_in_turn(session, agent) // calls - _AROUND_A_MESSAGE, _LEAST_RESULT)


async def room_in_turn(session: Session, agent: Agent) -> int:
    """Beside what no fold can take from the live turn."""
    conversation, budget, live = session.conversation, agent.budget, session.live_turn
    staying = [
        item.weight
        for item in conversation.items
        if item.turn == live and item.message.role == "user"
    ]
    if conversation.items[-1].message.role != "user":
        staying.append(conversation.items[-1].weight)
    taken = sum(weight.size for weight in staying)
    if taken > budget.usable // 10:
        await _count(staying)
        taken = sum(weight.tokens for weight in staying)
    return question_limit(session, agent) - taken


def page_size(agent: Agent, limit: int) -> PageSize:
    budget = agent.budget
    page = max(budget.result, _LEAST_RESULT)
    part_bytes = min(page - 40, budget.result_bytes // 2, _MOST_PART_BYTES)
    return PageSize(min(page, limit), budget.result_bytes, part_bytes)


async def stub_if_over(
    text: str, limit: int, max_bytes: int | None, preview: int
) -> OversizeStub | None:
    def decide() -> OversizeStub | None:
        is_within = (max_bytes is None or tokens.size_of(text) <= max_bytes) and tokens.fits(
            text, limit
        )
        if is_within:
            return None
        stub = oversize_stub(text, min(limit, preview), max_bytes)
        return stub if tokens.size_of(stub.numbered(0)) < tokens.size_of(text) else None

    if len(text) <= min(limit, max_bytes or limit) // (1 if text.isascii() else 4):
        return None
    return await _computed(decide, len(text))


def _unfixed(session: Session, agent: Agent, mark: int) -> int:
    meter = session.meter
    return int((mark - max(meter.offset, 0)) / meter.scale) - agent.budget.fixed


async def _count(weights: Sequence[Weight]) -> None:
    if uncounted := [weight for weight in weights if not weight.is_counted]:
        size = sum(weight.size for weight in uncounted)
        await _computed(lambda: [weight.tokens for weight in uncounted], size)


async def _computed(work: Callable[[], T], size: int) -> T:
    return work() if size <= _QUICK_BYTES and tokens.is_ready() else await in_daemon_thread(work)
