"""A wide fork-join against one call, on a model that takes a while."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from statistics import median

import yaml

from bench.harness import machine
from bench.harness.calls import weave
from bench.harness.contenders import agent_file
from bench.harness.table import Table, verdict
from treadle._proto.loom.v1 import workflow_pb2
from treadle.testing import RecordedRequest, ScriptedModel, Server

WIDTH = 100
MODEL_SECONDS = 0.2
ROUNDS = 15
TARGET = 2
_REST_SECONDS = 1.5  # in which the search index takes in what came before


async def run() -> Table:
    machine.pin_load(os.getpid())
    spec = {"type": "fork-join", "prompt": "A question.", "agent_ids": ["member"] * WIDTH}
    with machine.scratch_folder() as folder:
        async with ScriptedModel() as model:
            model.otherwise = _slowly
            server = Server(folder, model, http=True)
            server.write("agents/member.yaml", agent_file("member", "Be brief."))
            workflow = {"kind": "Workflow", "metadata": {"name": "wide"}, "spec": spec}
            server.write("workflows/wide.yaml", yaml.safe_dump(workflow))
            async with server:
                machine.pin_server(server.process.pid)
                await _fork_join(server)  # which opens the connections to the model
                rounds = [
                    (
                        await _ms(lambda: weave(server.client, "A question.")),
                        await _ms(lambda: _fork_join(server)),
                    )
                    for _ in range(ROUNDS)
                ]
    single, wide = zip(*rounds, strict=True)
    ratio = median(wide) / median(single)
    return Table(
        "Fork-join",
        ("Call", "Median ms", "Max ms", "Times one call", f"Under {TARGET}"),
        [
            ("One Weave", f"{median(single):.0f}", f"{max(single):.0f}", "", ""),
            (
                f"{WIDTH} ways",
                f"{median(wide):.0f}",
                f"{max(wide):.0f}",
                f"{ratio:.2f}",
                verdict(ratio < TARGET),
            ),
        ],
        [f"{ROUNDS} rounds after a warm-up, on a model that takes {MODEL_SECONDS * 1000:.0f} ms."],
    )


async def _slowly(request: RecordedRequest) -> str:
    await asyncio.sleep(MODEL_SECONDS)
    return "An answer."


async def _fork_join(server: Server) -> None:
    request = workflow_pb2.ExecuteWorkflowRequest(workflow_ref="wide")
    result = (await server.client.loom.ExecuteWorkflow(request)).result
    assert [each.output for each in result.agent_results] == ["An answer."] * WIDTH


async def _ms(work: Callable[[], Awaitable[object]]) -> float:
    await asyncio.sleep(_REST_SECONDS)
    began = time.perf_counter()
    await work()
    return 1000 * (time.perf_counter() - began)
