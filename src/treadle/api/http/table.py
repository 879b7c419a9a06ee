"""Every route of the HTTP port."""

from functools import cache
from importlib import resources

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from treadle.api.access.rules import Rule
from treadle.api.console import routes as console
from treadle.api.http import gateway
from treadle.api.http.adapters.a2a import routes as a2a
from treadle.api.http.adapters.mcp import routes as mcp
from treadle.api.http.adapters.openai import routes as openai
from treadle.api.http.openapi import document
from treadle.api.http.routes import Route
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface
from treadle.api.worker_metrics import metrics_text
from treadle.core.tasks import in_daemon_thread


def all_routes(surface: Surface) -> list[Route]:
    """/openapi.json lists the same, each with its rule in `x-treadle-rule`."""
    engine = surface.engine

    async def health(request: Request, call: Call) -> Response:
        return JSONResponse({"status": "healthy"})

    async def ready(request: Request, call: Call) -> Response:
        if surface.is_draining or engine.database.problem:
            return JSONResponse({"status": "not ready"}, 503)
        return JSONResponse({"status": "ready"})

    async def metrics(request: Request, call: Call) -> Response:
        from treadle.telemetry.prometheus import CONTENT_TYPE

        return Response(await metrics_text(engine), media_type=CONTENT_TYPE)

    async def module(request: Request, call: Call) -> Response:
        return Response(_module(), media_type="text/javascript")

    @cache
    def described() -> bytes:
        return msgspec.json.encode(document(routes))

    async def openapi(request: Request, call: Call) -> Response:
        return Response(await in_daemon_thread(described), media_type="application/json")

    routes = [
        Route("GET", "/health", Rule("health", "anyone"), health),
        Route("GET", "/ready", Rule("ready", "anyone"), ready),
        Route("GET", "/treadle.js", Rule("treadle.js", "anyone"), module),
        Route("GET", "/metrics", Rule("metrics", "operator"), metrics),
        Route("GET", "/openapi.json", Rule("openapi.json", "caller"), openapi),
        *console.routes(),
        *(route for part in (gateway, openai, mcp, a2a) for route in part.routes(surface)),
    ]
    return routes


@cache
def _module() -> bytes:
    return resources.files("treadle.api.http").joinpath("treadle.js").read_bytes()
