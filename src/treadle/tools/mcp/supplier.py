"""The server's MCP servers."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from msgspec import Struct

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait
from treadle.core.tool import Tool, ToolSource
from treadle.spec.mcp import McpServerSpec, McpToolsSpec
from treadle.spec.problems import Report, did_you_mean
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.host import RUNTIME_TOOLS, Host
from treadle.tools.mcp.connection import Connection
from treadle.tools.mcp.names import Namer
from treadle.tools.mcp.source import McpSource

_MAX_TRIALS = 4


class McpServers:
    builtins: Collection[str] = ()

    def __init__(self, host: Host) -> None:
        self._host = host
        self._connections: dict[str, Connection] = {}  # of the enabled servers in the file
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_running = False
        self._private = weakref.WeakValueDictionary[str, _Private]()
        self._private_lock = threading.Lock()
        self._trials = 0

    @property
    def specs(self) -> Mapping[str, McpServerSpec]:
        return self._host.settings().spec.mcp.servers

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        tools = definition.spec.tools
        custom = (each.called for each in tools.custom)
        taken = {*RUNTIME_TOOLS, *tools.builtin, *custom}
        neighbours = {use.server for use in tools.mcp}
        for index, use in enumerate(tools.mcp):
            # A server shows this among the agent's problems, from where it goes once it is fixed.
            if self._host.artifacts is None:
                for warning in self._warnings(use.server):
                    report.warn(definition.place("tools", "mcp", index, "server"), warning)
            yield McpSource(_Named(self, use.server), use, Namer(use.server, neighbours, taken))

    def private(self, name: str, spec: McpServerSpec) -> ToolSource:
        """The tools of a server that is not in the server's file, named `name_tool`.

        For any thread. It starts at the first turn, is shared by equal specs, and stops when
        the last source and tool that lead to it are freed.
        """
        with self._private_lock:
            address = self._private.setdefault(spec.model_dump_json(), _Private(self, name, spec))
        return McpSource(address, McpToolsSpec(server=name), Namer(name, (), RUNTIME_TOOLS))

    async def run(self) -> None:
        self._is_running = True
        try:
            self.settings_changed()
            await asyncio.Event().wait()
        finally:
            self._is_running = False
            await cancel_and_wait(self._tasks)

    def settings_changed(self) -> None:
        """Called on the event loop."""
        wanted = {name: spec for name, spec in self.specs.items() if spec.enabled}
        for name, connection in list(self._connections.items()):
            if wanted.get(name) != connection.spec:
                self._connections.pop(name).retire()
        for name, spec in wanted.items():
            if name not in self._connections:
                self._connections[name] = self.connect(name, spec)
                for warning in self._warnings(name):
                    log.warning(warning)

    def find(self, name: str) -> Connection | str:
        """A server's connection, or why it has none."""
        return self._connections.get(name) or self._absence(name)

    def restart(self, name: str) -> None:
        if old := self._connections.get(name):
            old.retire()
            self._connections[name] = self.connect(name, old.spec)

    @asynccontextmanager
    async def trial(self, spec: McpServerSpec) -> AsyncIterator[Connection]:
        """A connection after its first attempt, which no agent sees."""
        if self._trials >= _MAX_TRIALS:
            message = f"{_MAX_TRIALS} MCP servers are being tested. Try again when one is done."
            raise TreadleError(Code.RESOURCE_EXHAUSTED, message)
        connection = Connection("(test)", spec, self._host.settings())
        task = self._own(connection)
        self._trials += 1
        try:
            await connection.settle()
            yield connection
        finally:
            self._trials -= 1
            await cancel_and_wait([task])

    def connect(self, name: str, spec: McpServerSpec) -> Connection:
        """It lasts until it is retired, or the server stops."""
        connection = Connection(name, spec, self._host.settings())
        self._own(connection)
        return connection

    def _own(self, connection: Connection) -> asyncio.Task[None]:
        if not self._is_running:
            raise TreadleError(Code.UNAVAILABLE, "The server is shutting down. Try again later.")
        task = asyncio.create_task(connection.run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _absence(self, name: str) -> str:
        if name in self.specs:
            return f'the MCP server "{name}" is disabled. Set its "enabled" to true'
        return (
            f'there is no MCP server "{name}".{did_you_mean(name, self.specs)} '
            "Servers are listed under mcp.servers in the server's file"
        )

    def _warnings(self, name: str) -> list[str]:
        spec = self.specs.get(name)
        if not (spec and spec.enabled):
            return [f"{self._absence(name)}."]
        return [
            f'"{key}" has no effect on the MCP server "{name}", which uses {spec.chosen_transport}.'
            for key in spec.idle_keys
        ]


class _Named(Struct, frozen=True):
    servers: McpServers
    name: str

    @property
    def is_required(self) -> bool:
        spec = self.servers.specs.get(self.name)
        return bool(spec and spec.required)

    def find(self) -> Connection | str:
        return self.servers.find(self.name)

    def wake(self) -> None:
        pass


@dataclass(eq=False)
class _Private:
    servers: McpServers
    name: str
    spec: McpServerSpec
    connection: Connection | None = None

    @property
    def is_required(self) -> bool:
        return self.spec.required

    def find(self) -> Connection | str:
        if not self.spec.enabled:
            return f'the MCP server "{self.name}" is disabled. Set its "enabled" to true'
        return self.connection or ""  # that no turn has needed it yet is no problem

    def wake(self) -> None:
        if self.spec.enabled and not self.connection:
            self.connection = self.servers.connect(self.name, self.spec)
            weakref.finalize(self, _retire, asyncio.get_running_loop(), self.connection)


def _retire(loop: asyncio.AbstractEventLoop, connection: Connection) -> None:
    """Runs in whichever thread dropped the last reference."""
    with suppress(RuntimeError):  # the loop is gone
        loop.call_soon_threadsafe(connection.retire)
