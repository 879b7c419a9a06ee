"""A real `treadle serve` process, on a free loopback port."""

import asyncio
import inspect
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from treadle._proto.loom.v1 import agent_pb2
from treadle.client import Client, Tls
from treadle.providers.variables import VARIABLE_PREFIXES
from treadle.testing.model import ScriptedModel

_START_SECONDS = 60
_OWN_SETTINGS = ("TREADLE_", "LOOM_", "OTEL_", *VARIABLE_PREFIXES)


async def eventually(check: Callable[[], Any], seconds: float = 15) -> Any:
    """Wait until `check`, sync or async, returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        outcome = check()
        if value := await outcome if inspect.isawaitable(outcome) else outcome:
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"still {value!r} after {seconds} s")
        await asyncio.sleep(0.01)


class ServerExited(Exception):
    """The server did not start. The message is its log."""


class Server:
    """Serves `root`, with its store and log in `scratch` (default: under root/.treadle).

    With a scripted model, agents that name no provider, or `openai`, talk to that. With `http`,
    `url` is its HTTP port. `client` calls with the TREADLE_TOKEN and TREADLE_TLS* of `env`.
    `database` is a postgresql:// URL. Servers that share one need the same TREADLE_DB_KEY.
    """

    def __init__(
        self,
        root: Path,
        model: ScriptedModel | None = None,
        *,
        scratch: Path | None = None,
        env: Mapping[str, str] | None = None,
        args: Sequence[str] = (),
        http: bool = False,
        database: str | None = None,
    ) -> None:
        self.root, self.args = root, [*(() if http else ("--http-port", "0")), *args]
        self._scratch = scratch or root / ".treadle" / f"test-{secrets.token_hex(4)}"
        self.data = self._scratch / "data"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_OWN_SETTINGS)}
        self.env["TREADLE_DB_KEY"] = secrets.token_hex(32)
        self.env["AWS_EC2_METADATA_DISABLED"] = "true"
        if model:
            self.env |= {"OPENAI_BASE_URL": model.url, "TREADLE_LLM_PROVIDER": "openai"}
            self.env["TREADLE_LLM_RATE_LIMIT_RETRY_BACKOFF_MS"] = "1"
        if database:
            self.env["TREADLE_DATABASE"] = database
        self.env |= env or {}
        self.address = self.url = ""
        self.process: asyncio.subprocess.Process | None = None
        self._client: Client | None = None

    @property
    def client(self) -> Client:
        assert self._client is not None, "start the server first"
        return self._client

    @property
    def log(self) -> str:
        return (self._scratch / "server.log").read_text(errors="replace")

    async def start(self) -> Self:
        self._scratch.mkdir(parents=True, exist_ok=True)
        with (self._scratch / "server.log").open("ab") as log:
            earlier = len(self.log)
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "treadle", "serve", "--port", "0"),
                *("--dir", str(self.root), "--data", str(self.data), *self.args),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
            )

        def address() -> str:
            assert self.process is not None
            has_exited, text = self.process.returncode is not None, self.log[earlier:]
            if has_exited:
                raise ServerExited(text)
            found, is_whole, _ = text.partition("Treadle is listening on ")[2].partition("\n")
            return found if is_whole else ""

        self.address = await eventually(address, _START_SECONDS)
        self.url = self.log[earlier:].partition("HTTP is at ")[2].partition("\n")[0]
        token, tls = self.env.get("TREADLE_TOKEN", ""), Tls.from_variables(self.env)
        self._client = Client(self.address, token=token, tls=tls)
        return self

    async def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Returns the exit status."""
        assert self.process is not None
        if self.process.returncode is None:
            self.process.send_signal(how)
        status = await self.process.wait()
        if self._client:
            await self._client.aclose()
        return status

    async def restart(self, how: signal.Signals = signal.SIGTERM) -> None:
        await self.stop(how)
        await self.start()

    def write(self, path: str, content: str | bytes) -> None:
        """Write a file of the project, without waiting for the server to notice."""
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)

    async def save(self, path: str, content: str | bytes) -> None:
        """Write a file, and wait until that has changed some agent's revision or error."""

        async def state() -> set[tuple[str, str, str]]:
            agents = (await self.agents()).values()
            return {(each.name, each.metadata["revision"], each.error) for each in agents}

        async def has_changed() -> bool:
            return bool(await state() - before)

        before = await state()
        self.write(path, content)
        await eventually(has_changed)

    async def agents(self) -> dict[str, agent_pb2.AgentInfo]:
        listed = await self.client.loom.ListAgents(agent_pb2.ListAgentsRequest())
        return {agent.name: agent for agent in listed.agents if agent.status != "initializing"}

    async def __aenter__(self) -> Self:
        try:
            return await self.start()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *raised: object) -> None:
        if self.process:
            await self.stop(signal.SIGKILL)
