"""Undoing the completed steps of a failed turn, the last first."""

from contextlib import suppress
from typing import Any

from treadle.core.entries import Compensation, Judged
from treadle.core.ledger import Step
from treadle.core.text import clip_bytes
from treadle.core.tool import Action, Tool, ToolError, parse_arguments
from treadle.runtime.building.kit import Kit
from treadle.runtime.tooling.attempts import Attempt, attempt, describe
from treadle.runtime.tooling.tool_call import Workshop
from treadle.tools.output import json_or_text

_TEXT_BYTES = 64 * 1024


def to_undo(steps: list[Step], kit: Kit) -> list[Step]:
    return [step for step in reversed(steps) if kit.compensator(step.call.name)]


async def compensate(shop: Workshop) -> None:
    """One that fails does not stop the others. Like any call, it runs at most once."""
    ledger, kit = shop.turn.progress.tools, shop.agent.kit
    for step in to_undo(ledger.steps, kit):
        undo, earlier = kit.compensator(step.call.name), ledger.compensations.get(step.seq)
        assert undo is not None
        if earlier and earlier.outcome:
            continue
        if isinstance(undo, str):
            name, done = undo, Attempt("error", f'unknown_tool: there is no "{undo}".')
        elif earlier and not undo.contract.is_repeatable:
            name, done = undo.schema.name, Attempt("unknown", "The server stopped during it.")
        else:
            name, done = undo.schema.name, await _undo(shop, step, undo)
        text = clip_bytes(done.text, _TEXT_BYTES)
        await shop.session.append(shop.turn, Compensation(step.seq, name, done.outcome, text))


async def _undo(shop: Workshop, step: Step, undo: Tool) -> Attempt:
    name = undo.schema.name
    try:
        action = _prepared(shop.tools[step.call.name], step, undo)
    except Exception as error:
        return Attempt("error", describe(error))
    if ruling := shop.judge_undo(undo, action):
        await shop.session.append(
            shop.turn, Judged(step.call.id, name, ruling.verdict, ruling.rule)
        )
        if ruling.verdict == "deny":
            return Attempt("denied", f"denied: {ruling.rule} forbids this call.")
        if ruling.verdict == "ask":
            why = f"denied: {ruling.rule} wants an approval, which a failed turn cannot ask for."
            return Attempt("denied", why)
    await shop.session.append(shop.turn, Compensation(step.seq, name))
    asker = shop.asker(step.call, action)
    context = shop.context(undo, asker, step.reply_seq, [])
    return await attempt(action, undo.contract, context, shop.policy.server.executor)


def _prepared(tool: Tool, step: Step, undo: Tool) -> Action:
    """It gets what it takes of the step's arguments and `result`, and needs of that's fields."""
    parameters, parsed = undo.schema.parameters, json_or_text(step.result)
    fields = parsed if isinstance(parsed, dict) else {}
    known = tool.prepare(parse_arguments(step.call.arguments)).arguments
    for name in parameters.get("required", ()):
        if known.get(name) is None and name in fields:
            known[name] = fields[name]

    def with_result(result: Any) -> Action:
        offered, taken = {"result": result} | known, parameters.get("properties", {})
        return undo.prepare({name: offered[name] for name in taken if name in offered})

    with suppress(ToolError):
        return with_result(parsed)
    return with_result(step.result)
