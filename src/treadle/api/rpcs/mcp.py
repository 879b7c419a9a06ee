"""The MCP RPCs."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

from treadle._proto.loom.v1 import mcp_pb2 as pb
from treadle._proto.loom.v1.tool_pb2 import ToolDefinition
from treadle.api.rpcs.calls import Call, page_of, require_not_negative
from treadle.core.errors import Code, TreadleError
from treadle.runtime.engine import Engine
from treadle.spec.mcp import McpServerSpec
from treadle.tools.mcp.changes import ServerChanges, literal_spec, no_such_server
from treadle.tools.mcp.connection import Connection
from treadle.tools.mcp.listing import RemoteTool
from treadle.tools.mcp.masking import MASK, masked_argument, masked_command

_Settings = pb.AddMCPServerRequest | pb.UpdateMCPServerRequest | pb.TestMCPServerConnectionRequest
_CHECK_SECONDS = 5


class McpRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._servers = engine, engine.toolbox.mcp
        self._changes = ServerChanges(engine.toolbox.host.settings)

    async def ListMCPServers(
        self, request: pb.ListMCPServersRequest, call: Call
    ) -> pb.ListMCPServersResponse:
        names = sorted(self._servers.specs)
        return pb.ListMCPServersResponse(
            servers=page_of(map(self._info, names)), total_count=len(names)
        )

    async def GetMCPServer(self, request: pb.GetMCPServerRequest, call: Call) -> pb.MCPServerInfo:
        return self._info(request.server_name.lower())

    async def ListMCPServerTools(
        self, request: pb.ListMCPServerToolsRequest, call: Call
    ) -> pb.ListMCPServerToolsResponse:
        name = request.server_name.lower()
        connection = self._enabled(name)
        await connection.settle()
        if connection.error:
            message = f'The MCP server "{name}" is not connected: {connection.error}.'
            raise TreadleError(Code.UNAVAILABLE, message)
        tools = connection.listing.tools.values()
        return pb.ListMCPServerToolsResponse(
            tools=page_of(map(_definition, tools)), total_count=len(tools), server_name=name
        )

    async def HealthCheckMCPServers(
        self, request: pb.HealthCheckMCPServersRequest, call: Call
    ) -> pb.HealthCheckMCPServersResponse:
        names = list(self._servers.specs)
        checks = await asyncio.gather(*map(self._health, names))
        return pb.HealthCheckMCPServersResponse(servers=dict(zip(names, checks, strict=True)))

    async def RestartMCPServer(
        self, request: pb.RestartMCPServerRequest, call: Call
    ) -> pb.MCPServerInfo:
        require_not_negative(timeout_seconds=request.timeout_seconds)
        name = request.server_name.lower()
        self._enabled(name)
        self._servers.restart(name)
        return await self._settled(name, request.timeout_seconds)

    async def AddMCPServer(
        self, request: pb.AddMCPServerRequest, call: Call
    ) -> pb.AddMCPServerResponse:
        name, is_enabled = request.name.lower(), request.enabled or request.auto_start
        await self._changes.add(name, _keys(request, call) | {"enabled": is_enabled})
        server = await self._settled(name, 0)
        if server.connected:
            state = "and it is connected"
        elif is_enabled:
            state = f"but it is not connected: {server.error}"
        else:
            state = "but it is disabled, as the request did not set enabled"
        message = f'Added the MCP server "{name}", {state}.'
        return pb.AddMCPServerResponse(success=True, message=message, server=server)

    async def UpdateMCPServer(
        self, request: pb.UpdateMCPServerRequest, call: Call
    ) -> pb.MCPServerInfo:
        require_not_negative(timeout_seconds=request.timeout_seconds)
        name = request.server_name.lower()
        before, keys = self._servers.find(name), _keys(request, call)
        if (old := self._servers.specs.get(name)) and keys.get("transport") == old.chosen_transport:
            del keys["transport"]
        await self._changes.update(name, keys | {"enabled": request.enabled})
        if request.restart_if_running and self._servers.find(name) is before:
            self._servers.restart(name)
        return await self._settled(name, request.timeout_seconds)

    async def DeleteMCPServer(
        self, request: pb.DeleteMCPServerRequest, call: Call
    ) -> pb.DeleteMCPServerResponse:
        self._changes.require_allowed()
        name = request.server_name.lower()
        self._spec(name)
        users = [
            slot.name
            for slot in self._engine.registry.listed()
            if slot.live and any(use.server == name for use in slot.live.definition.spec.tools.mcp)
        ]
        if users and not request.force:
            raise TreadleError(
                Code.FAILED_PRECONDITION,
                f'The MCP server "{name}" is in use. Take it out of these agents, or remove it '
                f"with force: {', '.join(users)}.",
            )
        await self._changes.remove(name)
        return pb.DeleteMCPServerResponse(success=True, message=f'Removed the MCP server "{name}".')

    async def TestMCPServerConnection(
        self, request: pb.TestMCPServerConnectionRequest, call: Call
    ) -> pb.TestMCPServerConnectionResponse:
        self._changes.require_allowed()
        require_not_negative(timeout_seconds=request.timeout_seconds)
        keys, began = _keys(request, call), time.monotonic()
        if request.timeout_seconds:
            keys["connection_timeout_seconds"] = request.timeout_seconds
        async with self._servers.trial(literal_spec(keys)) as connection:
            return pb.TestMCPServerConnectionResponse(
                success=not connection.error,
                message="Could not connect." if connection.error else "Connected.",
                error=connection.error or _left_out(connection),
                tool_count=len(connection.listing.tools),
                capabilities=connection.capabilities,
                latency_ms=_milliseconds_since(began),
            )

    def _spec(self, name: str) -> McpServerSpec:
        if name not in self._servers.specs:
            raise no_such_server(name, self._engine.settings.current)
        return self._servers.specs[name]

    def _enabled(self, name: str) -> Connection:
        self._spec(name)
        if isinstance(found := self._servers.find(name), str):
            raise TreadleError(Code.FAILED_PRECONDITION, f"{found[0].upper()}{found[1:]}.")
        return found

    async def _settled(self, name: str, seconds: int) -> pb.MCPServerInfo:
        if isinstance(found := self._servers.find(name), Connection):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds or None):
                    await found.settle()
        return self._info(name)

    def _info(self, name: str) -> pb.MCPServerInfo:
        spec = self._spec(name)
        info = pb.MCPServerInfo(
            name=name,
            enabled=spec.enabled,
            transport=spec.chosen_transport,
            command=masked_command(spec.command),
            args=map(masked_argument, spec.args),
            env=dict.fromkeys(spec.env, MASK),
            status="disabled",
        )
        if isinstance(found := self._servers.find(name), Connection):
            info.connected, info.status = not found.error, "stopped" if found.error else "running"
            info.error = found.error or _left_out(found)
            info.uptime_seconds, info.tool_count = int(found.uptime), len(found.listing.tools)
        return info

    async def _health(self, name: str) -> pb.MCPServerHealth:
        if isinstance(found := self._servers.find(name), str):
            return pb.MCPServerHealth(status="disabled", last_check_timestamp=int(time.time()))
        await found.settle(briefly=True)
        began = time.monotonic()
        error = await found.check(_CHECK_SECONDS)
        return pb.MCPServerHealth(
            status="unhealthy" if error else "healthy",
            last_check_timestamp=int(time.time()),
            error=error,
            latency_ms=_milliseconds_since(began),
        )


def _keys(request: _Settings, call: Call) -> dict[str, Any]:
    """Text that is empty was not set."""
    for name in ("enable_sessions", "enable_resumption"):
        if getattr(request, name):
            call.warn(f"{name} has no effect: Treadle uses it whenever the MCP server offers it.")
    texts = {
        "transport": request.transport.lower(),
        "command": request.command,
        "url": request.url,
        "working_dir": request.working_dir,
    }
    keys: dict[str, Any] = {name: text for name, text in texts.items() if text}
    keys |= {"args": list(request.args), "env": dict(sorted(request.env.items()))}
    if request.HasField("tool_filter"):
        chosen = request.tool_filter
        keys |= {"include": [] if chosen.all else [*chosen.include], "exclude": [*chosen.exclude]}
    return keys


def _left_out(connection: Connection) -> str:
    unusable = list(connection.listing.unusable.items())[:20]
    return "; ".join(f'the tool "{name}" is left out: {why}' for name, why in unusable)


def _definition(tool: RemoteTool) -> ToolDefinition:
    hints = {"read_only": tool.read_only, "idempotent": tool.idempotent}
    return ToolDefinition(
        name=tool.name,
        description=tool.description,
        input_schema_json=json.dumps(tool.input_schema),
        output_schema_json=json.dumps(tool.output_schema) if tool.output_schema else "",
        capabilities=[name for name, is_set in hints.items() if is_set],
    )


def _milliseconds_since(began: float) -> int:
    return int((time.monotonic() - began) * 1000)
