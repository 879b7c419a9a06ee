"""How the server is, and how it is set up. No secret, and no call to a model."""

import time
from dataclasses import dataclass

from treadle import __version__
from treadle._proto.loom.v1 import server_pb2 as pb
from treadle._proto.treadle.v1.status_pb2 import GetStatusRequest, GetStatusResponse
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.status_report import report_status
from treadle.api.rpcs.tls import tls_config
from treadle.core.errors import Code, TreadleError
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.runtime.model_calls import LastCall

_STUCK_SECONDS = 600


@dataclass
class Addresses:
    grpc: str = ""
    http: str = ""  # a URL; empty if HTTP is off


class StatusRpcs:
    def __init__(self, engine: Engine, addresses: Addresses) -> None:
        self._engine, self._addresses = engine, addresses

    async def GetStatus(self, request: GetStatusRequest, call: Call) -> GetStatusResponse:
        if not request.stuck_after_seconds >= 0:
            raise TreadleError(Code.INVALID_ARGUMENT, "stuck_after_seconds cannot be negative.")
        return await report_status(self._engine, request.stuck_after_seconds or _STUCK_SECONDS)

    async def GetHealth(self, request: pb.GetHealthRequest, call: Call) -> pb.HealthStatus:
        engine, store, now = self._engine, await self._store_health(), time.time()
        slots = engine.registry.listed()
        rejected = ", ".join(slot.name for slot in slots if slot.error)
        checks = {
            "store": LastCall(now, store.latency_ms / 1000, store.error),
            "agents": LastCall(now, 0, rejected and f"Rejected files: {shorten(rejected, 1000)}"),
        }
        lacking = [slot.name for slot in slots if slot.live and slot.live.agent.problems()]
        if lacking:
            checks["tools"] = LastCall(now, 0, f"Degraded: {shorten(', '.join(lacking), 1000)}")
        if engine.settings.error:
            checks["settings"] = LastCall(now, 0, shorten(engine.settings.error, 1000))
        for model in (slot.live.agent.model for slot in slots if slot.live):
            untried = LastCall(0, 0, model.problem or "")
            checks[model.label] = engine.models.last_calls.get(model.label, untried)
        is_degraded = any(check.problem for check in checks.values())
        shown = checks if call.caller.has("operator") else {}
        return pb.HealthStatus(
            status="unhealthy" if store.error else "degraded" if is_degraded else "healthy",
            components={name: _component(check) for name, check in shown.items()},
            version=__version__,
            uptime_seconds=int(now - engine.started_at),
        )

    async def GetServerConfig(
        self, request: pb.GetServerConfigRequest, call: Call
    ) -> pb.ServerConfig:
        spec, database = self._engine.spec, self._engine.database
        is_embedded = self._addresses.grpc.startswith("unix:")
        return pb.ServerConfig(
            name="treadle",
            network=pb.NetworkConfig(
                grpc_address=self._addresses.grpc,
                http_address=self._addresses.http.partition("://")[2],
                reflection_enabled=spec.server.enable_reflection,
            ),
            tls=pb.TLSConfig() if is_embedded else tls_config(spec.server.tls),
            behavior=pb.ServerBehavior(
                max_concurrent_requests=min(spec.limits.running_turns, 2**31 - 1),
                graceful_shutdown=True,
                shutdown_timeout_seconds=int(spec.server.drain_seconds),
            ),
            storage=pb.StorageConfig(
                backend=pb.STORAGE_BACKEND_TYPE_SQLITE,
                sqlite=pb.SQLiteStorageConfig(
                    path=database.location, encrypt=database.is_encrypted, wal_mode=True
                ),
                migration=pb.MigrationConfig(auto_migrate=True),
            ),
            metadata={"version": __version__},
        )

    async def GetStorageStatus(
        self, request: pb.GetStorageStatusRequest, call: Call
    ) -> pb.GetStorageStatusResponse:
        return pb.GetStorageStatusResponse(status=await self._store_health())

    async def _store_health(self) -> pb.StorageHealthStatus:
        database, began = self._engine.database, time.monotonic()
        try:
            version, error = await database.version(), database.problem
        except TreadleError as failure:
            version, error = 0, failure.message
        return pb.StorageHealthStatus(
            backend=pb.STORAGE_BACKEND_TYPE_SQLITE,
            healthy=not error,
            error=error,
            migration_version=version,
            latency_ms=int((time.monotonic() - began) * 1000),
        )


def _component(check: LastCall) -> pb.ComponentHealth:
    return pb.ComponentHealth(
        status="unhealthy" if check.problem else "healthy",
        error=check.problem,
        last_check=int(check.at),
        latency_ms=int(check.seconds * 1000),
    )
