"""How far a turn followed the plan that it showed."""

from treadle.core.checks import FINAL_ANSWER, PRESENT_PLAN, PlanReport, PlanStep, StepStatus
from treadle.core.entries import RETRIEVAL_TOOLS
from treadle.core.ledger import Ledger
from treadle.core.text import shorten
from treadle.core.tool import parse_arguments
from treadle.knowledge.checks.tools import Plan

# Nobody plans these, so using them is no departure.
_ASIDES = (FINAL_ANSWER, PRESENT_PLAN, "tool_search", "manage_skills", "load_pattern")


def plan_report(ledger: Ledger) -> PlanReport | None:
    """Of the last plan, which gets credit for what was done under an earlier one."""
    shown = [step for step in ledger.steps if step.call.name == PRESENT_PLAN]
    if not shown:
        return None
    plans = [Plan.model_validate(parse_arguments(step.call.arguments)) for step in shown]
    # By reply, as the calls of one reply have no order.
    calls = sorted(
        (step.reply_seq, step.call.name)
        for step in ledger.steps
        if step.reply_seq >= shown[0].reply_seq
    )
    planned = {name for plan in plans for step in plan.steps for name in step.tools}
    unplanned = {name for _, name in calls} - planned - {*_ASIDES, *RETRIEVAL_TOOLS}
    steps, reached = [], 0
    for step in plans[-1].steps:
        tools = tuple(name for name in dict.fromkeys(step.tools) if name != FINAL_ANSWER)
        taken = {name: at for name in tools if (at := _take(calls, name, reached))}
        status: StepStatus
        if not tools:
            status = "unchecked"
        elif missing := set(tools) - taken.keys():
            status = "skipped" if missing.isdisjoint(ledger.streaks) else "failed"
        elif min(taken.values()) < reached:
            status = "out_of_order"
        else:
            status, reached = "done", max(taken.values())
        steps.append(PlanStep(shorten(step.description, 300), tools, status))
    return PlanReport(shorten(plans[-1].title, 200), tuple(steps), tuple(sorted(unplanned)))


def _take(calls: list[tuple[int, str]], tool: str, reached: int) -> int:
    """Uses a call up: the first that is in order, else the first of all. 0 if there is none."""
    times = [at for at, name in calls if name == tool]
    if not times:
        return 0
    chosen = next((at for at in times if at >= reached), times[0])
    calls.remove((chosen, tool))
    return chosen
