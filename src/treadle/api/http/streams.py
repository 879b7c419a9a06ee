"""A streaming RPC's replies as an HTTP body, in one of three framings."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.json_format import MessageToDict
from google.rpc.status_pb2 import Status
from msgspec import Struct
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from treadle.api.http.decoding import by_size
from treadle.api.http.exchange import Exchange
from treadle.api.http.routes import HTTP_STATUS
from treadle.core.tasks import cancel_and_wait


class Framing(Struct, frozen=True):
    media_type: str
    reply: Callable[[Any], bytes]
    failure: Callable[[Status], bytes]
    refusal: Callable[[Status], bytes] | None  # the JSON of a failure that can still set the status
    end: bytes = b""
    keep_alive: bytes = b""


def _line(key: str, message: Any) -> bytes:
    return encode({key: MessageToDict(message)}) + b"\n"


def _event(reply: Any) -> bytes:
    cursor: str = getattr(reply, "cursor", "")
    head = f"id: {cursor}\n".encode() if cursor else b""
    return b"%sdata: %s\n\n" % (head, encode(MessageToDict(reply)))


def _loom_event(reply: Any) -> bytes:
    fields = MessageToDict(
        reply,
        preserving_proto_field_name=True,
        use_integers_for_enums=True,
        unquote_int64_if_possible=True,
    )
    return b"data: %s\n\n" % encode(fields)


def _loom_failure(status: Status) -> bytes:
    fields = {"error": status.message, "progress": 0, "stage": "EXECUTION_STAGE_FAILED"}
    return b"data: %s\n\n" % encode(fields)


LINES = Framing(
    "application/json", partial(_line, "result"), partial(_line, "error"), partial(_line, "error")
)
EVENTS = Framing(
    "text/event-stream",
    _event,
    lambda status: b"event: failure\ndata: %s\n\n" % encode(MessageToDict(status)),
    lambda status: encode(MessageToDict(status)),
    end=b"event: end\ndata: {}\n\n",
    keep_alive=b": keep-alive\n\n",
)
LOOM_EVENTS = Framing("text/event-stream", _loom_event, _loom_failure, None)


def framings_of(method: MethodDescriptor) -> tuple[Framing, ...]:
    """The last is the default."""
    if method.name == "StreamWeave":
        return (LOOM_EVENTS,)
    return (EVENTS, LINES) if method.full_name.startswith("treadle.") else (LINES,)


class Stream:
    """The status waits until the RPC begins, replies or fails."""

    def __init__(
        self, replies: AsyncGenerator[Any, None], call: Exchange, framing: Framing, seconds: float
    ) -> None:
        self._replies, self._call, self._framing, self._seconds = replies, call, framing, seconds
        self._keeping_alive: list[asyncio.Task[None]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, framing = self._call, self._framing
        call.on_begin, last = self._begin, framing.end
        try:
            async with aclosing(self._replies) as replies:
                async for reply in replies:
                    data = await by_size(reply.ByteSize(), partial(framing.reply, reply))
                    await self._begin()
                    await self._write(data)
            await self._begin()
        except Exception as error:
            status = call.status_of(error)
            if framing.refusal and not call.has_started:
                await self._start(HTTP_STATUS.get(status.code, 500), "application/json")
                last = framing.refusal(status)
            else:
                await self._begin()
                last = framing.failure(status)
        finally:
            call.on_begin = None
            await cancel_and_wait(self._keeping_alive)
        await self._write(last, is_last=True)

    async def _begin(self) -> None:
        if not self._call.has_started:
            await self._start(200, self._framing.media_type)
            if self._framing.keep_alive:
                self._keeping_alive.append(asyncio.create_task(self._keep_alive()))

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._seconds)
            await self._write(self._framing.keep_alive)

    async def _start(self, status: int, media_type: str) -> None:
        headers = [(b"content-type", media_type.encode()), (b"x-accel-buffering", b"no")]
        await self._call.send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, data: bytes, *, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": data, "more_body": not is_last}
        await self._call.send(message)
