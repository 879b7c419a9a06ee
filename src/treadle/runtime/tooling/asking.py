"""Waiting for a person: to approve a call, answer a question, or say how a call ended."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Struct
from pydantic import Field

from treadle.core.entries import Asked, AskKind, Decided
from treadle.core.tool import ToolContext, ToolError
from treadle.core.tool_names import GATE_TOOL
from treadle.knowledge.scene import SceneContext
from treadle.tools.function import tool

if TYPE_CHECKING:
    from treadle.runtime.session import Session
    from treadle.runtime.turn import Turn

_LONGEST_SECONDS = 7 * 86_400


class Asker(Struct, frozen=True):
    """Asks about one call. After a restart it goes on waiting for what was asked before."""

    session: "Session"
    turn: "Turn"
    call_id: str
    tool: str
    arguments: Mapping[str, Any]
    secrets: Collection[str] = ()

    async def ask(self, about: AskKind, question: str, seconds: float | None) -> Decided:
        session, turn, ledger = self.session, self.turn, self.turn.progress.tools
        if turn.is_trial:  # nobody is disturbed: what is approved does not run
            return Decided(
                "", "approved" if about == "approval" or self.tool == GATE_TOOL else "expired"
            )
        arguments = self._as_shown()
        asked = ledger.asks.get((self.call_id, about))
        if asked is None or asked.arguments != arguments:  # a decision binds those it was shown
            stale = asked
            expiry = None if seconds is None else time.time() + seconds
            name = f"apr_{secrets.token_hex(6)}"
            asked = Asked(name, about, self.call_id, self.tool, arguments, question, expiry)
            if stale:
                await decide(session, turn, Decided(stale.id, "closed"))
            await session.append(turn, asked)
        with turn.paused():
            while asked.id in ledger.undecided:
                left = None if asked.expires_at is None else asked.expires_at - time.time()
                if left is not None and left <= 0:
                    await decide(session, turn, Decided(asked.id, "expired"))
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await session.changed.next().wait()
        return ledger.decisions[asked.id]

    def _as_shown(self) -> str:
        """Only whole arguments are hidden, so that a model cannot hide others by nesting them."""
        shown = {
            name: "[hidden]" if value and (name == "api_key" or name in self.secrets) else value
            for name, value in self.arguments.items()
        }
        return json.dumps(shown, ensure_ascii=False, sort_keys=True)


async def decide(session: "Session", turn: "Turn", decision: Decided) -> bool:
    """Returns whether this was the decision that counts. It is checked under the write lock."""

    def if_still_open() -> list[Decided]:
        asked = turn.progress.tools.undecided.get(decision.id)
        if asked is None:
            return []
        if asked.expires_at is not None and asked.expires_at <= time.time():
            return [Decided(asked.id, "expired")]  # in a stopped turn too, or its asker would spin
        return [] if turn.stopped_by else [decision]

    await session.append_these(turn, if_still_open)
    return turn.progress.tools.decisions.get(decision.id) is decision


@dataclass(frozen=True, kw_only=True)
class CallContext(SceneContext):
    _ask: Callable[[AskKind, str, float | None], Awaitable[Decided]]


@tool(read_only=True, timeout=_LONGEST_SECONDS)
async def contact_human(
    caller: ToolContext,
    question: Annotated[str, Field(min_length=1)],
    request_type: Literal["input", "approval", "decision", "review"] = "input",
    priority: Literal["low", "normal", "high", "critical"] = "normal",
    context: dict[str, Any] | str | None = None,
    timeout_seconds: Annotated[int, Field(ge=1, le=_LONGEST_SECONDS - 1)] = 300,
) -> str:
    """Ask a person, and wait for the answer."""
    assert isinstance(caller, CallContext)
    decision = await caller._ask("question", question, timeout_seconds)
    if decision.verdict == "expired":
        raise ToolError(f"no_answer: nobody answered within {timeout_seconds} s.")
    if decision.verdict == "answered":
        return decision.text
    return f"{decision.verdict.capitalize()}. {decision.text}".strip()
