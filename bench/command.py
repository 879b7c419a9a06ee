"""A client command, against the least that Python can do to ask the same over gRPC."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from bench.harness import contenders, machine
from bench.harness.fake_model import fake_model
from bench.harness.table import Table, verdict

ROUNDS, QUICK_ROUNDS = 30, 3
TARGET_RATIO = 1.5

_BARE = """\
import sys, grpc
with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    print(channel.unary_unary("/loom.v1.LoomService/ListAgents")(b""))
"""


async def run(quick: bool = False) -> Table:
    machine.pin_load(os.getpid())
    async with fake_model() as model, contenders.treadle_server(model) as server:
        treadle = str(Path(sys.executable).with_name("treadle"))
        commands = {
            "Bare Python": [sys.executable, "-c", _BARE, server.address],
            "`treadle agents list`": [treadle, "agents", "list", "--server", server.address],
        }
        _, *rounds = [
            [_ms(command, server.env) for command in commands.values()]
            for _ in range(1 + (QUICK_ROUNDS if quick else ROUNDS))
        ]
    ratio = median(ours / bare for bare, ours in rounds)
    return Table(
        "A client command",
        ("Command", "Median ms", "Range"),
        [
            (name, f"{median(times):.0f}", f"{min(times):.0f}-{max(times):.0f}")
            for name, times in zip(commands, zip(*rounds, strict=True), strict=True)
        ],
        [
            f"{ratio:.2f} times as long. The target is at most {TARGET_RATIO}: "
            f"{verdict(ratio <= TARGET_RATIO)}.",
            f"{len(rounds)} rounds after a warm-up, each process from its start to its exit. "
            "The bare one imports grpc, calls ListAgents and prints the reply's bytes.",
        ],
    )


def _ms(command: list[str], env: dict[str, str]) -> float:
    began = time.perf_counter()
    output = subprocess.check_output(command, env=env, text=True, timeout=60)
    if "assistant" not in output:
        raise RuntimeError(f"{command[0]} did not list the agent: {output!r}")
    return 1000 * (time.perf_counter() - began)
