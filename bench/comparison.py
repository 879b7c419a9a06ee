"""Treadle against four frameworks, back to back on one core. Draws docs/performance.svg."""

import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from statistics import median
from typing import TypeVar

from bench.harness import chart, contenders, load, machine, script
from bench.harness.contenders import STARTERS, TREADLE, Contender
from bench.harness.fake_model import DELTAS_PER_REPLY, FakeModel, fake_model
from bench.harness.load import LOADS, Load, Sample
from bench.harness.table import Table, verdict

T = TypeVar("T")

MOST_ROUNDS = 5
ROUND_SECONDS = 3
LONG_TURN, QUICK_LONG_TURN = 200, 20
# With its warm-up, a measure gets these seconds. A round begins only if it should end within them.
SECONDS = {"unary": 95, "streamed": 95, "tools": 125, "crowd": 185, "long": 110, "start": 70}

_RATES = {  # the title, and the target
    "unary": ("Unary", 4),
    "streamed": ("Streamed", 3),
    "tools": ("Two tool calls a turn", 3),
    "crowd": (f"{{sessions}} sessions, {script.SLOW_SECONDS * 1000:.0f} ms model", 4),
}
_LONG_TARGET, _START_TARGET, _MEMORY_TARGET = 1 / 6, 2 / 3, 1.25
_PER_SECOND = "turns/s"


@dataclass(frozen=True)
class Result:
    title: str
    unit: str
    target: float  # for Treadle's figure over the best peer's
    values: dict[str, list[float]]  # by server, one for each round
    samples: dict[str, list[Sample]] = field(default_factory=dict)

    @property
    def is_more_better(self) -> bool:
        return self.unit == _PER_SECOND

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(rounds) for name, rounds in self.values.items()}

    def rows(self) -> Iterator[tuple[str, ...]]:
        for name, rounds in self.values.items():
            spread = f"{chart.figure_of(min(rounds))}-{chart.figure_of(max(rounds))}"
            more = load.cells(self.samples[name]) if self.samples else [""] * len(load.COLUMNS)
            yield f"{self.title}, {self.unit}", name, chart.figure_of(median(rounds)), spread, *more

    def judgement(self) -> str:
        """A ratio is taken within a round, where both servers met the same machine."""
        peers = [name for name in self.values if name != TREADLE]
        best = (max if self.is_more_better else min)(peers, key=self.medians.get)
        pairs = list(zip(self.values[TREADLE], self.values[best], strict=True))
        ratio = median(ours / theirs for ours, theirs in pairs)
        is_met = ratio >= self.target if self.is_more_better else ratio <= self.target
        return (
            f"- {self.title}: {ratio:.3g} times {best} (rounds: {len(pairs)}). The target is at "
            f"{'least' if self.is_more_better else 'most'} {self.target:.3g}: {verdict(is_met)}."
        )

    def panel(self) -> chart.Panel:
        better = "more" if self.is_more_better else "less"
        return chart.Panel(self.title, f"{self.unit}; {better} is better", self.medians)


async def run(quick: bool = False) -> Table:
    machine.pin_load(os.getpid())
    versions, results = contenders.peer_versions(), []
    async with fake_model() as model:
        async with AsyncExitStack() as stack:
            servers = {
                name: await stack.enter_async_context(start(model))
                for name, start in STARTERS.items()
            }
            for kind in LOADS:
                results.append(_told(await _rate(kind, servers, model, quick)))
            results.append(_told(await _long_turn(servers, model, quick)))
        # Last, when every server's files are compiled and in the system's cache.
        results += await _starts(model, quick)
    path = machine.CHECKOUT / ("build" if quick else "docs") / "performance.svg"
    caption = [
        "Each server has one core and its own SQLite",
        "store. The model is a fake on loopback.",
        "",
        *versions.split(", "),
    ]
    chart.draw([each.panel() for each in results], "\n".join(caption), path)
    usual, crowd = _shape("unary", quick), _shape("crowd", quick)
    return Table(
        "Against other frameworks",
        ("Measure", "Server", "Median", "Range", *load.COLUMNS),
        [row for result in results for row in result.rows()],
        [
            *(result.judgement() for result in results),
            "",
            f"{usual.sessions} sessions at a time, of {usual.turns} turns each ({crowd.turns} on "
            f"the slow model), with {script.MESSAGE_LENGTH}-character messages. The whole history "
            f"is checked at each call. A stream's {DELTAS_PER_REPLY} deltas arrive together.",
            "Deferred is the server's CPU time from its last answer until it is quiet, less what "
            "it uses when idle. It is added to the clock too.",
            load.LEGEND,
            f"Peers: {versions}. The chart is {path.relative_to(machine.CHECKOUT)}.",
        ],
    )


async def _rate(kind: str, servers: dict[str, Contender], model: FakeModel, quick: bool) -> Result:
    (title, target), end = _RATES[kind], _deadline(kind, quick)
    shape, seconds = _shape(kind, quick), 0 if quick else ROUND_SECONDS
    await load.warm_up(list(servers.values()), shape)
    samples = await _rounds(lambda name: load.measure(servers[name], model, shape, seconds), end)
    rates = _each(samples, lambda sample: sample.turns_per_second)
    return Result(title.format(sessions=shape.sessions), _PER_SECOND, target, rates, samples)


async def _long_turn(servers: dict[str, Contender], model: FakeModel, quick: bool) -> Result:
    number, end = QUICK_LONG_TURN if quick else LONG_TURN, _deadline("long", quick)
    samples = await _rounds(lambda name: load.measure_turn(servers[name], model, number), end)
    times = _each(samples, lambda sample: 1000 / sample.turns_per_second)
    return Result(f"Turn {number} of one session", "ms", _LONG_TARGET, times, samples)


async def _starts(model: FakeModel, quick: bool) -> list[Result]:
    async def start(name: str) -> tuple[float, float]:
        began = time.perf_counter()
        async with STARTERS[name](model) as server:
            await load.converse(server.unary, script.new_session("plain"), range(1))
            seconds = time.perf_counter() - began
            await machine.until_quiet(server.pid)
            return seconds, machine.memory_bytes(server.pid) / 2**20

    starts = await _rounds(start, _deadline("start", quick))
    return [
        Result("Start to first answer", "s", _START_TARGET, _each(starts, lambda pair: pair[0])),
        Result("Idle memory", "MiB", _MEMORY_TARGET, _each(starts, lambda pair: pair[1])),
    ]


async def _rounds(measure: Callable[[str], Awaitable[T]], end: float) -> dict[str, list[T]]:
    """At least one. The order turns about, so that a drifting machine favours no one."""
    found: dict[str, list[T]] = {name: [] for name in STARTERS}
    for number in range(MOST_ROUNDS):
        began = time.perf_counter()
        for name in reversed(found) if number % 2 else found:
            found[name].append(await measure(name))
        now = time.perf_counter()
        if now + (now - began) > end:
            break
    return found


def _shape(kind: str, quick: bool) -> Load:
    whole = LOADS[kind]
    return replace(whole, sessions=whole.sessions // 8, turns=3) if quick else whole


def _deadline(kind: str, quick: bool) -> float:
    return time.perf_counter() + (0 if quick else SECONDS[kind])


def _each(found: dict[str, list[T]], value: Callable[[T], float]) -> dict[str, list[float]]:
    return {name: list(map(value, rounds)) for name, rounds in found.items()}


def _told(result: Result) -> Result:
    print(result.judgement(), file=sys.stderr)
    return result
