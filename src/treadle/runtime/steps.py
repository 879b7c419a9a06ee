"""What a turn does next: a pure function of how far it has come."""

from collections.abc import Sequence

from msgspec import Struct

from treadle.core.checks import STOPPED, Checks
from treadle.core.entries import (
    Answered,
    Body,
    Checked,
    Compensation,
    Decided,
    Ended,
    Failing,
    Notice,
    Reply,
    ToolResult,
)
from treadle.core.model import ToolCall
from treadle.core.progress import Progress
from treadle.core.text import shorten
from treadle.runtime.tooling.correction import (
    corrections,
    demand,
    demand_format,
    truncation_failure,
)
from treadle.spec.agent import ConfigSpec


class CallModel(Struct, frozen=True):
    with_tools: bool


class RunTools(Struct, frozen=True):
    calls: Sequence[ToolCall]


class Review(Struct, frozen=True):
    """Check the answer."""


class Record(Struct, frozen=True):
    bodies: Sequence[Body]


def next_step(
    progress: Progress, config: ConfigSpec
) -> CallModel | RunTools | Review | Record | Ended:
    """Ended says how the turn has ended, or has to."""
    if ending := progress.ended or progress.failing:
        return ending
    if progress.answered:
        return Review()
    if calls := progress.tools.open_calls:
        refusals = _refusals(progress, config)
        return Record(refusals) if refusals else RunTools(calls)
    if progress.wrapping_up or not progress.model_calls:
        return CallModel(with_tools=not progress.wrapping_up)
    if failure := truncation_failure(progress, config):
        return failure
    assert progress.question is not None
    model_calls = allowed(config, "max_turns", progress.question.max_rounds)
    if limit := _reached_limit(progress, config, model_calls):
        request = (
            f"This turn has reached its limit of {limit}, so no more tools can run. Answer now "
            "with what you have found, and say what is left undone."
        )
        return Record([Notice("wrap_up", request)])
    notices = corrections(progress, config, model_calls)
    return Record(notices) if notices else CallModel(with_tools=True)


def after_reply(
    progress: Progress,
    reply: Reply,
    owed_call: str,
    flaw: str = "",
    to_check: Answered | None = None,
) -> list[Body]:
    """What goes into one commit with a reply. `flaw` is how it breaks llm.output_schema."""
    if reply.calls:
        return []
    if not (reply.text.strip() or flaw) and progress.wrapping_up:
        answer = "The turn reached its limit before the model gave an answer. Ask it to go on."
        return [Notice("no_answer", answer), Ended("completed")]
    owed_call = "" if progress.wrapping_up else owed_call
    if owed_call or flaw:
        response = demand(progress, owed_call) if owed_call else demand_format(progress, flaw)
        return [Failing(response) if isinstance(response, Ended) else response]
    if not reply.text.strip() and reply.stop == "end" and not progress.noticed("nudge"):
        return [Notice("nudge", "Your reply was empty. Please answer now.")]
    return [to_check or Ended("completed")]


def after_review(progress: Progress, checks: Checks) -> list[Body]:
    """Nothing, if the answer was sent back."""
    return [Checked(checks), Ended("completed")] if progress.answered else []


def allowed(config: ConfigSpec, key: str, requested: int | None) -> int:
    """A request may go beyond a default, but not beyond what the agent's file says."""
    configured: int = getattr(config, key)
    if requested is None:
        return configured
    return min(requested, configured) if key in config.model_fields_set else requested


def closing(progress: Progress, ending: Ended) -> list[Body]:
    """The entries that end a turn early."""
    if progress.ended:
        return []
    if progress.answered and not progress.failing:
        return after_review(progress, STOPPED)
    ledger, bodies = progress.tools, loose_ends(progress, ending)
    undone = []
    for step in reversed(ledger.steps):
        if done := ledger.compensations.get(step.seq):
            if done.outcome is None:
                bodies.append(Compensation(step.seq, done.tool, "unknown"))
            how = "undone" if done.outcome == "ok" else f"not surely undone: {done.text}"
            undone.append(shorten(f"- {step.call.name} (msg:{step.seq}) was {how}", 200))
    if undone:
        bodies.append(Notice("undone", "\n".join(["That turn failed, and so:", *undone])))
    return [*bodies, progress.failing or ending]


def loose_ends(progress: Progress, ending: Ended) -> list[Body]:
    """What leaves no question open, and no call without a result."""
    ledger = progress.tools
    bodies: list[Body] = [Decided(name, "closed") for name in ledger.undecided]
    for call in ledger.open_calls:
        if call.id not in ledger.begun:
            text = "not_run: the turn ended before this call started."
            bodies.append(ToolResult(call.id, call.name, "skipped", text))
        elif ending.outcome == "cancelled":
            text = "cancelled: the turn was cancelled during this call. It may have taken effect."
            bodies.append(ToolResult(call.id, call.name, "cancelled", text))
        else:
            text = "outcome_unknown: the turn ended during this call. It may have taken effect."
            bodies.append(ToolResult(call.id, call.name, "unknown", text))
    return bodies


def _reached_limit(progress: Progress, config: ConfigSpec, model_calls: int) -> str | None:
    if progress.model_calls >= model_calls:
        return f"{model_calls} model calls"
    if progress.tools.executions >= config.max_tool_executions:
        return f"{config.max_tool_executions} tool calls"
    return None


def _refusals(progress: Progress, config: ConfigSpec) -> list[ToolResult]:
    reply = progress.last_reply
    assert reply is not None
    room = config.max_tool_executions - progress.tools.executions + len(progress.tools.begun)
    refusals = []
    for index, call in enumerate(reply.calls):
        if call.id in progress.tools.answered:
            continue
        if reply.stop != "end":
            why = "truncated: the reply was cut short. Make the call again, with less in it."
        elif index >= config.max_iterations:
            why = f"turn_limit_exceeded: one reply may hold {config.max_iterations} calls."
        elif index >= room:
            why = f"turn_limit_exceeded: one turn may run {config.max_tool_executions} calls."
        else:
            continue
        refusals.append(ToolResult(call.id, call.name, "skipped", f"{why} This one did not run."))
    return refusals
