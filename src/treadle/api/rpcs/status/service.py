"""How the server is, and how it is set up. No secret, and no call to a model."""

import time
from dataclasses import dataclass

from treadle import __version__
from treadle._proto.loom.v1 import server_pb2 as pb
from treadle._proto.treadle.v1.status_pb2 import GetStatusRequest, GetStatusResponse
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.status.report import report_status
from treadle.api.rpcs.tls import tls_config
from treadle.core.errors import Code, TreadleError
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.runtime.models.model_calls import LastCall
from treadle.store.finding import other_scheme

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
        spec = self._engine.spec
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
            storage=_storage_config(self._engine),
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
            backend=_backend(self._engine),
            healthy=not error,
            error=error,
            migration_version=version,
            latency_ms=int((time.monotonic() - began) * 1000),
        )


def _backend(engine: Engine) -> "pb.StorageBackendType.ValueType":
    if other_scheme(engine.settings.current):
        return pb.STORAGE_BACKEND_TYPE_UNSPECIFIED
    is_postgres = engine.spec.storage.is_postgres
    return pb.STORAGE_BACKEND_TYPE_POSTGRES if is_postgres else pb.STORAGE_BACKEND_TYPE_SQLITE


def _storage_config(engine: Engine) -> pb.StorageConfig:
    storage, database = engine.spec.storage, engine.database
    migration = pb.MigrationConfig(auto_migrate=True)
    if other_scheme(engine.settings.current):
        return pb.StorageConfig()
    if not storage.is_postgres:
        sqlite = pb.SQLiteStorageConfig(
            path=database.location, encrypt=database.is_encrypted, wal_mode=True
        )
        return pb.StorageConfig(backend=_backend(engine), sqlite=sqlite, migration=migration)
    from treadle.store.postgres.address import address_of

    given = address_of(storage.postgres).parameters
    postgres = pb.PostgresStorageConfig(
        host=given.get("host", ""),
        port=int(given.get("port", "").partition(",")[0] or 0),
        database=given.get("dbname", ""),
        user=given.get("user", ""),
        ssl_mode=given.get("sslmode", ""),
        schema=storage.postgres.schema_,
        pool=pb.PostgresPoolConfig(
            max_connections=min(storage.postgres.pool.max_connections, 2**31 - 1)
        ),
    )
    return pb.StorageConfig(backend=_backend(engine), postgres=postgres, migration=migration)


def _component(check: LastCall) -> pb.ComponentHealth:
    return pb.ComponentHealth(
        status="unhealthy" if check.problem else "healthy",
        error=check.problem,
        last_check=int(check.at),
        latency_ms=int(check.seconds * 1000),
    )
