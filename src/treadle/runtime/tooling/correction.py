"""Self-correction: what a turn that goes astray is told, always at the end of its prompt."""

from treadle.core.entries import Ended, Notice
from treadle.core.errors import Code
from treadle.core.model import ANY_TOOL
from treadle.core.progress import Progress
from treadle.spec.agent import ConfigSpec

_IDENTICAL_FAILURES = 2
_FAILURES_TO_WITHDRAW = 5
_NEAR_PERCENT = 80
_LEAST_LIMIT = 5  # below it, a reminder would come with the wrap-up
_DEMANDS = 2
CORRECTIONS = ("nudge", "required", "escalation", "withdrawn", "format", "unknown_ids")


def corrections(progress: Progress, config: ConfigSpec, model_calls: int) -> list[Notice]:
    """Each is given once in a turn, for a tool or for all."""
    notices = []
    for name, streak in progress.tools.streaks.items():
        shown = name[:64]
        if name in progress.noticed("withdrawn"):
            continue
        if config.enable_self_healing and streak.failures >= _FAILURES_TO_WITHDRAW:
            text = f"{shown} failed {streak.failures} times in a row, and is off for this turn."
            notices.append(Notice("withdrawn", f"{text} Go on without it.", name))
        elif (
            config.enable_self_correction
            and streak.identical >= _IDENTICAL_FAILURES
            and name not in progress.noticed("escalation")
        ):
            text = (
                f"The same call to {shown} has failed {streak.identical} times in the same way. "
                "Do not repeat it: change its arguments, use another tool, or say what is wrong."
            )
            notices.append(Notice("escalation", text, name))
    if config.enable_self_correction and not progress.noticed("reminder"):
        notices += _reminder(progress.model_calls, model_calls, "replies") or _reminder(
            progress.tools.executions, config.max_tool_executions, "tool calls"
        )
    return notices


def truncation_failure(progress: Progress, config: ConfigSpec) -> Ended | None:
    if not 0 < config.output_token_cb_threshold <= progress.cut_replies:
        return None
    message = f"The model's tool calls were cut short {progress.cut_replies} times in a row."
    return Ended("failed", Code.FAILED_PRECONDITION, message, "truncated_calls")


def demand(progress: Progress, owed: str) -> Notice | Ended:
    """For a model that answered without the call that its agent requires."""
    what = "a tool" if owed == ANY_TOOL else owed
    if len(progress.noticed("required")) < _DEMANDS:
        return Notice("required", f"Call {what} before you answer.")
    message = f"The model would not call {what}, which tools.require_first demands."
    return Ended("failed", Code.FAILED_PRECONDITION, message, "required_tool")


def demand_format(progress: Progress, flaw: str) -> Notice | Ended:
    """For an answer that does not meet its agent's schema."""
    if len(progress.noticed("format")) < _DEMANDS:
        return Notice("format", f"Answer again, with JSON alone that meets the schema: {flaw}.")
    message = f"The model's answers did not meet llm.output_schema: {flaw}."
    return Ended("failed", Code.FAILED_PRECONDITION, message, "output_schema")


def _reminder(used: int, limit: int, what: str) -> list[Notice]:
    if limit < _LEAST_LIMIT or used * 100 < limit * _NEAR_PERCENT:
        return []
    text = f"This turn has used {used} of its {limit} {what}. Work towards your answer."
    return [Notice("reminder", text)]
