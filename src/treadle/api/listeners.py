"""Opening the ports, and closing them again in good order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.api.access.audit import Audit
from treadle.api.access.gate import Gate
from treadle.api.access.keyring import KeyRing
from treadle.api.grpc.server import GrpcListener
from treadle.api.rpcs.status.service import Addresses
from treadle.api.surface import Surface
from treadle.api.tls.certificates import certificates_for
from treadle.api.worker_metrics import answering_workers
from treadle.core.errors import StartupError, TreadleError
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait, in_daemon_thread
from treadle.knowledge.tasks.keeper import TaskKeeper
from treadle.runtime.engine import Engine
from treadle.spec.worker import is_worker, whole_data
from treadle.store.api_keys import KeyStore
from treadle.store.audit import AuditStore
from treadle.store.marker import mark
from treadle.teams.teams import serve_teams

if TYPE_CHECKING:
    from treadle.api.http.server import HttpListener

_LAST_REPLIES_SECONDS = 1


@asynccontextmanager
async def listening(engine: Engine, socket: Path | None = None) -> AsyncIterator[Addresses]:
    """On the settings' ports, or else on `socket` alone, which only this process can reach.

    Leaving drains: calls are refused, and running turns may finish. Raises StartupError.
    """
    settings, spec = engine.settings.current, engine.spec.server
    ring, audit = KeyRing(KeyStore(engine.database)), Audit(AuditStore(engine.database))
    async with AsyncExitStack() as stack:
        rates = engine.valkey.rates if engine.valkey else None
        gate = Gate(settings, ring, audit, rates, is_private=bool(socket))
        stack.push_async_callback(gate.aclose)
        tls = None if socket else await stack.enter_async_context(certificates_for(settings))
        surface = Surface(engine, gate, tls)
        if is_worker(settings):
            await stack.enter_async_context(answering_workers(engine))
        if settings.spec.storage.is_postgres:
            await in_daemon_thread(lambda: mark(whole_data(settings), engine.database.location))
        try:
            await ring.load()
            if not socket:
                _check_exposure(surface)
            listeners: list[GrpcListener | HttpListener] = [rpc := GrpcListener(surface, socket)]
            if spec.http_port and not socket:
                from treadle.api.http import server

                listeners.append(server.HttpListener(surface))
            await engine.runtime.recover()  # only now, so that a refused start runs no tool
        except TreadleError as error:
            raise StartupError(error.message) from None
        for listener in listeners:
            await listener.start()
        chores = list(map(asyncio.create_task, (serve_teams(engine), engine.releases.serve())))
        try:
            yield surface.addresses
        finally:
            surface.is_draining = True
            await cancel_and_wait(chores)
            await rpc.announce_end()
            try:
                await engine.runtime.drain(spec.drain_seconds)
            finally:
                engine.sessions.close()
                engine.registry.changed.fire()
                engine.knowledge.keeper(TaskKeeper).store.close()
                await asyncio.gather(*(each.stop(_LAST_REPLIES_SECONDS) for each in listeners))


def _check_exposure(surface: Surface) -> None:
    spec, gate = surface.engine.spec.server, surface.gate
    if gate.is_open and (spec.auth.requests_per_minute or spec.auth.mode == "optional"):
        log.warning("server.auth has no effect until there is an API key or a JWT setting")
    if spec.is_loopback:
        return
    if gate.is_open and not spec.insecure:
        raise StartupError(
            f"Without authentication, anyone who can reach {spec.host} could read every "
            "conversation. Run `treadle keys create --user NAME --role operator` first, or set "
            "server.auth.jwt. If something else guards the port, add --insecure."
        )
    if not (gate.is_open or surface.tls):
        log.warning("tokens cross the network in the clear; set server.tls, or use a TLS proxy")
