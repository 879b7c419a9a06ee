"""An MCP server. It keeps no state between requests, so each has its own caller."""

import importlib
from functools import partial
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from treadle.api.http.adapters.jsonrpc import error_reply, refuse
from treadle.api.http.adapters.turns import route
from treadle.api.http.adapters.wire import as_json
from treadle.api.http.decoding import by_size, decoded
from treadle.api.http.routes import Route
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface
from treadle.core.errors import invalid
from treadle.core.tasks import in_daemon_thread

if TYPE_CHECKING:
    from treadle.api.http.adapters.mcp.endpoint import Endpoint


def routes(surface: Surface) -> list[Route]:
    endpoint: Endpoint | None = None

    async def post(request: Request, call: Call) -> ASGIApp:
        nonlocal endpoint
        body = await request.body()
        message = await by_size(len(body), lambda: decoded(body))
        if not (isinstance(message, dict) and message.get("jsonrpc") == "2.0"):
            raise invalid("Send one JSON-RPC 2.0 message, as an object.", "invalid_request")
        if endpoint is None:  # the SDK takes a second to import
            load = partial(importlib.import_module, f"{__package__}.endpoint")
            module = await in_daemon_thread(load)
            endpoint = endpoint or module.Endpoint(surface)
        return endpoint.respond(call, body, message)

    return [
        route(surface, "POST", "/mcp", post, refuse),
        route(surface, "GET", "/mcp", _only_post, refuse),
        route(surface, "DELETE", "/mcp", _only_post, refuse),
    ]


async def _only_post(request: Request, call: Call) -> Response:
    """Clients try both, and take 405 to mean that there is no stream and nothing to close."""
    _, reply = error_reply(invalid("Send messages with POST.", "invalid_request"), call, None)
    return as_json(reply, 405, {"allow": "POST"})
