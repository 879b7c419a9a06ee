"""The servers under test, each on the server's core and behind the same two calls."""

import asyncio
import inspect
import os
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import yaml

from bench.harness import machine, script, tools
from bench.harness.calls import stream_weave, weave
from bench.harness.fake_model import FakeModel
from bench.harness.processes import listening_child
from treadle.client import Client
from treadle.testing import Server

Ask = Callable[[str, str], Awaitable[str]]  # from a session and a question to the whole answer

TREADLE = "Treadle"
_PEERS = {  # each one's module in peers/, and its package
    "pydantic-ai": ("pydantic_ai", "pydantic-ai-slim"),
    "openai-agents": ("openai_agents", "openai-agents"),
    "LangGraph": ("langgraph", "langgraph"),
    "agno": ("agno", "agno"),
}
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "AGNO_TELEMETRY": "false",
}


@dataclass
class Contender:
    name: str
    pid: int | None  # without it, neither CPU time nor deferred work is seen
    unary: Ask
    streamed: Ask
    idle_share: float = 0  # of a core, which it uses with nothing to do


def agent_file(name: str, prompt: str, **more: object) -> str:
    spec = {"llm": {"provider": "openai", "model": script.MODEL}, "system_prompt": prompt, **more}
    head = {"apiVersion": "loom/v1", "kind": "Agent", "metadata": {"name": name}}
    return yaml.safe_dump({**head, "spec": spec}, sort_keys=False)


def model_variables(model: FakeModel) -> dict[str, str]:
    return {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "not-a-real-key"}


def over_loom(name: str, pid: int | None, client: Client) -> Contender:
    def ask(call: Callable[..., Awaitable[str]], session: str, text: str) -> Awaitable[str]:
        return call(client, text, session=session, agent=script.agent_of(session))

    return Contender(name, pid, partial(ask, weave), partial(ask, stream_weave))


@asynccontextmanager
async def treadle_server(model: FakeModel) -> AsyncIterator[Server]:
    """`treadle serve` with its default settings: encrypted, synchronous=FULL, and indexing."""
    with machine.scratch_folder() as folder:
        server = Server(folder, env=model_variables(model), http=True)
        source = ["import treadle", inspect.getsource(tools)]
        for agent, functions in script.AGENTS.items():
            names = [each.__name__ for each in functions]
            source += [f"{name} = treadle.tool({name})" for name in names]
            custom = [{"implementation": f"tools/shop.py:{name}"} for name in names]
            more = {"tools": {"custom": custom}} if custom else {}
            server.write(f"agents/{agent}.yaml", agent_file(agent, script.SYSTEM_PROMPT, **more))
        server.write("tools/shop.py", "\n".join(source))

        async def pin_from_the_start() -> None:
            while not server.process:
                await asyncio.sleep(0.001)
            machine.pin_server(server.process.pid)

        pinning = asyncio.create_task(pin_from_the_start())
        async with server:
            await pinning
            yield server


@asynccontextmanager
async def treadle(model: FakeModel) -> AsyncIterator[Contender]:
    async with treadle_server(model) as server:
        yield over_loom(TREADLE, server.process.pid, server.client)


@asynccontextmanager
async def _peer(name: str, model: FakeModel) -> AsyncIterator[Contender]:
    async def ask(route: str, session: str, text: str) -> str:
        question = {"agent": script.agent_of(session), "session": session, "text": text}
        async with http.post(route, json=question) as response:
            return await response.text("utf-8")

    # Built from nothing, so that no proxy or exporter of the caller's comes into play.
    env = {"PATH": os.defpath, **model_variables(model), **_NO_TELEMETRY}
    with machine.scratch_folder() as folder:
        command = str(_python(name)), "-m", f"bench.harness.peers.{_PEERS[name][0]}"
        database, unlimited = str(folder / "history.db"), partial(aiohttp.TCPConnector, limit=0)
        async with (
            listening_child(*command, database, env=env, pin=machine.pin_server) as child,
            aiohttp.ClientSession(child.url, connector=unlimited(), raise_for_status=True) as http,
        ):
            yield Contender(name, child.pid, partial(ask, "/unary"), partial(ask, "/streamed"))


STARTERS: dict[str, Callable[[FakeModel], AbstractAsyncContextManager[Contender]]] = {
    TREADLE: treadle,
    **{name: partial(_peer, name) for name in _PEERS},
}


def peer_versions() -> str:
    def version(name: str, package: str) -> str:
        code = f"from importlib.metadata import version; print(version({package!r}))"
        return subprocess.check_output([_python(name), "-c", code], text=True).strip()

    return ", ".join(f"{name} {version(name, package)}" for name, (_, package) in _PEERS.items())


def _python(name: str) -> Path:
    python = machine.CHECKOUT / ".venv-peer" / _PEERS[name][0] / "bin" / "python"
    if not python.exists():
        raise SystemExit(f"{name} has no virtualenv yet. `make bench` builds it.")
    return python
