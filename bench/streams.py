"""Thousands of streams that are open at once on a slow model: the memory that each takes."""

import asyncio
import os
import time
from collections import Counter
from contextlib import AsyncExitStack

import grpc

from bench.harness import contenders, load, machine, script
from bench.harness.fake_model import fake_model
from bench.harness.table import Table, verdict
from treadle._proto.loom.v1 import weave_pb2
from treadle.client import Client

STREAMS, QUICK_STREAMS = 5_000, 300
STREAMS_A_CONNECTION = 100
TARGET_KB = 100

_OPENING_AT_ONCE = 200
_HOLD_SECONDS = script.DRIP_SECONDS + 1  # so that each gets another delta
_GIVE_UP_SECONDS = 400


class Streams:
    def __init__(self) -> None:
        self.open, self.errors = 0, Counter[str]()
        self._opening = asyncio.Semaphore(_OPENING_AT_ONCE)

    async def take(self, client: Client, has_begun: asyncio.Event) -> None:
        session = script.new_session("drip")
        request = weave_pb2.WeaveRequest(
            query=script.question(session, 0), session_id=session, agent_id=script.agent_of(session)
        )
        try:
            async with self._opening:
                call, text = client.loom.StreamWeave(request, timeout=_GIVE_UP_SECONDS), ""
                while not text and (event := await call.read()) is not grpc.aio.EOF:
                    text = event.partial_content
            has_begun.set()
            self.open += 1
            try:
                while (event := await call.read()) is not grpc.aio.EOF:
                    text = event.partial_content
            finally:
                self.open -= 1
            if text != script.answer(session, 0):
                self.errors["a wrong answer"] += 1
        except grpc.aio.AioRpcError as error:
            self.errors[error.code().name] += 1
        finally:
            has_begun.set()


async def run(quick: bool = False) -> Table:
    machine.pin_load(os.getpid())
    count, streams = QUICK_STREAMS if quick else STREAMS, Streams()
    async with (
        fake_model() as model,
        contenders.treadle_server(model) as server,
        AsyncExitStack() as stack,
    ):
        pid = server.process.pid
        warm = contenders.over_loom(contenders.TREADLE, pid, server.client)
        await load.warm_up([warm], load.LOADS["streamed"])
        clients = [
            await stack.enter_async_context(Client(server.address, token="", tls=False))
            for _ in range(count // STREAMS_A_CONNECTION)
        ]
        before, began = machine.memory_bytes(pid), time.perf_counter()
        async with asyncio.TaskGroup() as group:
            begun = [asyncio.Event() for _ in range(count)]
            for number, has_begun in enumerate(begun):
                group.create_task(streams.take(clients[number % len(clients)], has_begun))
            for has_begun in begun:
                await has_begun.wait()
            opening, cpu_before = time.perf_counter() - began, machine.cpu_seconds(pid)
            await asyncio.sleep(_HOLD_SECONDS)
            busy = (machine.cpu_seconds(pid) - cpu_before) / _HOLD_SECONDS
            held, still_open = machine.memory_bytes(pid), streams.open
            await model.release()
        await machine.until_quiet(pid)
        after = machine.memory_bytes(pid)
    each_kb, errors = (held - before) / max(still_open, 1) / 1000, streams.errors
    return Table(
        "Open streams",
        ("Measure", "Result", "Target", "Verdict"),
        [
            ("Open at once", f"{still_open:,}", f"{count:,}", verdict(still_open == count)),
            ("Errors", f"{dict(errors) or 0}", "0", verdict(not errors)),
            ("KB each", f"{each_kb:.1f}", f"under {TARGET_KB}", verdict(each_kb < TARGET_KB)),
        ],
        [
            f"Resident memory was {before / 2**20:.0f} MiB before, {held / 2**20:.0f} with all "
            f"open for {_HOLD_SECONDS} s, and {after / 2**20:.0f} once all had ended.",
            f"Each stream is a StreamWeave in a new session, {STREAMS_A_CONNECTION} on a "
            f"connection, and gets a delta every {script.DRIP_SECONDS} s. Opening them took "
            f"{opening:.1f} s, and holding them {busy:.0%} of a core.",
        ],
    )
