"""An agent's backend, as tools."""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Tool, ToolError, ToolSource
from treadle.spec.backend import HealthCheckSpec
from treadle.spec.backend_reader import Backend, backend_of
from treadle.spec.problems import Report, did_you_mean, rejected
from treadle.spec.project import Definition, Sources
from treadle.tools.backends.folder import FolderTools
from treadle.tools.backends.health import Health, Probe
from treadle.tools.backends.paths import LocalFiles
from treadle.tools.backends.sql.database import Database
from treadle.tools.backends.sql.opening import check_written, connector
from treadle.tools.backends.sql.pool import STOP_SECONDS, Pool, close_all
from treadle.tools.backends.sql.row_tools import RowTools
from treadle.tools.backends.sql.tools import SqlTools
from treadle.tools.backends.sql.vectors import NO_MODEL, VectorTools
from treadle.tools.backends.web import graphql
from treadle.tools.backends.web.credentials import credentials_of
from treadle.tools.backends.web.rest import RestTools
from treadle.tools.backends.web.service import Service
from treadle.tools.files.guard import project_stays_closed, real
from treadle.tools.files.supplier import FileTools
from treadle.tools.function import FunctionTool
from treadle.tools.host import Host
from treadle.tools.mcp.supplier import McpServers

_DIALECTS = {"sqlite": "SQLite", "postgres": "PostgreSQL", "mysql": "MySQL", "duckdb": "DuckDB"}
_TICK_SECONDS = 1
_SPARE_SECONDS = 10  # between a tool's own limit and its contract's


@dataclass(frozen=True)
class _Offer:
    methods: list[Callable[..., Any]]  # the main one first
    seconds: float | None = None  # the longest that one takes
    probe: Probe | None = None
    pool: Pool | None = None


class Backends:
    builtins: Collection[str] = ()

    def __init__(self, host: Host, files: FileTools, mcp: McpServers) -> None:
        self._host, self._files, self._mcp = host, files, mcp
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
        if backend.type == "file":
            offer = self._folder(backend, report)
        elif backend.type in _DIALECTS:
            offer = self._database(backend, sources, report)
        else:
            offer = self._service(backend, sources, report)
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

    def _tools(self, backend: Backend, offer: _Offer, report: Report) -> Iterable[Tool]:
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

    def _database(self, backend: Backend, sources: Sources, report: Report) -> _Offer:
        config, local = backend.config, LocalFiles(self._files.guard, backend.is_sent)
        pool = Pool(connector(backend, local, sources, report), config)
        database = Database(backend, pool)
        sql, rows = SqlTools(database), RowTools(database)
        methods: list[Callable[..., Any]] = [sql.execute_query]
        if config.schema_discovery.enabled:
            methods += [sql.list_tables, sql.describe_table]
        if backend.type == "duckdb":
            methods += [rows.filter_rows, rows.search_rows, rows.table_stats, rows.get_row]
            if config.vector_search:
                vectors = VectorTools(database, config.vector_search, self._host.embed_query)
                methods.append(vectors.find_similar)
                embedding = self._host.settings().spec.embedding
                if not (embedding.provider and embedding.enabled):
                    report.warn(backend.place("vector_search"), NO_MODEL)
        elif config.allow_writes:
            methods.append(sql.execute_statement)
        if query := (config.health_check or HealthCheckSpec()).query:
            check_written(query, backend.type, backend.place("health_check", "query"))
        seconds = config.connection_timeout_seconds + config.query_timeout_seconds + STOP_SECONDS
        return _Offer(methods, seconds, partial(database.probe, query or "SELECT 1"), pool)

    def _service(self, backend: Backend, sources: Sources, report: Report) -> _Offer:
        credentials = credentials_of(backend, sources.variables, report)
        service = Service(backend, credentials, self._host.ports)
        check = backend.config.health_check or HealthCheckSpec()
        methods: list[Callable[..., Any]]
        try:
            if backend.type == "rest":
                rest = RestTools(service)
                methods, probe = [rest.api_get, rest.api_send], partial(rest.probe, check.endpoint)
                service.url(check.endpoint)
            else:
                api = graphql.GraphqlTools(service)
                methods = [api.graphql_query, api.graphql_schema, api.graphql_mutation]
                probe = partial(api.probe, check.query)
                if check.query:
                    graphql.check(check.query, "query")
        except ToolError as error:
            raise rejected(backend.place("health_check"), f"this cannot run: {error}") from None
        offered = methods if backend.config.allow_writes else methods[:-1]
        return _Offer(offered, service.longest_call, probe)

    def _folder(self, backend: Backend, report: Report) -> _Offer:
        config, place, guard = backend.config, backend.place("dsn"), self._files.guard
        if "\0" in config.dsn:
            raise rejected(place, '"dsn" is not the name of a folder.')
        folder = self._files.folder(config.dsn.removeprefix("file://"), config.allow_writes)
        path = real(folder.path)
        if guard.secrets().hold(path):
            raise rejected(place, "this folder is private to the server. Name another.")
        if backend.is_sent and not path.is_relative_to(real(guard.root)):
            raise rejected(place, "an agent sent by RPC may only name a folder of the project.")
        if not os.path.isdir(path) and (os.path.exists(path) or not config.allow_writes):
            report.warn(place, "there is no such folder. Paths are relative to the project folder.")
        if config.allow_writes and guard.holds_project(path):
            report.warn(place, project_stays_closed(folder.written))
        tools = FolderTools(folder)
        reading: list[Callable[..., Any]] = [tools.list_files, tools.read_file, tools.search_files]
        return _Offer([*reading, tools.write_file] if config.allow_writes else reading)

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
        self._files.guard.protect_program(spec)
        return [self._mcp.private(backend.name, spec)]
