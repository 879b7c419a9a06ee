"""Aim the load generator at a loom.v1 server that you have started on this machine.

python -m bench.harness.fake_model 8090 &
(start the server, with its OpenAI base URL at http://127.0.0.1:8090/v1)
python -m bench.harness.aim 127.0.0.1:60051 --model-port 8090 --pid PID unary streamed

The server needs the agents of bench/harness/script.py, with its SYSTEM_PROMPT: "assistant", and
for the load "tools", "clerk" with the functions of bench/harness/tools.py. The sessions stay in
its store. Calls go without TLS or a token.
"""

import argparse
import ipaddress

import aiohttp
import grpc
import psutil
import uvloop

from bench.harness import contenders, load
from bench.harness.fake_model import FakeModel
from bench.harness.table import Table
from treadle.client import Client

_LONG, _LONG_TURN = "long", 200
_NAMES = (*load.LOADS, _LONG)


def loopback_address(text: str) -> str:
    """No name is looked up, so what is checked is what is called."""
    host, _, port = text.rpartition(":")
    try:
        ip = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        ip = None
    if not (ip and ip.is_loopback and port.isdecimal() and 0 < int(port) < 2**16):
        raise argparse.ArgumentTypeError(
            f"{text} is not a loopback address with a port, such as 127.0.0.1:60051"
        )
    return f"{ip}:{int(port)}" if ip.version == 4 else f"[::1]:{int(port)}"


async def aim(
    address: str, model_port: int, pid: int | None, names: list[str], seconds: float
) -> Table:
    model, rows = await FakeModel.at(model_port), []
    async with Client(address, token="", tls=False) as client:
        server = contenders.over_loom(address, pid, client)
        for name in names:
            await load.warm_up([server], load.LOADS.get(name, load.Load()))
            if name == _LONG:
                sample = await load.measure_turn(server, model, _LONG_TURN)
            else:
                sample = await load.measure(server, model, load.LOADS[name], seconds)
            more = load.cells([sample]) if pid else ()
            rows.append((name, f"{sample.turns_per_second:.0f}", *more))
    return Table(
        address,
        ("Load", "Turns/s", *(load.COLUMNS if pid else ())),
        rows,
        [load.LEGEND if pid else "Without --pid, work that the server defers is not counted."],
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.harness.aim",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("address", type=loopback_address)
    parser.add_argument("loads", nargs="+", choices=_NAMES)
    parser.add_argument("--model-port", type=int, required=True, help="of the fake model")
    parser.add_argument("--pid", type=int, help="of the server, to count its CPU time")
    parser.add_argument("--seconds", type=float, default=10, help="for each load")
    given = parser.parse_args()
    try:
        print(
            uvloop.run(aim(given.address, given.model_port, given.pid, given.loads, given.seconds))
        )
    except* aiohttp.ClientError:
        parser.error(f"the fake model is not on port {given.model_port}. See --help")
    except* psutil.NoSuchProcess:
        parser.error(f"there is no process {given.pid}")
    except* grpc.aio.AioRpcError as failed:
        first = failed.exceptions[0]
        parser.error(f"a turn failed with {first.code().name}: {first.details()}")


if __name__ == "__main__":
    main()
