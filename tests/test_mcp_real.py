"""Real MCP servers, which .ci/install-mcp-servers puts under .tools/."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import AsyncExitStack, suppress

import pytest
from cli_support import Treadle
from mcp_support import agent_using, alive, degraded, mock, offered, pids_in, results, server_file
from support import ROOT
from test_docs import examples

from treadle._proto.loom.v1 import mcp_pb2 as pb
from treadle.testing import call, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

PYTHON_BIN = ROOT / ".tools/mcp-python/bin"
EVERYTHING = ROOT / ".tools/mcp-node/node_modules/.bin/mcp-server-everything"
# server-everything has no setting for its address, and would listen on every interface.
ON_LOOPBACK = """
const { Server } = require("node:net"), listen = Server.prototype.listen;
Server.prototype.listen = function (port) {
  return listen.call(this, Number(port), "127.0.0.1", () => console.log("port", this.address().port));
};
"""
NEWEST = """
import socket, sys, uvicorn
from typing import Annotated
from mcp.server.mcpserver import Context, MCPServer
from pydantic import Field

server = MCPServer("newest")

@server.tool()
async def grow(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})], ctx: Context) -> str:
    server.add_tool(lambda: 1, name="grown")
    await ctx.notify_tools_changed()
    return f"{region} {ctx.protocol_version}"

if sys.argv[1] == "stdio":
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    print("port", listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
"""


@pytest.fixture
def installed():
    if not (ROOT / ".tools/mcp-servers.installed").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs the MCP servers that .ci/install-mcp-servers installs")


@pytest.fixture
async def listen():
    """Starts a program that prints "port N", and returns it with that port."""

    async def stop(process):
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    async with AsyncExitStack() as stack:

        async def start(*command, port=0):
            process = await asyncio.create_subprocess_exec(
                *command,
                env={"PATH": os.environ["PATH"], "PORT": str(port)},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            stack.push_async_callback(stop, process)
            async for line in process.stdout:
                if line.startswith(b"port "):
                    return process, int(line.split()[1])
            pytest.fail(f"{command} did not start")

        yield start


async def test_the_manuals_example_with_the_time_server(installed, serve, model):
    files, _ = examples(ROOT / "docs/mcp.md")
    server = await serve(files, env={"PATH": f"{PYTHON_BIN}{os.pathsep}{os.environ['PATH']}"})
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address})
    assert "convert_time" in (await treadle("mcp", "tools", "time")).out
    assert "healthy" in (await treadle("mcp", "test")).out

    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    converted, wrong = await results(
        server,
        model,
        call("time_convert_time", {"time": "01:30", **zones}),
        call("time_get_current_time", {"timezone": "Mars/Olympus"}),
        agent="clock",
    )
    assert "T10:30:00+09:00" in converted and "Invalid timezone" in wrong
    assert await degraded(server, "clock") == ""


async def test_the_git_server(installed, serve, model, tmp_path):
    repo = tmp_path / "repo"
    subprocess.run(["git", "init", "--quiet", repo], check=True)
    (repo / "a.txt").write_text("a")
    git = {"command": str(PYTHON_BIN / "mcp-server-git"), "args": ["--repository", str(repo)]}
    servers = {"git": git | {"exclude": ["git_reset"], "required": True}}
    server = await serve({"treadle.yaml": server_file(servers), **agent_using("git")})

    where = {"repo_path": str(repo)}
    *_, log = await results(
        server,
        model,
        call("git_git_add", {"files": ["a.txt"], **where}),
        call("git_git_commit", {"message": "Add the letter a", **where}),
        call("git_git_log", where),
    )
    assert "Add the letter a" in log and "git_git_reset" not in model.requests[-1].tools
    assert await degraded(server) == ""


@pytest.mark.parametrize(
    ("transport", "mode", "path"),
    [
        ("stdio", "stdio", ""),
        ("streamable-http", "streamableHttp", "/mcp"),
        ("sse", "sse", "/sse"),
        ("http", "sse", "/sse"),
    ],
)
async def test_the_everything_server(
    installed, serve, model, listen, tmp_path, transport, mode, path
):
    keys, command = {"command": str(EVERYTHING), "args": [mode]}, ()
    if path:
        (tmp_path / "loopback.cjs").write_text(ON_LOOPBACK)
        command = ("node", "--require", tmp_path / "loopback.cjs", EVERYTHING, mode)
        process, port = await listen(*command)
        keys = {"url": f"http://127.0.0.1:{port}{path}"}
    servers = {"all": keys | {"transport": transport, "timeout_seconds": 3, "required": True}}
    server = await serve({"treadle.yaml": server_file(servers), **agent_using("all")})

    added, image, weather, links, slow, echoed = await results(
        server,
        model,
        call("all_get-sum", {"a": 2, "b": 3}),
        call("all_get-tiny-image"),
        call("all_get-structured-content", {"location": "Chicago"}),
        call("all_get-resource-links"),
        call("all_trigger-long-running-operation", {"duration": 60, "steps": 60}),
        call("all_echo", {"message": "héllo 🧵"}),
    )
    assert "is 5" in added and "[image: image/png, " in image and "[link to " in links
    assert "temperature" in json.loads(weather)
    assert "no result after 3 s" in slow and "héllo 🧵" in echoed
    assert await degraded(server) == ""

    if command:
        process.kill()
        await process.wait()
        await listen(*command, port=port)

        async def is_back():
            reply = await server.client.loom.GetMCPServer(pb.GetMCPServerRequest(server_name="all"))
            return reply.connected

        await eventually(is_back, 60)
        assert await results(server, model, call("all_echo", {"message": "a"})) == ["Echo: a"]
    assert await server.stop() == 0
    assert "Traceback" not in server.log and "héllo" not in server.log


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_newest_protocol(serve, model, listen, tmp_path, transport):
    (script := tmp_path / "newest.py").write_text(NEWEST)
    keys = {"command": sys.executable, "args": [str(script), transport]}
    if transport == "http":
        _, port = await listen(keys["command"], *keys["args"])
        keys = {"url": f"http://127.0.0.1:{port}/mcp"}
    servers = {"new": keys | {"required": True}}
    server = await serve({"treadle.yaml": server_file(servers), **agent_using("new")})

    assert await results(server, model, call("new_grow", {"region": "eu"})) == ["eu 2026-07-28"]

    async def has_grown():
        return "new_grown" in await offered(server, model)

    await eventually(has_grown)
    assert await server.stop() == 0 and "Traceback" not in server.log


async def test_a_frozen_server_is_replaced_and_restarts_leak_nothing(serve, model, tmp_path):
    pids = tmp_path / "pids"
    servers = {
        "shop": mock(env={"PIDS": str(pids)}, timeout_seconds=1, connection_timeout_seconds=3)
    }
    server = await serve({"treadle.yaml": server_file(servers), **agent_using("shop")})
    assert "effect" in (await results(server, model, call("shop_freeze")))[0]
    await eventually(lambda: len(pids_in(pids)) > 1, 30)

    async def held_after(restarts):
        for _ in range(restarts):
            request = pb.RestartMCPServerRequest(server_name="shop")
            assert (await server.client.loom.RestartMCPServer(request)).connected
        await eventually(lambda: len(alive(*pids_in(pids))) == 1)
        folders = [f"/proc/{server.process.pid}/{name}" for name in ("fd", "task")]
        return sum(len(os.listdir(each)) for each in folders if os.path.isdir(each))

    early = await held_after(3)
    assert await held_after(100) <= early + 10
