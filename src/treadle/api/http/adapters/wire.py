"""Reading JSON bodies, and writing replies that take a while."""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.api.http.routes import HTTP_STATUS
from treadle.api.rpcs.calls import Call
from treadle.core.errors import invalid
from treadle.core.text import shorten

T = TypeVar("T")
Pieces = AsyncGenerator[bytes, None]  # an empty one says only that time has passed
_EVENTS = {"content-type": "text/event-stream", "x-accel-buffering": "no"}


def shaped(value: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise invalid(f"{shorten(str(error), 300)}.") from None


def failure(error: Exception, call: Call) -> tuple[int, str]:
    """The HTTP status and the message. The cause and the advice are then in `call.facts`."""
    status = call.status_of(error)
    return HTTP_STATUS.get(status.code, 500), status.message


def warnings_of(call: Call) -> dict[str, str]:
    """As a header, in HTTP's own form."""
    texts = (text for name, text in call.trailers if name == "warning")
    value = ", ".join(f'299 - "{text}"' for text in texts)
    return {"warning": value} if value else {}


def as_json(value: object, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def event(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def event_stream(pieces: Pieces, pulse: float, headers: Mapping[str, str] = {}) -> ASGIApp:
    return _kept_alive(pieces, pulse, b": waiting\n\n", {**_EVENTS, **headers})


def slow_json(pieces: Pieces, pulse: float, headers: Mapping[str, str] = {}) -> ASGIApp:
    """JSON may begin with white space, which keeps proxies and clients from timing out."""
    return _kept_alive(pieces, pulse, b"\n", {"content-type": "application/json", **headers})


def _kept_alive(pieces: Pieces, pulse: float, filler: bytes, headers: dict[str, str]) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(pieces):
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            last = time.monotonic()
            async for piece in pieces:
                if piece or time.monotonic() >= last + pulse:
                    body, last = piece or filler, time.monotonic()
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            await send({"type": "http.response.body"})

    return respond
