"""Whether a council, after its latest round, has nothing more to settle."""

from statistics import fmean

import msgspec

from treadle.core.json_text import object_in
from treadle.teams.council.lines import key_of, likeness
from treadle.teams.council.sitting import Sitting
from treadle.teams.run import StepFailed

_CONFIDENT = 0.8
_JUDGING = (
    "You judge whether a panel has converged: whether its members' latest statements all come to "
    "the same conclusion. Being sure, or polite, is not agreeing. Reply with JSON alone: "
    '{"converged": true or false, "reason": "one sentence"}.'
)


class _Verdict(msgspec.Struct):
    converged: bool


async def as_configured(sitting: Sitting) -> bool:
    rule = sitting.keys.convergence
    if rule.method == "none" or not any(each.text for each in sitting.rounds[-1]):
        return False
    if rule.method == "judge":
        return await _judged(sitting, rule.judge_agent_id)
    before = {s.member: s.position for said in sitting.rounds[:-1] for s in said if s.text}
    return all(
        each.member in before and likeness(before[each.member], each.position) >= rule.threshold
        for each in sitting.rounds[-1]
        if each.text
    )


async def all_agree(sitting: Sitting) -> bool:
    """In the same words, or else with confidence and in the orchestrator's judgement."""
    said = sitting.rounds[-1]
    if not all("position" in each.sections for each in said):  # silence is not consent
        return False
    if len({key_of(each.position) for each in said}) == 1:
        return True
    is_sure = round(fmean(each.confidence for each in said), 6) >= _CONFIDENT
    return is_sure and await _judged(sitting, "")


async def _judged(sitting: Sitting, judge: str) -> bool:
    """A judge that fails, or writes nonsense, has not said that it converged."""
    run, step = sitting.run, f"round-{len(sitting.rounds)}/(judge)"

    async def consult() -> str:
        try:
            return await run.consult(step, "judging", _JUDGING, sitting.record(), str)
        except StepFailed:
            return ""  # and noted, so that a restart does not take another path

    if judge:
        done = await run.ask(step, judge, f"{_JUDGING}\n\n{sitting.record()}")
        sitting.steps.append((done, "judge"))
        if done.error:
            return False
    said = done.text if judge else await run.once(f"{step}/said", consult, str)
    try:
        return object_in(said, _Verdict).converged
    except msgspec.DecodeError:
        sitting.troubles.append(run.prefix + step)
        return False
