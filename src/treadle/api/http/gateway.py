"""A route for each RPC, from the `http` option in its descriptor."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from treadle._proto.loom.v1.weave_pb2 import WeaveRequest
from treadle.api.access.rules import options_of
from treadle.api.http import streams
from treadle.api.http.adapters.openai import routes as openai
from treadle.api.http.decoding import by_size, field_named, read_message
from treadle.api.http.exchange import Exchange
from treadle.api.http.routes import Refusal, Route
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.dispatch import Rpc
from treadle.api.surface import Surface


def routes(surface: Surface) -> list[Route]:
    return [_route(rpc, surface) for rpc in surface.rpcs.values() if options_of(rpc.method).http]


def _route(rpc: Rpc, surface: Surface) -> Route:
    name = rpc.method.name

    async def unary(request: Request, call: Call) -> ASGIApp:
        await read_message(request, call, message := rpc.request_type())
        reply = await rpc.answer(message, call)
        more = openai.model_list(surface, call) if name == "ListAvailableModels" else {}
        body = await by_size(
            reply.ByteSize(), lambda: msgspec.json.encode(MessageToDict(reply) | more)
        )
        return Response(body, media_type="application/json")

    async def streaming(request: Request, call: Call) -> ASGIApp:
        assert isinstance(call, Exchange)
        message: Any = rpc.request_type()
        framing = streams.framings_of(rpc.method)
        wanted = next((f for f in framing if f.media_type in call.headers.get("accept", "")), None)
        await read_message(request, call, message, _from_go if name == "StreamWeave" else None)
        if (last := call.headers.get("last-event-id")) and hasattr(message, "cursor"):
            message.cursor = last  # newer than the URL's, which a browser sends again as it was
        seconds = surface.engine.spec.server.heartbeat_seconds
        return streams.Stream(rpc.stream(message, call), call, wanted or framing[-1], seconds)

    method, path = options_of(rpc.method).http.split()
    handle = streaming if rpc.method.server_streaming else unary
    return Route(method, path, rpc.rule, handle, rpc=rpc.method)


def _from_go(fields: dict[str, Any], call: Call) -> None:
    """Loom reads this one body with Go's JSON, which skips unknown keys and has its own times."""
    unknown = [key for key in fields if not field_named(WeaveRequest.DESCRIPTOR, key)]
    for key in unknown:
        del fields[key]
    if unknown:
        call.warn(f"unknown fields have no effect: {', '.join(key[:64] for key in unknown[:8])}")
    if isinstance(at := fields.get("occurred_at"), dict):
        try:
            seconds = at.get("seconds", 0) + at.get("nanos", 0) / 1e9
            fields["occurred_at"] = datetime.fromtimestamp(seconds, UTC).isoformat()
        except (TypeError, ValueError, OverflowError, OSError):
            raise Refusal(400, "occurred_at is no valid time.") from None
