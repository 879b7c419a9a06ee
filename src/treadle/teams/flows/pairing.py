"""One agent writes and another reviews, until the review finds nothing."""

from difflib import unified_diff
from typing import Any

from treadle.core.tasks import in_daemon_thread
from treadle.spec.flows import PairSpec
from treadle.teams.flows.grading import Grade, grade
from treadle.teams.prompts import listed, paragraphs
from treadle.teams.run import Outcome, Run, result_of

_LINES_COMPARED = 2_000


async def pair_programming(run: Run, keys: PairSpec) -> Outcome:
    task = paragraphs(
        f"The task: {run.fill(keys.task)}",
        keys.language and f"The language: {run.fill(keys.language)}",
        listed("The criteria", [run.fill(each) for each in keys.quality_criteria]),
    )
    pair = [keys.driver_agent_id, keys.navigator_agent_id]
    versions, reviews, results, cycles = [""], [Grade(0, [])], [], list[dict[str, Any]]()
    for number in range(1, keys.review_cycles + 1):
        (driver, navigator), code = pair, versions[-1]
        sent_back = (
            code and f"The code so far:\n{code}\n\n{listed('To mend', reviews[-1].problems)}"
        )
        prompt = paragraphs(task, sent_back, "Reply with the whole code, and nothing else.")
        written = await run.must(f"cycle-{number}/write", driver, prompt)
        prompt = paragraphs(task, f"Review this code:\n{written.text}")
        review, reviewed = await grade(run, f"cycle-{number}/review", navigator, prompt)
        versions.append(written.text)
        reviews.append(review)
        results += [result_of(written), result_of(reviewed, review.score)]
        cycles.append(
            {"cycle_number": number, "driver_agent_id": driver, "navigator_agent_id": navigator}
        )
        if not review.problems:
            break
        pair = pair[::-1] if keys.swap_roles else pair
    left = reviews[-1].problems
    diffs = await in_daemon_thread(lambda: list(map(_diff, versions, versions[1:])))
    for cycle, diff, before, review in zip(cycles, diffs, reviews, reviews[1:], strict=False):
        cycle["code_diff"] = diff
        cycle["comments"] = [
            {"comment": each, "resolved": each not in left} for each in review.problems
        ]
        cycle["improvements"] = [each for each in before.problems if each not in review.problems]
    raised = dict.fromkeys(each for review in reviews for each in review.problems)
    details = {
        "code": versions[-1],
        "cycles": cycles,
        "quality_score": reviews[-1].score,
        "resolved_issues": [each for each in raised if each not in left],
        "remaining_suggestions": left,
    }
    metadata: dict[str, object] = {"cycles": len(cycles), "approved": not left}
    return Outcome(versions[-1], results, metadata, {"pair_programming_result": details})


def _diff(old: str, new: str) -> str:
    before, after = (text.splitlines()[:_LINES_COMPARED] for text in (old, new))
    return "\n".join(unified_diff(before, after, "before", "after", lineterm=""))
