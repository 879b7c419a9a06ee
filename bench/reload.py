"""The time from a save's last write until a Weave call is answered under the new prompt."""

import asyncio
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from bench.harness import machine
from bench.harness.calls import weave
from bench.harness.contenders import agent_file
from bench.harness.table import Table, verdict
from treadle.testing import ScriptedModel, Server

FILE_COUNTS = (1, 1_000)
SAVES, QUICK_SAVES = 15, 2
TARGET_MS = 250

_PROBE_PAUSE_SECONDS = 0.005
_GIVE_UP_SECONDS = 15
_LONGEST_REST_SECONDS = 0.3


def save_in_place(file: Path, text: str) -> None:
    file.write_text(text)


def save_by_rename(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}.tmp")
    draft.write_text(text)
    draft.replace(file)


_WAYS_TO_SAVE = {"in place": save_in_place, "rename": save_by_rename}


async def run(quick: bool = False) -> Table:
    machine.pin_load(os.getpid())
    rows, saves = [], QUICK_SAVES if quick else SAVES
    for count in FILE_COUNTS:
        for way, times in (await _measure_project(count, saves)).items():
            figures = f"{median(times):.0f}", f"{max(times):.0f}"
            rows.append((f"{count:,}", way, *figures, verdict(max(times) <= TARGET_MS)))
    return Table(
        "Reload latency",
        ("Agent files", "Save", "Median ms", "Max ms", f"Max within {TARGET_MS} ms"),
        rows,
        [
            f"{saves} saves a row, each timed until the first reply under the new prompt. Calls "
            f"are {_PROBE_PAUSE_SECONDS * 1000:.0f} ms apart.",
            "The times include the server's wait for the file to stop changing.",
        ],
    )


async def _measure_project(file_count: int, saves: int) -> dict[str, list[float]]:
    with machine.scratch_folder() as folder:
        async with ScriptedModel() as model:
            model.otherwise = lambda request: request.system
            server = Server(folder, model)
            for name in (f"agent-{number}" for number in range(file_count)):
                server.write(f"agents/{name}.yaml", agent_file(name, "The first prompt."))
            async with server:
                machine.pin_server(server.process.pid)
                await weave(server, "Warm up.", agent="agent-0")
                return {
                    way: await _time_saves(server, save, file_count, saves)
                    for way, save in _WAYS_TO_SAVE.items()
                }


async def _time_saves(
    server: Server, save: Callable[[Path, str], None], file_count: int, saves: int
) -> list[float]:
    chance, milliseconds = random.Random(0), []
    for number in range(saves):
        # Uneven rests, so that saves do not fall into step with the server's own polling.
        await asyncio.sleep(chance.uniform(0, _LONGEST_REST_SECONDS))
        name, prompt = f"agent-{chance.randrange(file_count)}", f"{save.__name__} {number}."
        save(server.root / "agents" / f"{name}.yaml", agent_file(name, prompt))
        saved = time.perf_counter()
        async with asyncio.timeout(_GIVE_UP_SECONDS):
            while prompt not in await weave(server, "Your prompt?", agent=name):
                await asyncio.sleep(_PROBE_PAUSE_SECONDS)
        milliseconds.append(1000 * (time.perf_counter() - saved))
    return milliseconds
