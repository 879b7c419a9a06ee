"""Having an agent choose a branch."""

import re
from collections.abc import Sequence

from treadle.core.entries import Stepped
from treadle.spec.flows import ConditionalSpec
from treadle.teams.flows.checking import until_usable
from treadle.teams.run import Run, failure_of

_NEGATED = r" (?:not|no|non|never|\w+n t)(?: \w+)?"
_WORD = re.compile(r"[^\W_]+")


async def choose_branch(
    run: Run, keys: ConditionalSpec, labels: Sequence[str], has_default: bool
) -> tuple[str | None, Stepped]:
    """The label, or None for the default branch, and what the agent said."""

    async def check(_: str, done: Stepped) -> tuple[str, str]:
        label = label_in(done.text, labels)
        return (done.text, "it does not name one branch.") if label is None else (label, "")

    wanted, prompt = f"Answer with one of: {', '.join(labels)}.", run.fill(keys.condition_prompt)
    agent, retry = keys.condition_agent_id, keys.retry_policy
    answer = await until_usable(run, "condition", agent, prompt, check, retry, wanted)
    if answer.done.error:
        raise failure_of(answer.done)
    if answer.flaw and not has_default:
        why = f'{agent} named none of {", ".join(labels)}, or several. Add a "default_branch".'
        raise run.failure("condition", why)
    return None if answer.flaw else answer.text, answer.done


def label_in(reply: str, labels: Sequence[str]) -> str | None:
    """The one that the reply is, else that its first line is, else the only one among its words."""
    if exact := [label for label in labels if label.casefold() == reply.strip().casefold()]:
        return exact[0]
    worded = {_worded(label): label for label in labels if _worded(label).strip()}
    if (first := _worded(reply.strip().partition("\n")[0])) in worded:
        return worded[first]
    text, found = _worded(reply[:10_000]), []
    for words in sorted(worded, key=len, reverse=True):  # "not urgent" hides the "urgent" in it
        if re.search(_NEGATED + re.escape(words), text):
            text = text.replace(words, "  ")
        elif words in text:
            text = text.replace(words, "  ")
            found.append(worded[words])
    return found[0] if len(found) == 1 else None


def _worded(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.casefold()))} "
