"""Half an hour of mixed load with reloads: does anything in the server keep growing?"""

import asyncio
import itertools
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from statistics import median
from typing import NamedTuple

import psutil

from bench.harness import machine
from bench.harness.mixture import CACHED_SESSIONS, WINDOW, Mixture, respond
from bench.harness.table import Table, verdict
from treadle.testing import ScriptedModel, Server

STRETCHES, QUICK_STRETCHES = 60, 6
STRETCH_SECONDS, QUICK_STRETCH_SECONDS = 30, 5
ACTIONS_A_SECOND = 8
MEMORY_SLACK = 0.02

_EDIT_SECONDS = 5
_STRETCHES_A_CHILD = 4
_ACTION_SECONDS = 60
_SHOWN_READINGS = 6


class Reading(NamedTuple):
    memory: float  # MiB
    tasks: int
    threads: int
    descriptors: int
    children: int


class Tally:
    """A failure is counted, and the soak goes on."""

    def __init__(self) -> None:
        self.tried, self.failed = Counter[str](), Counter[str]()

    async def attempt(self, action: Callable[[], Awaitable[None]]) -> None:
        self.tried[action.__name__] += 1
        try:
            async with asyncio.timeout(_ACTION_SECONDS):
                await action()
        except Exception as error:
            self.failed[action.__name__] += 1
            print(f"{action.__name__} failed: {error!r}", file=sys.stderr)


async def run(quick: bool = False) -> Table:
    machine.unpin(os.getpid())
    stretches = QUICK_STRETCHES if quick else STRETCHES
    seconds = QUICK_STRETCH_SECONDS if quick else STRETCH_SECONDS
    tally, readings, chance = Tally(), [], random.Random(0)
    with machine.scratch_folder() as folder:
        async with ScriptedModel() as model:
            model.otherwise = respond
            server = Server(folder, model, http=True)
            mixture = Mixture(server)
            mixture.write_project()
            edits = itertools.cycle(mixture.edits)

            async def edit() -> None:
                for _ in range(seconds // _EDIT_SECONDS):
                    await asyncio.gather(tally.attempt(next(edits)), asyncio.sleep(_EDIT_SECONDS))

            async with server:
                pid = server.process.pid
                began, cpu_before = time.perf_counter(), machine.cpu_seconds(pid)
                for number in range(1, stretches + 1):
                    async with asyncio.TaskGroup() as running:
                        running.create_task(edit())
                        actions, shares = zip(*mixture.actions.items(), strict=True)
                        for action in chance.choices(actions, shares, k=seconds * ACTIONS_A_SECOND):
                            running.create_task(tally.attempt(action))
                            await asyncio.sleep(chance.uniform(0, 2 / ACTIONS_A_SECOND))
                    if number % _STRETCHES_A_CHILD == 0:
                        await tally.attempt(mixture.replace_mcp_child)
                    model.requests.clear()
                    readings.append(await _read(pid, mixture))
                    print(f"{number} of {stretches}: {readings[-1]}", file=sys.stderr)
                elapsed = time.perf_counter() - began
                busy = (machine.cpu_seconds(pid) - cpu_before) / elapsed
    every = stretches // _SHOWN_READINGS
    minutes = [f"{elapsed / 60 * n / stretches:.1f}" for n in range(every, stretches + 1, every)]
    return Table(
        "Soak",
        ("After minute", *minutes, "Levels off"),
        [
            (name, *(f"{each:.0f}" for each in series[every - 1 :: every]), _judged(name, series))
            for name, series in zip(Reading._fields, zip(*readings, strict=True), strict=True)
        ],
        [
            f"Failures: {dict(tally.failed) or 'none'} ({verdict(not tally.failed)}). Done: "
            + ", ".join(f"{name} {count:,}" for name, count in tally.tried.most_common()),
            f"The server used {busy:.0%} of a core. Memory is resident, in MiB. There were "
            f"{stretches} readings, each with the load paused and the server quiet.",
            "A count levels off if its median in the last third is at most its highest in the "
            f"middle third. Memory does if its median grows by at most {MEMORY_SLACK:.0%} between "
            "those two.",
            f"So that all that is bounded fills in the first third, limits.cached_sessions is "
            f"{CACHED_SESSIONS}, and one agent folds in a window of {WINDOW:,} tokens.",
        ],
    )


async def _read(pid: int, mixture: Mixture) -> Reading:
    await machine.until_quiet(pid)
    process = psutil.Process(pid)
    return Reading(
        memory=round(machine.memory_bytes(pid) / 2**20, 1),
        threads=process.num_threads(),
        descriptors=process.num_fds(),
        children=len(machine.children(pid)),
        tasks=await mixture.count_tasks(),  # last, as it takes a turn
    )


def _judged(name: str, series: tuple[float, ...]) -> str:
    third = len(series) // 3
    middle, last = series[-2 * third : -third], series[-third:]
    allowed = median(middle) * (1 + MEMORY_SLACK) if name == "memory" else max(middle)
    rise, is_met = median(last) - median(middle), median(last) <= allowed
    return f"{verdict(is_met)}: {median(last):.1f} ({rise:+.1f}), at most {allowed:.1f}"
