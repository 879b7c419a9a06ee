"""One call, from the model's words to its result: checked, judged, approved and run."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from treadle.core.entries import Body, Briefed, Decided, Judged, ToolResult, ToolStarted
from treadle.core.logs import log
from treadle.core.model import ToolCall
from treadle.core.records import digest_of
from treadle.core.text import shorten
from treadle.core.tool import Action, Tool, ToolError, parse_arguments
from treadle.runtime.building.agent import Agent
from treadle.runtime.releasing.trial import NOT_RUN, Made, is_harmless
from treadle.runtime.scenes import scene_of_turn
from treadle.runtime.services import Services
from treadle.runtime.session import Session
from treadle.runtime.tooling.asking import Asker, CallContext
from treadle.runtime.tooling.attempts import Attempt, Purse, attempt, describe
from treadle.runtime.tooling.looking import look
from treadle.runtime.turn import Turn
from treadle.tools.host import RUNTIME_TOOLS
from treadle.tools.policy import Policy, Ruling, is_named, names_of

_LOST = "outcome_unknown: the server stopped during this call. It may have taken effect."
_NAMES_SHOWN = 100


@dataclass(frozen=True)
class Workshop:
    """What the calls of one turn share."""

    session: Session
    turn: Turn
    agent: Agent
    services: Services
    tools: Mapping[str, Tool]
    purses: dict[str, Purse] = field(default_factory=dict)

    @property
    def policy(self) -> Policy:
        """The server's part as it is now: a revision does not pin it."""
        return Policy(self.services.host.settings().spec.tools, self.agent.spec.tools)

    def judge(self, tool: Tool, action: Action) -> Ruling | None:
        is_ours = tool.schema.name in RUNTIME_TOOLS
        return self.policy.judge(tool, action.arguments, self._results_of, is_ours=is_ours)

    def judge_undo(self, tool: Tool, action: Action) -> Ruling | None:
        return self.policy.judge_undo(tool, action.arguments, self._results_of)

    def asker(self, call: ToolCall, action: Action) -> Asker:
        return Asker(self.session, self.turn, call.id, call.name, action.arguments, action.secrets)

    def context(
        self, tool: Tool, asker: Asker, reply_seq: int, charges: list[float]
    ) -> CallContext:
        name, record = tool.schema.name, self.session.record
        assert record is not None
        spent = self.turn.progress.tools.spent.get(name, 0)
        purse = self.purses.setdefault(name, Purse(spent, tool.contract.max_cost))
        identity = record.number, record.created_at, reply_seq, asker.call_id, name
        return CallContext(
            record.owner,
            record.id,
            asker.call_id,
            self.agent.spec.name,
            digest_of(repr(identity).encode())[:32],
            purse.account(charges),
            partial(look, self.services.models, self.session, self.turn, self.agent),
            _scene=partial(scene_of_turn, self.services, self.session, self.turn, self.agent),
            _ask=asker.ask,
        )

    def _results_of(self, pattern: str) -> Iterator[str]:
        for step in self.turn.progress.tools.steps:
            tool = self.tools.get(step.call.name)
            if tool and is_named(names_of(tool), [pattern]):
                yield step.result


class PlannedCall:
    """`opening` is committed first, together with that of the calls beside it."""

    def __init__(self, shop: Workshop, call: ToolCall) -> None:
        self._shop, self._call = shop, call
        self._was_begun = call.id in shop.turn.progress.tools.begun  # by an earlier process
        self._charges: list[float] = []
        self._seconds = 0.0
        self._refusal: Attempt | None = None
        self._ruling: Ruling | None = None
        self.opening: list[Body] = []
        if shop.turn.trial:
            shop.turn.trial.calls.append(self._as_made())
        try:
            self._tool = self._find()
            self._action = self._tool.prepare(parse_arguments(call.arguments))
        except Exception as error:  # a validator is users' code too
            self._refusal = Attempt("skipped", describe(error))
            self.opening = [ToolStarted(call.id)]
            return
        self._asker = shop.asker(call, self._action)
        if not self._was_begun:
            self.opening = self._judged()
            if self._ruling is None or self._ruling.verdict == "allow":
                self.opening.append(ToolStarted(call.id))

    async def result(self) -> tuple[ToolResult, Briefed | None]:
        done, call = await self._outcome(), self._call
        result = ToolResult(
            call.id,
            call.name,
            done.outcome,
            done.text,
            int(self._seconds * 1000),
            found=done.found,
            cost=sum(self._charges),
            retries=done.retries,
        )
        return result, done.briefed

    async def _outcome(self) -> Attempt:
        if self._refusal:
            return Attempt("unknown", _LOST) if self._was_begun else self._refusal
        contract = self._tool.contract
        if self._was_begun:
            done = await self._begin() if contract.is_repeatable else Attempt("unknown", _LOST)
        elif self._ruling is None or self._ruling.verdict == "allow":
            done = await self._run()
        else:
            done = await self._refused(self._ruling) or await self._begin()
        while done.outcome == "unknown" and contract.on_unknown == "ask":
            question = f"Did {self._call.name} take effect? {shorten(done.text, 300)}"
            decision = await self._asker.ask("unknown", question, None)
            done = await self._begin() if decision.verdict == "retry" else _as_told(decision)
        return done

    def _find(self) -> Tool:
        name, tools = self._call.name, self._shop.tools
        if name in self._shop.turn.progress.noticed("withdrawn"):
            raise ToolError(f"withdrawn: {name} kept failing, and is off for this turn.")
        if name not in tools:
            shown = sorted(tools.keys() - self._shop.agent.kit.deferred.keys())[:_NAMES_SHOWN]
            known = ", ".join(shown) or "none"
            raise ToolError(f'unknown_tool: there is no "{name[:64]}". The tools are: {known}.')
        return tools[name]

    def _as_made(self) -> Made:
        tool, arguments = self._shop.tools.get(self._call.name), {}
        with suppress(ToolError):
            arguments = parse_arguments(self._call.arguments)
        return Made(names_of(tool) if tool else [self._call.name], arguments)

    def _in_trial(self) -> Attempt | None:
        """None if the tool may really run."""
        trial = self._shop.turn.trial
        if trial and (stubbed := trial.stubbed(self._as_made())):
            return stubbed
        is_allowed = self._ruling is None or self._ruling.verdict == "allow"
        if is_allowed and is_harmless(self._tool, self._shop.agent):
            return None
        if trial:
            trial.unanswered.append(self._call.name)
        return NOT_RUN

    def _judged(self) -> list[Body]:
        """The record of policy's verdict, unless that is what it was."""
        before, ruling = self._ruling, self._shop.judge(self._tool, self._action)
        self._ruling = ruling
        if ruling is None or ruling == before:
            return []
        name, agent = self._tool.schema.name, self._shop.agent.spec.name
        if ruling.rule:
            log.info(
                "tool judged", agent=agent, tool=name, verdict=ruling.verdict, rule=ruling.rule
            )
        return [Judged(self._call.id, name, ruling.verdict, ruling.rule)]

    async def _refused(self, ruling: Ruling) -> Attempt | None:
        if ruling.verdict == "deny":
            return _denied(f"{ruling.rule} forbids this call")
        question, seconds = f"Run {self._call.name}?", self._shop.policy.approval_seconds
        decision = await self._asker.ask("approval", question, seconds)
        if decision.verdict == "expired":
            is_unchanged = ruling == self._shop.judge(self._tool, self._action)
            if ruling.allows_silence and is_unchanged:
                return None
            return _denied("nobody approved this call in time")
        if decision.verdict == "approved":
            return None
        return _denied("a person refused this call" + (decision.text and f" ({decision.text})"))

    async def _begin(self) -> Attempt:
        """After a wait or a restart, in which the rules may have changed."""
        shop, judged = self._shop, self._judged()
        if self._ruling and self._ruling.verdict == "deny":
            await shop.session.append(shop.turn, *judged)
            is_lost = self._call.id in shop.turn.progress.tools.begun
            return (
                Attempt("unknown", _LOST)
                if is_lost
                else _denied(f"{self._ruling.rule} forbids this call")
            )
        await shop.session.append(shop.turn, *judged, ToolStarted(self._call.id))
        return await self._run()

    async def _run(self) -> Attempt:
        shop, tool = self._shop, self._tool
        if shop.turn.is_trial and (done := self._in_trial()):
            return done
        settings, breakers = shop.policy.server.executor, shop.agent.breakers
        key = shop.session.key.owner, tool.schema.name  # one user's calls lock out no other's
        if shop.agent.spec.config.enable_self_correction and (
            wait := breakers.wait_for(key, settings)
        ):
            why = f"circuit_open: {key[1]} keeps failing, and rests for {math.ceil(wait)} s more."
            return Attempt("error", f"{why} The tool did not run.")
        context = shop.context(tool, self._asker, shop.turn.progress.tools.reply_seq, self._charges)
        began = time.monotonic()
        done = await attempt(self._action, tool.contract, context, settings)
        self._seconds += time.monotonic() - began
        breakers.record(key, is_fault=done.is_fault)
        return done


def _denied(why: str) -> Attempt:
    return Attempt("denied", f"denied: {why}. The tool did not run.")


def _as_told(decision: Decided) -> Attempt:
    if decision.verdict == "done":
        return Attempt("ok", decision.text or "An operator confirms that the call took effect.")
    return Attempt(
        "error", f"failed: an operator says that it had no effect. {decision.text}".strip()
    )
