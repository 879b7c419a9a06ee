"""Refusing a model call that a budget cannot pay for."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from treadle.core.errors import Code, TreadleError
from treadle.core.model import ModelRequest, Usage
from treadle.core.units import DAY
from treadle.providers.model import Model
from treadle.runtime.payer import Payer
from treadle.spec.budget import AllowanceSpec, BudgetSpec
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.store.usage import UsageFilter, UsageStore

SPENT, UNKNOWN_PRICE = REFUSALS = "budget", "unknown_price"  # the causes of its errors
_SPANS = {
    "turn": ("this turn", "Ask for less at a time"),
    "session": ("this session", "Start another session"),
    "agent_per_day": ("this agent today", "Wait until 00:00 UTC"),
    "user_per_day": ("this user today", "Wait until 00:00 UTC"),
}
_NO_PRICE = "Set llm.price, or give the budget in tokens."
_MICRO = 1_000_000  # holds are whole numbers, so that they add up to nothing again


class _Limit(NamedTuple):
    span: str
    whose: str
    allowance: AllowanceSpec
    account: Hashable  # what is counted: a turn, a session, or a UsageFilter


@dataclass
class Budgets:
    store: UsageStore
    of_server: Callable[[], BudgetSpec]

    def __post_init__(self) -> None:
        self._held: Counter[tuple[Hashable, str]] = Counter()  # for the calls under way

    def apply_to(self, payer: Payer) -> bool:
        return bool(payer.agent.spec.budget.model_fields_set or self.of_server().model_fields_set)

    @asynccontextmanager
    async def allowing(
        self, payer: Payer, model: Model, request: ModelRequest
    ) -> AsyncIterator[None]:
        """Holds the call's estimate until the block, which stores its true cost, has ended."""
        limits = list(self._limits(payer))
        prompt = Usage(request.rough_tokens())
        at_most = Usage(prompt.input, request.settings.max_tokens or 0)
        hold: Counter[tuple[Hashable, str]] = Counter()
        for limit in limits:
            hold[limit.account, "tokens"] = at_most.total
            hold[limit.account, "dollars"] = int((model.cost(at_most) or 0) * _MICRO)
        # Before the store is read, so that a call that ends meanwhile counts twice, and not never.
        others = {key: self._held[key] for key in hold}
        self._held.update(hold)
        try:
            for limit in limits:
                tokens, dollars = await self._spent(limit, payer)
                tokens += others[limit.account, "tokens"]
                dollars += others[limit.account, "dollars"] / _MICRO
                _check(limit, model, prompt, tokens, dollars)
            yield
        finally:
            self._held.subtract(hold)
            for key in hold:
                if not self._held[key]:
                    del self._held[key]

    def _limits(self, payer: Payer) -> Iterable[_Limit]:
        today = int(time.time() // DAY)
        for whose, budget in (("agent", payer.agent.spec.budget), ("server", self.of_server())):
            only = payer.agent_id if whose == "agent" else None
            accounts = {
                "turn": payer.turn,
                "session": payer.session,
                "agent_per_day": UsageFilter(today, today, agent_id=payer.agent_id),
                "user_per_day": UsageFilter(today, today, payer.owner, only),
            }
            for span, allowance in budget:
                if allowance and accounts[span]:
                    yield _Limit(span, whose, allowance, accounts[span])

    async def _spent(self, limit: _Limit, payer: Payer) -> tuple[int, float]:
        if isinstance(limit.account, UsageFilter):
            totals = await self.store.totals(limit.account)
            return (totals[0].usage.total, totals[0].cost) if totals else (0, 0)
        if limit.span == "turn" and payer.turn:
            return payer.turn.progress.usage.total, payer.turn.progress.cost
        record = payer.session.record if payer.session else None
        return (record.tokens, record.cost) if record else (0, 0)


def _check(limit: _Limit, model: Model, prompt: Usage, tokens: int, dollars: float) -> None:
    allowed, key = limit.allowance, f"the {limit.whose}'s budget.{limit.span}"
    cost = model.cost(prompt)
    if allowed.tokens is not None and tokens + prompt.input > allowed.tokens:
        sums = f"{allowed.tokens:,} tokens", f"{tokens:,}", f"{prompt.input:,}"
    elif allowed.dollars is None:
        return
    elif cost is None:
        message = f"The price of {model.label} is unknown, so {key} cannot be kept. {_NO_PRICE}"
        raise TreadleError(Code.FAILED_PRECONDITION, message, UNKNOWN_PRICE)
    elif dollars + cost > allowed.dollars:
        sums = f"${allowed.dollars:g}", f"${dollars:.4f}", f"${cost:.4f}"
    else:
        return
    what, fix = _SPANS[limit.span]
    message = (
        f"The budget of {sums[0]} for {what} has run out: {sums[1]} spent or in use, and the next "
        f"call takes about {sums[2]}. {fix}, or raise {key}."
    )
    raise TreadleError(Code.RESOURCE_EXHAUSTED, message, SPENT)


def warn_of_unknown_prices(
    definition: Definition, of_server: BudgetSpec, models: Iterable[Model], report: Report
) -> None:
    allowances = (each for budget in (definition.spec.budget, of_server) for _, each in budget)
    if any(each and each.dollars is not None for each in allowances):
        for label in sorted({model.label for model in models if model.price is None}):
            message = f"the price of {label} is unknown, so a budget in dollars refuses its calls."
            report.warn(definition.place("budget"), f"{message} {_NO_PRICE}")
