"""Running one action under its contract: time, retries, cost and the form of its result."""

import asyncio
import threading
from collections.abc import Callable
from typing import NamedTuple

from treadle.core.entries import Briefed, Outcome
from treadle.core.tasks import cancel_or_abandon, in_daemon_thread
from treadle.core.text import well_formed
from treadle.core.tool import (
    Action,
    Contract,
    OutcomeUnknown,
    Output,
    ToolContext,
    ToolError,
    ToolFault,
)
from treadle.spec.tools import ExecutorSpec
from treadle.tools.output import output_problem

_LONGEST_PAUSE_SECONDS = 10


class Attempt(NamedTuple):
    outcome: Outcome
    text: str
    found: tuple[str, ...] = ()
    is_fault: bool = False  # of the tool or its service, not of the call
    retries: int = 0
    briefed: Briefed | None = None


class Purse:
    """What one tool has charged in a turn. Tools charge from their own threads."""

    def __init__(self, spent: float, limit: float | None) -> None:
        self._spent, self._limit, self._lock = spent, limit, threading.Lock()

    def account(self, charges: list[float]) -> Callable[[float], None]:
        def charge(dollars: float) -> None:
            if not 0 <= dollars < float("inf"):
                raise ValueError("a charge is a number of dollars, from 0 up")
            with self._lock:
                if self._limit is not None and round(self._spent + dollars, 9) > self._limit:
                    raise ToolError(f"max_cost: this tool may spend ${self._limit:g} in one turn.")
                self._spent += dollars
                charges.append(dollars)

        return charge


async def attempt(
    action: Action, contract: Contract, context: ToolContext, settings: ExecutorSpec
) -> Attempt:
    """A call that may have taken effect is tried again only if that is safe."""
    retries = contract.retries
    if retries is None:
        retries = settings.max_retries if contract.is_repeatable else 0
    seconds, in_doubt = contract.timeout or settings.timeout_seconds, None
    for number in range(retries + 1):
        if number:
            pause = settings.retry_delay_ms / 1000 * 2 ** (number - 1)
            await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
        tried = await _within(action, context, contract.cost, seconds)
        in_doubt = tried if tried.outcome == "unknown" else in_doubt
        if not tried.is_fault or (in_doubt and not contract.is_repeatable):
            break
    if in_doubt and tried.outcome == "error" and not contract.read_only:
        # The failure of a later try does not show that the earlier one had no effect.
        tried = in_doubt._replace(text=f"{in_doubt.text} A later try failed: {tried.text}")
    tried = tried._replace(retries=number)
    if tried.outcome == "unknown":
        if contract.read_only:
            return tried._replace(outcome="error")
        text = tried.text.removeprefix("outcome_unknown: ")
        caution = "" if "taken effect" in text else " It may have taken effect."
        return tried._replace(text=f"outcome_unknown: {text}{caution}")
    if tried.outcome == "ok" and (schema := contract.output_schema):
        text = tried.text
        if problem := await in_daemon_thread(lambda: output_problem(schema, text)):
            why = f"invalid_output: the tool ran, but its result breaks its contract: {problem}."
            return tried._replace(outcome="invalid", text=why, is_fault=True)
    return tried


def describe(error: BaseException) -> str:
    try:
        text = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    return well_formed(text)


async def _within(action: Action, context: ToolContext, cost: float, seconds: float) -> Attempt:
    """In its own task, as users' code may swallow a cancellation."""
    task = asyncio.create_task(_caught(action, context, cost))
    try:
        if (await asyncio.wait([task], timeout=seconds))[0]:
            return task.result()
    finally:
        if not task.done():
            await cancel_or_abandon([task])
    return Attempt("unknown", f"timeout: there was no result after {seconds:g} s.", is_fault=True)


async def _caught(action: Action, context: ToolContext, cost: float) -> Attempt:
    try:
        context.charge(cost)
        result = await action.run(context)
    except GeneratorExit:
        raise
    except BaseException as raised:  # if it was we who cancelled, nobody reads this
        error = raised
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        is_fault = isinstance(error, ToolFault) or not isinstance(error, ToolError)
        outcome: Outcome = "unknown" if isinstance(error, OutcomeUnknown) else "error"
        return Attempt(outcome, describe(error), is_fault=is_fault)
    text, found, briefed = result if isinstance(result, Output) else Output(result)
    return Attempt("ok", well_formed(text), found, briefed=briefed)
