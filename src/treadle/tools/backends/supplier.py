"""An agent's backend, as tools."""

import asyncio
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

import msgspec

from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Tool, ToolSource
from treadle.spec.backend_reader import Backend, backend_of
from treadle.spec.problems import Report, did_you_mean, rejected
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.backends.health import Health
from treadle.tools.backends.offer import Offer
from treadle.tools.backends.sql.pool import Pool, close_all
from treadle.tools.function import FunctionTool
from treadle.tools.host import Host
from treadle.tools.mcp.supplier import McpServers

_DIALECTS = {"sqlite": "SQLite", "postgres": "PostgreSQL", "mysql": "MySQL", "duckdb": "DuckDB"}
_TICK_SECONDS = 1
_SPARE_SECONDS = 10  # between a tool's own limit and its contract's


class Backends:
    builtins: Collection[str] = ()

    def __init__(self, host: Host, mcp: McpServers) -> None:
        self._host, self._mcp = host, mcp
        self._watched: deque[tuple[weakref.ref[Health], Pool | None]] = deque()

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        backend = backend_of(definition, sources, report)
        return self.tools_of(backend, sources, report) if backend else ()

    def tools_of(
        self, backend: Backend, sources: Sources, report: Report
    ) -> list[Tool | ToolSource]:
        """Raises SpecError."""
        if backend.type == "mcp":
            return self._mcp_server(backend, report)
        offer = _offer(backend, self._host, sources, report)
        tools: list[Tool | ToolSource] = [*self._tools(backend, offer, report)]
        if offer.probe:
            tools.append(health := Health(backend, offer.probe))
            self._watched.append((weakref.ref(health), offer.pool))
        return tools

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                self._look_after(group)

    def _look_after(self, group: asyncio.TaskGroup) -> None:
        for _ in range(len(self._watched)):  # a thread may add to it meanwhile
            reference, pool = self._watched.popleft()
            if health := reference():
                self._watched.append((reference, pool))
                if health.is_due:
                    group.create_task(health.check())
            if pool and (unwanted := pool.take_idle(everything=health is None)):
                group.create_task(in_daemon_thread(partial(close_all, unwanted)))

    def _tools(self, backend: Backend, offer: Offer, report: Report) -> Iterable[Tool]:
        methods = {method.__name__: method for method in offer.methods}
        wanted = backend.config.tool_generation
        for index, name in enumerate(wanted.tools):
            if name not in methods:
                hint = did_you_mean(name, methods) or f" It has {', '.join(methods)}."
                place = backend.place("tool_generation", "tools", index)
                report.warn(place, f'this backend has no tool "{name}".{hint}')
        about, vectors = backend.description.strip(), backend.config.vector_search
        words = {"dialect": _DIALECTS.get(backend.type), "table": vectors and vectors.table}
        for name, method in methods.items():
            if wanted.enable_all or not wanted.tools or name in wanted.tools:
                tool = FunctionTool(method, self._host.threads)
                text = tool.schema.description.format(**words)
                tool.schema = msgspec.structs.replace(
                    tool.schema, description=f"{text} {about}".strip()
                )
                if offer.seconds:
                    tool.contract = replace(tool.contract, timeout=offer.seconds + _SPARE_SECONDS)
                about = ""  # once is enough
                yield tool

    def _mcp_server(self, backend: Backend, report: Report) -> list[Tool | ToolSource]:
        spec = backend.config.mcp
        assert spec
        if backend.is_sent and not self._host.settings().spec.mcp.allow_rpc_changes:
            raise rejected(
                backend.place("mcp"),
                "an agent sent by RPC may not define an MCP server. Name a backend file of the "
                "project, or set mcp.allow_rpc_changes.",
            )
        for key in spec.idle_keys:
            why = f'"{key}" has no effect on a server that uses {spec.chosen_transport}.'
            report.warn(backend.place("mcp", key), why)
        if not spec.enabled:
            report.warn(backend.place("mcp", "enabled"), "the backend is off, and gives no tools.")
            return []
        self._host.guard.protect_program(spec)
        return [self._mcp.private(backend.name, spec)]


def _offer(backend: Backend, host: Host, sources: Sources, report: Report) -> Offer:
    """A server imports only the types that its agents have."""
    if backend.type == "file":
        from treadle.tools.backends.folder import folder_offer

        return folder_offer(backend, host, report)
    if backend.type in _DIALECTS:
        from treadle.tools.backends.sql.offer import database_offer

        return database_offer(backend, host, sources, report)
    from treadle.tools.backends.web.offer import service_offer

    return service_offer(backend, host, sources, report)
