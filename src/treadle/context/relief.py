"""Choosing what leaves the view. Pure: it only plans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from msgspec import Struct

from treadle.context.budget import Budget
from treadle.context.conversation import Conversation, Item
from treadle.context.stubs import evicted_stub
from treadle.context.tokens import count

Unit = list[Item]  # leaves whole or not at all: a past turn, or a reply with its results
_L2_HEADER_TOKENS = 50


@dataclass
class Plan:
    stubs: dict[int, str] = field(default_factory=dict)
    folded: list[Item] = field(default_factory=list)
    kept: list[Item] = field(default_factory=list)  # the live question, which a fold passes over
    folds: bool = False  # with nothing folded, it only cuts the summary and the pins to size

    def __bool__(self) -> bool:
        return bool(self.stubs or self.folds)


class Pressure(Struct, frozen=True):
    """How many of our tokens must go for the request to be under each mark."""

    over_target: float
    over_start: float
    over_usable: float
    refused: bool = False  # the provider has said that it does not fit


def plan_relief(conversation: Conversation, budget: Budget, live: int, pressure: Pressure) -> Plan:
    """Oldest first, and in each part of the view results are evicted before anything is folded.

    `live` is the running turn, or 0.
    """
    planner = _Planner(conversation, budget, live)
    old, protected = planner.past_turns()
    *earlier_steps, last_step = planner.live_steps() or [[]]
    planner.shed(old, pressure.over_target)
    planner.fill_batch(old, pressure)
    planner.shed(protected, pressure.over_target)
    if planner.saved < pressure.over_start and _has_outsized_l2(conversation, budget):
        planner.fold([])
    if planner.saved < pressure.over_start:
        planner.shed(earlier_steps, pressure.over_target)
    if pressure.refused:
        planner.evict(last_step[1:], pressure.over_target)
    planner.shed([last_step], pressure.over_usable)
    if planner.saved < pressure.over_usable:  # the question alone is larger than the window
        planner.evict(planner.plan.kept, pressure.over_usable)
    return planner.plan


def plan_by_count(
    conversation: Conversation, budget: Budget, live: int, pressure: Pressure
) -> Plan:
    """For the limits on messages, turns and results. A fold goes to half, so that it is rare."""
    planner = _Planner(conversation, budget, live)
    turns = [turn for part in planner.past_turns() for turn in part]
    messages = sum(map(len, turns))
    keep_turns, keep_messages = len(turns), messages
    if budget.max_turns and len(turns) > budget.max_turns:
        keep_turns = (budget.max_turns + 1) // 2
    if budget.max_messages and messages > budget.max_messages:
        keep_messages = min(budget.max_messages // 2, messages - planner.batch(pressure))
    for index, turn in enumerate(turns):
        is_wanted = len(turns) - index > keep_turns or messages > keep_messages
        if not is_wanted or (messages := messages - len(turn)) < budget.min_messages:
            break
        planner.fold(turn)
    if budget.max_results:
        staying = (item for turn in turns for item in turn if item.seq not in planner.gone)
        whole = [item for item in staying if item.tool and not item.stubbed]
        planner.evict(whole[: -budget.max_results], float("inf"))
    return planner.plan


def plan_compaction(conversation: Conversation, budget: Budget, live: int, keep_turns: int) -> Plan:
    planner = _Planner(conversation, budget, live)
    turns = [turn for part in planner.past_turns() for turn in part]
    for turn in turns[: max(len(turns) - keep_turns, 0)]:
        planner.fold(turn)
    return planner.plan


def _has_outsized_l2(conversation: Conversation, budget: Budget) -> bool:
    """It was made for a larger window."""
    return (fold := conversation.fold) is not None and (
        count(fold.summary) + count(fold.extract) > budget.summary
        or sum(map(count, conversation.pins.values())) > budget.pins
        or conversation.l2_weight.tokens > _largest_l2(conversation, budget)
    )


def _largest_l2(conversation: Conversation, budget: Budget) -> int:
    """The summary may grow to its limit, and pins and active skills come to stand by it."""
    pins, skills = (sum(map(count, of.values())) for of in (conversation.pins, conversation.skills))
    return budget.summary + min(pins, budget.pins) + skills + _L2_HEADER_TOKENS


class _Planner:
    def __init__(self, conversation: Conversation, budget: Budget, live: int) -> None:
        self._conversation, self._budget = conversation, budget
        self._live = [item for item in conversation.items if item.turn == live]
        self._past = conversation.items[: len(conversation.items) - len(self._live)]
        self._stub_tokens: dict[int, int] = {}
        self.plan = Plan(kept=[item for item in self._live if item.message.role == "user"])
        self.gone: set[int] = set()
        self.saved = 0

    def past_turns(self) -> tuple[list[Unit], list[Unit]]:
        """The old ones and the protected ones."""
        turns = [list(items) for _, items in groupby(self._past, lambda item: item.turn)]
        cut = max(len(turns) - self._budget.protected_turns, 0)
        while cut and sum(map(len, turns[cut:])) < self._budget.min_messages:
            cut -= 1
        return turns[:cut], turns[cut:]

    def live_steps(self) -> list[Unit]:
        steps: list[Unit] = []
        for item in self._live:
            if item.message.role == "assistant":
                steps.append([item])
            elif item.message.role == "tool":
                steps[-1].append(item)
        if steps and len(steps[-1]) <= len(steps[-1][0].message.calls):
            steps[-1] = []  # its tools are still running
        return steps

    def shed(self, units: Sequence[Unit], goal: float) -> None:
        self.evict((item for unit in units for item in unit if item.tool), goal)
        for unit in units:
            if unit and self.saved < goal:
                self.fold(unit)

    def batch(self, pressure: Pressure) -> int:
        sizes = self._budget.batches
        if pressure.over_start > 0:
            return sizes.critical
        return sizes.warning if pressure.over_target > 0 else sizes.normal

    def fill_batch(self, units: Sequence[Unit], pressure: Pressure) -> None:
        for unit in units:
            if 0 < len(self.plan.folded) < self.batch(pressure) and unit[0].seq not in self.gone:
                self.fold(unit)

    def evict(self, items: Iterable[Item], goal: float) -> None:
        for item in items:
            if self.saved >= goal:
                return
            if item.seq in self._conversation.pins or item.seq in self.plan.stubs:
                continue
            stub = item.as_stub(evicted_stub(item))
            if not item.stubbed and stub.weight.tokens * 3 <= item.weight.tokens * 2:
                self.plan.stubs[item.seq] = stub.message.text
                self._stub_tokens[item.seq] = stub.weight.tokens
                self.saved += item.weight.tokens - stub.weight.tokens

    def fold(self, unit: Unit) -> None:
        conversation = self._conversation
        if not self.plan.folds:
            self.saved -= _largest_l2(conversation, self._budget) - conversation.l2_weight.tokens
        for item in unit:
            self.plan.stubs.pop(item.seq, None)
            self.saved += self._stub_tokens.get(item.seq, item.weight.tokens)
            self.gone.add(item.seq)
        self.plan.folded += unit
        self.plan.folds = True
