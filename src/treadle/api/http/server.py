"""The HTTP listener. It accepts by itself, so that a TLS handshake counts and has a deadline."""

import asyncio
import socket
from contextlib import suppress
from functools import partial

from uvicorn import Config
from uvicorn.server import ServerState

from treadle.api.http.application import Application
from treadle.api.http.connection import Connection, last_words
from treadle.api.ports import listen, take_http_port, with_port
from treadle.api.surface import Surface
from treadle.core.errors import Code
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait, cancel_or_abandon
from treadle.spec.worker import is_worker

_LOOK_SECONDS = 0.01
_NO_FILES_SECONDS = 1


class HttpListener:
    def __init__(self, surface: Surface) -> None:
        """Binds the settings' port. Raises StartupError."""
        spec, self._limits = surface.engine.spec.server, surface.engine.spec.limits
        self._config = Config(
            Application(surface),
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            log_config=None,
        )
        self._config.load()
        self._tls = surface.tls.ssl_context() if surface.tls else None
        self._state = ServerState()
        self._accepting: list[asyncio.Task[None]] = []
        self._opening: set[asyncio.Task[None]] = set()
        is_shared = is_worker(surface.engine.settings.current)
        self._socket = take_http_port(spec, partial(listen, is_shared=is_shared))
        self._socket.setblocking(False)
        port = self._socket.getsockname()[1]
        surface.engine.toolbox.host.ports.add(port)
        surface.addresses.http = (
            f"{'https' if self._tls else 'http'}://{with_port(spec.host, port)}"
        )
        self._console = f"{surface.addresses.http}/console/"

    async def start(self) -> None:
        self._accepting.append(asyncio.create_task(self._accept()))
        log.info("the console is served", url=self._console)

    async def stop(self, seconds: float) -> None:
        """Replies that are under way get that long."""
        await cancel_and_wait([*self._accepting, *self._opening])
        self._socket.close()
        connections = self._state.connections
        for connection in list(connections):
            connection.shutdown()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while connections:  # noqa: ASYNC110
                    await asyncio.sleep(_LOOK_SECONDS)
        for connection in list(connections):
            connection.transport.abort()
        await cancel_or_abandon(list(self._state.tasks))

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(self._socket)
            except ConnectionError:
                continue
            except OSError as error:
                log.warning("cannot accept an HTTP connection", why=error.strerror)
                await asyncio.sleep(_NO_FILES_SECONDS)
                continue
            if len(self._state.connections) + len(self._opening) < self._limits.http_connections:
                self._opening.add(task := asyncio.create_task(self._open(client)))
                task.add_done_callback(self._opening.discard)
            else:
                self._turn_away(client)

    async def _open(self, client: socket.socket) -> None:
        seconds = self._limits.http_stall_seconds if self._tls else None
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self._config, self._state, self._limits),
                client,
                ssl=self._tls,
                ssl_handshake_timeout=seconds,
                ssl_shutdown_timeout=seconds,
            )
        except OSError as error:  # a handshake that failed or stalled
            log.debug("an HTTP connection did not open", why=type(error).__name__)
            client.close()

    def _turn_away(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            if not self._tls:  # else saying why would cost a handshake
                limit = self._limits.http_connections
                why = f"The server has {limit} connections (limits.http_connections). Try later."
                client.setblocking(False)
                client.send(last_words(503, why, Code.UNAVAILABLE))
