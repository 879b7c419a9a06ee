"""Having a member grade another's work."""

from typing import Annotated, Any

import msgspec

from treadle.core.entries import Stepped
from treadle.core.json_text import object_in
from treadle.spec.flows import RetrySpec
from treadle.teams.flows.checking import until_usable
from treadle.teams.run import Run, failure_of

_FORM = (
    'Reply with JSON alone: {"score": from 0 to 1, "problems": ["each thing that must change"], '
    '"remark": "one sentence"}. Leave the list empty if nothing must.'
)


class Grade(msgspec.Struct):
    score: Annotated[float, msgspec.Meta(ge=0, le=1)]
    problems: list[str]
    remark: str = ""


async def grade(
    run: Run, step: str, member: str, prompt: str, **terms: Any
) -> tuple[Grade, Stepped]:
    async def check(_: str, done: Stepped) -> tuple[str, str]:
        try:
            _grade_in(done.text)
        except msgspec.DecodeError:
            return done.text, "it is not in the form that was asked for."
        return done.text, ""

    asked, retry = f"{prompt}\n\n{_FORM}", RetrySpec(max_retries=2)
    answer = await until_usable(run, step, member, asked, check, retry, **terms)
    if answer.done.error:
        raise failure_of(answer.done)
    if answer.flaw:
        raise run.failure(step, f"{member} gave no grade in three tries.", cause="model_nonsense")
    return _grade_in(answer.text), answer.done


def _grade_in(text: str) -> Grade:
    return object_in(text, Grade)
