"""The gRPC listener."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from treadle._proto.loom.v1 import loom_pb2
from treadle._proto.treadle.v1 import (
    agents_pb2,
    approvals_pb2,
    sessions_pb2,
    status_pb2,
    store_pb2,
    turns_pb2,
    usage_pb2,
)
from treadle.api.grpc.agents import AgentRpcs
from treadle.api.grpc.approvals import ApprovalRpcs
from treadle.api.grpc.artifacts import ArtifactRpcs
from treadle.api.grpc.calls import handlers
from treadle.api.grpc.mcp import McpRpcs
from treadle.api.grpc.memory import MemoryRpcs
from treadle.api.grpc.models import ModelRpcs
from treadle.api.grpc.sessions import SessionRpcs
from treadle.api.grpc.status import StatusRpcs
from treadle.api.grpc.store import StoreRpcs
from treadle.api.grpc.traces import TraceRpcs
from treadle.api.grpc.turns import TurnRpcs
from treadle.api.grpc.usage import UsageRpcs
from treadle.api.grpc.weave import WeaveRpcs
from treadle.core.errors import StartupError, TreadleError
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait
from treadle.runtime.engine import Engine
from treadle.store.database import Database

SERVICES = tuple(
    service
    for file in (
        loom_pb2,
        agents_pb2,
        sessions_pb2,
        turns_pb2,
        approvals_pb2,
        store_pb2,
        status_pb2,
        usage_pb2,
    )
    for service in file.DESCRIPTOR.services_by_name.values()
)
_LAST_REPLIES_SECONDS = 1
_HEALTH_SECONDS = 0.2


@asynccontextmanager
async def listening(engine: Engine, socket: Path | None = None) -> AsyncIterator[str]:
    """Yields the address: the settings' port, or else `socket`.

    Leaving drains: calls are refused, and running turns may finish.
    """
    settings = engine.spec.server
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", engine.spec.limits.request_bytes),
            ("grpc.so_reuseport", 0),  # or two servers could share a port unnoticed
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 4_000),
            # Otherwise a burst of new calls is cancelled before our own limits can speak.
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
        ]
    )
    address = _bind_socket(server, socket) if socket else _bind_port(server, engine)
    parts = (
        WeaveRpcs(engine),
        TurnRpcs(engine),
        ApprovalRpcs(engine),
        SessionRpcs(engine),
        MemoryRpcs(engine),
        AgentRpcs(engine),
        StoreRpcs(engine),
        McpRpcs(engine),
        ModelRpcs(engine),
        TraceRpcs(engine),
        UsageRpcs(engine),
        ArtifactRpcs(engine),
        StatusRpcs(engine, address),
    )
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for service in SERVICES:
        server.add_registered_method_handlers(service.full_name, handlers(service, parts))
        await checks.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
    if settings.enable_reflection:
        names = [service.full_name for service in SERVICES]
        reflection.enable_server_reflection(
            [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
    try:  # only now that the port is ours, so that a refused start runs no tool
        await engine.runtime.recover()
    except TreadleError as error:
        raise StartupError(error.message) from None
    await server.start()
    reporting = asyncio.create_task(_report_health(checks, engine.database))
    try:
        yield address
    finally:
        await cancel_and_wait([reporting])
        await checks.enter_graceful_shutdown()
        try:
            await engine.runtime.drain(settings.drain_seconds)
        finally:
            engine.sessions.close()
            await server.stop(_LAST_REPLIES_SECONDS)


def _bind_port(server: grpc.aio.Server, engine: Engine) -> str:
    settings = engine.spec.server
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    try:
        port = server.add_insecure_port(f"{host}:{settings.port}")
    except RuntimeError:
        raise StartupError(
            f"Cannot listen on {host}:{settings.port}: the port is in use, or the address is not "
            "this machine's. Choose another with --port or --host."
        ) from None
    engine.toolbox.host.ports.add(port)
    return f"{host}:{port}"


def _bind_socket(server: grpc.aio.Server, socket: Path) -> str:
    try:
        server.add_insecure_port(f"unix:{socket}")
    except RuntimeError:
        raise StartupError(f"Cannot listen on {socket}. Set TMPDIR to a shorter path.") from None
    return f"unix:{socket}"


async def _report_health(checks: health.aio.HealthServicer, database: Database) -> None:
    """Not serving from a failed write until one works, which no client has to provoke."""
    status, told = health_pb2.HealthCheckResponse, ""
    while True:
        if (error := database.last_write_error) != told:
            told = error
            if error:
                log.error("the store takes no writes", why=error)
            else:
                log.info("the store takes writes again")
            for name in ("", *(service.full_name for service in SERVICES)):
                await checks.set(name, status.NOT_SERVING if error else status.SERVING)
        await asyncio.sleep(_HEALTH_SECONDS)
        if told:
            await database.probe()
