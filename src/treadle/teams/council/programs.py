"""The programs of a council and of a debate."""

from collections import Counter

from treadle.spec.council import CouncilSpec, DebateSpec, MemberSpec
from treadle.teams.council.convergence import all_agree, as_configured
from treadle.teams.council.minutes import minutes
from treadle.teams.council.protocols import RoundPlan
from treadle.teams.council.sitting import Sitting
from treadle.teams.run import Outcome, Run

_COUNCIL_FORM = (
    "End with these lines, and keep the same words for a position that has not changed:\n"
    "POSITION: your conclusion, in a few words\nCONFIDENCE: from 0 to 100"
)
_DEBATE_FORM = (
    "Answer in this form. If you hold the same position as another, use the same words.\n"
    "POSITION: your conclusion, in a few words\nARGUMENTS:\n- one on each line\n"
    "CONFIDENCE: from 0 to 100"
)


async def council(run: Run, keys: CouncilSpec) -> Outcome:
    sitting = Sitting(run, keys, _COUNCIL_FORM, as_configured)
    await sitting.hold()
    # Positions that no longer move need not be the same.
    outcome = minutes(
        sitting, is_agreed=sitting.converged[-1] and keys.convergence.method == "judge"
    )
    outcome.metadata.update(protocol=keys.protocol, converged=sitting.converged[-1])
    return outcome


async def debate(run: Run, keys: DebateSpec) -> Outcome:
    seats, members = Counter[str](), []
    for agent in keys.agent_ids:
        seats[agent] += 1
        name = f"{agent} {seats[agent]}" if seats[agent] > 1 else agent
        members.append(MemberSpec.model_construct(name=name, agent_id=agent))
    as_council = CouncilSpec.model_construct(
        topic=keys.topic,
        members=tuple(members),
        rounds=keys.rounds,
        facilitator_agent_id=keys.moderator_agent_id,
    )
    sitting = Sitting(run, as_council, _DEBATE_FORM, all_agree, _debating)
    await sitting.hold()
    return minutes(sitting, is_agreed=sitting.converged[-1])


def _debating(number: int, rounds: int, members: tuple[str, ...]) -> RoundPlan:
    later = (
        "Keep or change your position. First answer each of the others, on a line that starts "
        '"RESPONSE TO their name:".'
    )
    return RoundPlan(later if number > 1 else "Take a position and argue for it.", at_once=True)
