"""The HTTP listener."""

import asyncio
import socket
from contextlib import nullcontext

import uvicorn
from starlette.requests import Request
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from treadle.api.access.rules import Rule
from treadle.api.http.adapters.a2a import routes as a2a
from treadle.api.http.adapters.mcp import routes as mcp
from treadle.api.http.adapters.openai import routes as openai
from treadle.api.http.routes import as_status
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface
from treadle.core.errors import Code, TreadleError


class HttpListener:
    def __init__(self, surface: Surface) -> None:
        self._surface, spec = surface, surface.engine.spec.server
        is_free = spec.port == 0 and "http_port" not in spec.model_fields_set
        self._socket = socket.create_server((spec.host, 0 if is_free else spec.http_port))
        port = self._socket.getsockname()[1]
        surface.engine.toolbox.host.ports.add(port)
        surface.addresses.http = f"{'https' if surface.tls else 'http'}://{spec.host}:{port}"
        self._routes = [r for part in (openai, mcp, a2a) for r in part.routes(surface)]
        config = uvicorn.Config(self._app, interface="asgi3", lifespan="off", log_config=None)
        config.load()
        config.ssl = surface.tls.ssl_context() if surface.tls else None
        self._server = uvicorn.Server(config)
        self._server.capture_signals = nullcontext  # type: ignore

    async def start(self) -> None:
        self._task = asyncio.create_task(self._server.serve([self._socket]))

    async def stop(self, seconds: float) -> None:
        self._server.config.timeout_graceful_shutdown = int(seconds)
        self._server.should_exit = True
        await self._task

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        call, refuse = Call(dict(request.headers), lambda: "http"), as_status
        try:
            for route in self._routes:
                found = compile_path(route.path)[0].match(scope["path"])
                if found and route.method == request.method:
                    scope["path_params"], refuse = found.groupdict(), route.refuse
                    await self._surface.gate.admit(call, route.rule)
                    response = await route.handle(request, call)
                    break
            else:
                await self._surface.gate.admit(call, Rule("unknown route", "caller"))
                raise TreadleError(Code.NOT_FOUND, "There is no such route.")
        except Exception as error:
            response = refuse(error, call)
        await response(scope, receive, send)
