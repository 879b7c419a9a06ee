"""The servers under test, each on the server's core and behind the same two calls."""

import os
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

import aiohttp
import yaml

from bench.harness import machine, script
from bench.harness.calls import weave
from bench.harness.fake_model import FakeModel
from bench.harness.processes import listening_child
from treadle._proto.loom.v1 import weave_pb2
from treadle.testing import Server

Mode = Literal["unary", "streamed"]
MODES: tuple[Mode, ...] = ("unary", "streamed")
Ask = Callable[[str, str], Awaitable[str]]  # from a session and a question to the whole answer

_PEER_PYTHON = machine.CHECKOUT / ".venv-peer" / "bin" / "python"
_PEER_PACKAGES = ("pydantic-ai-slim", "openai", "fastapi", "uvicorn")
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


@dataclass(frozen=True)
class Contender:
    name: str
    pid: int
    ask: dict[Mode, Ask]


def agent_file(name: str, prompt: str, **more: object) -> str:
    spec = {"llm": {"provider": "openai", "model": script.MODEL}, "system_prompt": prompt, **more}
    head = {"apiVersion": "loom/v1", "kind": "Agent", "metadata": {"name": name}}
    return yaml.safe_dump({**head, "spec": spec}, sort_keys=False)


@asynccontextmanager
async def treadle(model: FakeModel) -> AsyncIterator[Contender]:
    """`treadle serve` with its default settings: encrypted, and synchronous=FULL."""

    async def unary(session: str, text: str) -> str:
        return await weave(server, text, session=session)

    async def streamed(session: str, text: str) -> str:
        request = weave_pb2.WeaveRequest(query=text, session_id=session)
        events = [event async for event in server.client.loom.StreamWeave(request)]
        return events[-1].partial_content

    with machine.scratch_folder() as folder:
        server = Server(folder, env=model_variables(model), http=True)
        server.write("agents/assistant.yaml", agent_file("assistant", script.SYSTEM_PROMPT))
        async with server:
            machine.pin_server(server.process.pid)
            yield Contender("Treadle", server.process.pid, {"unary": unary, "streamed": streamed})


@asynccontextmanager
async def pydantic_ai(model: FakeModel) -> AsyncIterator[Contender]:
    if not _PEER_PYTHON.exists():
        raise SystemExit("pydantic-ai has no virtualenv yet. `make bench` builds it.")

    def ask_by(mode: Mode) -> Ask:
        async def ask(session: str, text: str) -> str:
            async with http.post(f"/{mode}", json={"session": session, "text": text}) as response:
                return (await response.text()).splitlines()[-1]

        return ask

    # Built from nothing, so that no proxy or exporter of the caller's comes into play.
    env = {"PATH": os.defpath, **model_variables(model), **_NO_TELEMETRY}
    with machine.scratch_folder() as folder:
        command = str(_PEER_PYTHON), "-m", "bench.harness.peer_app", str(folder / "history.db")
        async with (
            listening_child(*command, env=env) as child,
            aiohttp.ClientSession(child.url, raise_for_status=True) as http,
        ):
            machine.pin_server(child.pid)
            yield Contender("pydantic-ai", child.pid, {mode: ask_by(mode) for mode in MODES})


def peer_versions() -> str:
    code = (
        "import sys, importlib.metadata as m;"
        "print(', '.join(f'{name} {m.version(name)}' for name in sys.argv[1:]))"
    )
    return subprocess.check_output([_PEER_PYTHON, "-c", code, *_PEER_PACKAGES], text=True).strip()


def model_variables(model: FakeModel) -> dict[str, str]:
    return {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "not-a-real-key"}
