"""One connection: uvicorn's protocol, with the bounds on size and time that it lacks."""

import asyncio
import json
import logging
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import httptools
from google.rpc import code_pb2
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from treadle.core.errors import Code
from treadle.spec.limits import Limits

# uvicorn's lines hold URLs and exceptions' messages. The application logs its own bugs.
_SILENT = logging.Logger("silent", logging.CRITICAL + 1)
_LINGER_SECONDS = 2


def last_words(status: int, message: str, code: Code = Code.INVALID_ARGUMENT) -> bytes:
    """A whole response, for what never became a request."""
    body = json.dumps({"code": code_pb2.Code.Value(code.name), "message": message})
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
        f"x-content-type-options: nosniff\r\ncontent-length: {len(body)}\r\n"
        f"connection: close\r\n\r\n{body}"
    ).encode()


class _Enough(Exception):
    """Stops the parser from inside one of its callbacks."""


class Connection(HttpToolsProtocol):
    def __init__(self, config: Config, state: ServerState, limits: Limits) -> None:
        super().__init__(config, state, {})
        self.app, self.logger, self.access_log = self._serve, _SILENT, False
        self._limits = limits
        self._task: asyncio.Task[Any] | None = None
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._held = 0  # bytes that the parser has taken since it last gave anything
        self._in_head = self._in_body = self._is_deaf = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect(self._limits.http_stall_seconds)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._read_timer, self._write_timer):
            if timer:
                timer.cancel()
        if self._task and self._is_answering:
            self._task.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self._held += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not self._is_deaf:
                self._refuse(400, "The request is not valid HTTP/1.1.")
        else:
            if self._held > self._limits.http_header_bytes:
                self._refuse_head()

    def on_message_begin(self) -> None:
        if self._is_answering:  # pipelined, which would queue without a bound
            self.cycle.keep_alive, self._is_deaf = False, True
            raise _Enough
        super().on_message_begin()
        self._in_head = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # else it is a trailer
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        if size > self._limits.http_header_bytes:
            self._refuse_head()
            raise _Enough
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self._held, self._in_head, self._in_body = 0, False, True
            self._expect(None)  # the application times the body

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._held, self._in_body = 0, False
            super().on_message_complete()
            if not self._is_answering:
                self._expect(self._limits.http_stall_seconds)

    def on_response_complete(self) -> None:
        """A refused body is dropped for a moment, or its sender might never read the refusal."""
        seconds = self._limits.http_stall_seconds
        self._expect(min(seconds, _LINGER_SECONDS) if self._in_body else seconds)
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._abort_unless_read()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer and not self.transport.is_closing():
            self._write_timer.cancel()
            self._write_timer = None

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        """A client that leaves cancels its call."""
        self._task = asyncio.current_task()
        if not self.cycle.disconnected:
            with suppress(asyncio.CancelledError):
                await self.config.loaded_app(scope, receive, send)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer one, and the parser then skips the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            return self._refuse(400, "This server is no proxy.")
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser, self._held = httptools.HttpRequestParser(self), 0
        return self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _expect(self, seconds: float | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = self.loop.call_later(seconds, self._on_stall) if seconds else None

    def _on_stall(self) -> None:
        if not self._is_deaf and (self._in_head or self.cycle is None):
            seconds = self._limits.http_stall_seconds
            message = f"No whole request came in {seconds:g} s (limits.http_stall_seconds)."
            self._refuse(408, message, Code.DEADLINE_EXCEEDED)
        self._close()

    def _refuse_head(self) -> None:
        limit = self._limits.http_header_bytes
        self._refuse(431, f"The URL and headers pass {limit} bytes (limits.http_header_bytes).")

    def _refuse(self, status: int, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        self._is_deaf = True
        has_answer = self._in_body and self.cycle.response_started
        if not (has_answer or self.transport.is_closing()):
            self.transport.write(last_words(status, message, code))
        if self._is_answering:
            self.cycle.disconnected = True  # so nothing more is written
        self._close()

    def _close(self) -> None:
        self.transport.close()  # which waits until all is sent
        self._abort_unless_read()

    def _abort_unless_read(self) -> None:
        if not self._write_timer:
            seconds = self._limits.http_transfer_seconds
            self._write_timer = self.loop.call_later(seconds, self.transport.abort)
