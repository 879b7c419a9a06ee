"""The gRPC listener."""

import asyncio
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from treadle.api.grpc.handlers import GuardedReflection, handler_for
from treadle.api.ports import grpc_port_refusal, with_port
from treadle.api.rpcs.dispatch import SERVICES
from treadle.api.surface import Surface
from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait
from treadle.spec.worker import is_worker

_HEALTH_SECONDS = 0.2
_NAMES = [service.full_name for service in SERVICES]
_SERVING, _NOT_SERVING = (
    health_pb2.HealthCheckResponse.SERVING,
    health_pb2.HealthCheckResponse.NOT_SERVING,
)


class GrpcListener:
    def __init__(self, surface: Surface, socket: Path | None) -> None:
        """Binds the settings' port, or else `socket`. Raises StartupError."""
        self._surface, spec = surface, surface.engine.spec
        self._server = server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", spec.limits.request_bytes),
                # Otherwise two servers could share a port unnoticed. A worker's parent checks that.
                ("grpc.so_reuseport", int(is_worker(surface.engine.settings.current))),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 4_000),
                # Otherwise a burst of new calls is cancelled before our own limits can speak.
                ("grpc.server.max_pending_requests", 100_000),
                ("grpc.server.max_pending_requests_hard_limit", 100_000),
            ]
        )
        surface.addresses.grpc = self._bind_socket(socket) if socket else self._bind_port()
        self._checks = health.aio.HealthServicer()  # for anyone, as probes carry no token
        self._reporting: list[asyncio.Task[None]] = []
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, server)
        for service in SERVICES:
            handlers = {
                m.name: handler_for(surface.rpcs[m.name], surface.gate) for m in service.methods
            }
            # Not as registered methods: for each call, grpc would wait anew on all of those.
            generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
            server.add_generic_rpc_handlers([generic])
        if spec.server.enable_reflection:
            names = [*_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME]
            reflection_pb2_grpc.add_ServerReflectionServicer_to_server(  # type: ignore[no-untyped-call]
                GuardedReflection(names, surface.gate), server
            )

    async def start(self) -> None:
        for name in _NAMES:
            await self._checks.set(name, _SERVING)
        await self._server.start()
        self._reporting.append(asyncio.create_task(self._report_health()))

    async def announce_end(self) -> None:
        await cancel_and_wait(self._reporting)
        await self._checks.enter_graceful_shutdown()

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)

    def _bind_port(self) -> str:
        engine, tls = self._surface.engine, self._surface.tls
        settings = engine.spec.server
        address = with_port(settings.host, settings.port)
        try:
            if tls:
                port = self._server.add_secure_port(address, tls.grpc_credentials())
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise grpc_port_refusal(settings) from None
        engine.toolbox.host.ports.add(port)
        return with_port(settings.host, port)

    def _bind_socket(self, socket: Path) -> str:
        try:
            self._server.add_insecure_port(f"unix:{socket}")
        except RuntimeError:
            raise StartupError(
                f"Cannot listen on {socket}. Set TMPDIR to a shorter path."
            ) from None
        return f"unix:{socket}"

    async def _report_health(self) -> None:
        """Not serving from a failed write until one works, which no client has to provoke."""
        database, told = self._surface.engine.database, ""
        while True:
            if (error := database.problem) != told:
                told = error
                if error:
                    log.error("the store takes no writes", why=error)
                else:
                    log.info("the store takes writes again")
                for name in ("", *_NAMES):
                    await self._checks.set(name, _NOT_SERVING if error else _SERVING)
            await asyncio.sleep(_HEALTH_SECONDS)
            if told:
                await database.probe()
