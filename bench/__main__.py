"""python -m bench [--quick] [NAME...]: run the named benchmarks, or all but the soak."""

import argparse
import asyncio
import importlib
import os
import pkgutil

import uvloop

import bench
from bench.harness import machine

_HAVE_A_QUICK_FORM = ("command", "comparison", "reload", "scale", "soak", "streams")
_GIVE_UP_MINUTES, _LONGER = 10, {"comparison": 20, "soak": 40}


async def run_all(names: list[str], quick: bool) -> None:
    print(machine.describe(), flush=True)
    if quick:
        print("QUICK: this shows that the benchmarks work. Its figures and verdicts mean little.")
    for name in names:
        run = importlib.import_module(f"bench.{name}").run
        async with asyncio.timeout(60 * _LONGER.get(name, _GIVE_UP_MINUTES)):
            table = await (run(quick=True) if quick else run())
        print(f"\n{table}", flush=True)


def main() -> None:
    modules = pkgutil.iter_modules(bench.__path__)
    known = [each.name for each in modules if not each.ispkg and each.name != "__main__"]
    parser = argparse.ArgumentParser("python -m bench")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"one of: {', '.join(known)}")
    parser.add_argument("--quick", action="store_true", help="small and short, to see that it runs")
    arguments = parser.parse_args()
    if arguments.quick:
        known = [name for name in known if name in _HAVE_A_QUICK_FORM]
    if unknown := ", ".join(set(arguments.names) - set(known)):
        kind = "quick benchmark" if arguments.quick else "benchmark"
        parser.error(f"no {kind} is named {unknown}. There are: {', '.join(known)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile the source anew
    names = arguments.names or [name for name in known if name != "soak"]
    uvloop.run(run_all(names, arguments.quick))


if __name__ == "__main__":
    main()
