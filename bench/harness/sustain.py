"""Keep Treadle alone under a load of the comparison, for a profiler to watch.

python -m bench.harness.sustain unary py-spy record --pid {pid} --output profile.svg

The command starts after the warm-up, with {pid} replaced, and gets SIGINT when the load ends.
"""

import argparse
import os
import signal
import subprocess

import uvloop

from bench.harness import contenders, load, machine
from bench.harness.fake_model import fake_model
from bench.harness.table import Table

_REPORT_SECONDS = 60


async def sustain(name: str, seconds: float, command: list[str]) -> None:
    async with fake_model() as model, contenders.treadle(model) as server:
        await load.warm_up([server], load.LOADS[name])
        machine.pin_load(os.getpid())  # the profiler inherits this, and leaves the server its core
        command = [word.replace("{pid}", str(server.pid)) for word in command]
        profiler = subprocess.Popen(command) if command else None
        try:
            sample = await load.measure(server, model, load.LOADS[name], seconds)
        finally:
            if profiler:
                profiler.send_signal(signal.SIGINT)
                profiler.wait(_REPORT_SECONDS)
    row = name, f"{sample.turns_per_second:.0f}", *load.cells([sample])
    print(Table(f"{sample.turns:,} turns", ("Load", "Turns/s", *load.COLUMNS), [row]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("load", choices=load.LOADS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    uvloop.run(sustain(arguments.load, arguments.seconds, arguments.command))


if __name__ == "__main__":
    main()
