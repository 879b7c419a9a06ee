"""Refusing a model call that a budget cannot pay for."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from treadle.core.errors import Code, TreadleError
from treadle.core.identity import TRIAL_USER
from treadle.core.model import ModelRequest, Usage
from treadle.core.units import DAY
from treadle.providers.model import Model
from treadle.runtime.models.payer import Payer
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn
from treadle.spec.budget import AllowanceSpec, BudgetSpec
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.store.scope import as_server
from treadle.store.usage import UsageFilter, UsageStore

SPENT, UNKNOWN_PRICE = REFUSALS = "budget", "unknown_price"  # the causes of its errors
_TOMORROW = "Wait until 00:00 UTC"
_SPANS = {
    "turn": ("this turn", "Ask for less at a time"),
    "session": ("this session", "Start another session"),
    "agent_per_day": ("this agent today", _TOMORROW),
    "user_per_day": ("this user today", _TOMORROW),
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
        above = (turn.agent for turn in payer.turn.ancestors()) if payer.turn else ()
        budgets = (agent.spec.budget for agent in (payer.agent, *above) if agent)
        return any(each.model_fields_set for each in (self.of_server(), *budgets))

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
                tokens, dollars = await self._spent(limit.account)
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
        today, is_trial = int(time.time() // DAY), payer.owner == TRIAL_USER
        for whose, budget in (("agent", payer.agent.spec.budget), ("server", self.of_server())):
            only = payer.agent_id if whose == "agent" else None
            accounts = {
                "turn": payer.turn,
                "session": payer.session,
                "agent_per_day": UsageFilter(today, today, agent_id=payer.agent_id),
                "user_per_day": None if is_trial else UsageFilter(today, today, payer.owner, only),
            }
            yield from _of(whose, budget, accounts)
        for above in payer.turn.ancestors() if payer.turn else ():
            accounts = {"turn": above, "session": above.home}
            yield from _of("server", self.of_server(), accounts)
            if above.agent:
                yield from _of(above.agent.spec.name, above.agent.spec.budget, accounts)

    async def _spent(self, account: Hashable) -> tuple[int, float]:
        if isinstance(account, UsageFilter):
            with as_server():  # an agent's day is that of all its users
                totals = await self.store.totals(account)
            return (totals[0].usage.total, totals[0].cost) if totals else (0, 0)
        if isinstance(account, Turn):
            sums = [(account.progress.usage.total, account.progress.cost), account.spent_below]
        else:
            assert isinstance(account, Session)
            sums = [turn.spent_below for turn in account.turns]
            sums += [(account.record.tokens, account.record.cost)] if account.record else []
        return sum(tokens for tokens, _ in sums), sum(dollars for _, dollars in sums)


def _of(whose: str, budget: BudgetSpec, accounts: Mapping[str, Hashable]) -> Iterable[_Limit]:
    for span, allowance in budget:
        if allowance and accounts.get(span):
            yield _Limit(span, whose, allowance, accounts[span])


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


def is_spent_for_today(error: TreadleError) -> bool:
    return error.cause == SPENT and _TOMORROW in error.message


def warn_of_unknown_prices(
    definition: Definition, of_server: BudgetSpec, models: Iterable[Model], report: Report
) -> None:
    allowances = (each for budget in (definition.spec.budget, of_server) for _, each in budget)
    if any(each and each.dollars is not None for each in allowances):
        for label in sorted({model.label for model in models if model.price is None}):
            message = f"the price of {label} is unknown, so a budget in dollars refuses its calls."
            report.warn(definition.place("budget"), f"{message} {_NO_PRICE}")
