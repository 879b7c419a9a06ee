"""One request and its response, as a call: metadata both ways, and a bounded body."""

import asyncio
import string
from collections.abc import Awaitable, Callable, Sequence
from email.utils import formatdate
from urllib.parse import quote

from starlette.types import Message, Receive, Scope, Send

from treadle.api.http.routes import Refusal
from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code
from treadle.spec.limits import Limits

_PREFIX = "grpc-metadata-"
_ALWAYS = (
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    ("referrer-policy", "no-referrer"),
)
_SAFE = string.punctuation + " "
_MAX_TRAILERS, _MAX_TRAILER = 16, 200  # a request can draw any number of warnings


class Exchange(Call):
    def __init__(self, scope: Scope, receive: Receive, send: Send, limits: Limits) -> None:
        self.headers: dict[str, str] = {}
        for raw_name, raw in scope["headers"]:
            name, value = raw_name.decode("latin-1"), _text(raw)
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value
        named = {
            k.removeprefix(_PREFIX): v for k, v in self.headers.items() if k.startswith(_PREFIX)
        }
        super().__init__(self.headers | named, lambda: _peer(scope))
        self.reply_headers: list[tuple[str, str]] = []
        self.on_begin: Callable[[], Awaitable[None]] | None = None
        self.has_started = False
        self._receive, self._send, self._limits = receive, send, limits
        self._size, self._deadline, self._has_body = 0, 0.0, False

    async def begin(self, metadata: Sequence[tuple[str, str]] = ()) -> None:
        self.reply_headers += [(_PREFIX + name, value) for name, value in metadata]
        if self.on_begin:
            await self.on_begin()

    def check_length(self) -> None:
        self._check_size(int(self.headers.get("content-length", 0)))  # the parser vouches for it

    async def receive(self) -> Message:
        """Raises TreadleError."""
        if self._has_body or self.has_started:  # the caller waits to hear of a disconnection
            return await self._receive()
        limits, now = self._limits, asyncio.get_running_loop().time()
        self._deadline = self._deadline or now + limits.http_transfer_seconds
        try:
            async with asyncio.timeout_at(min(self._deadline, now + limits.http_stall_seconds)):
                message = await self._receive()
        except TimeoutError:
            why = (
                f"The body paused for {limits.http_stall_seconds:g} s (limits.http_stall_seconds), "
                f"or took {limits.http_transfer_seconds:g} s (limits.http_transfer_seconds)."
            )
            raise Refusal(408, why, Code.DEADLINE_EXCEEDED) from None
        if message["type"] == "http.disconnect":
            raise Refusal(499, "The client has gone.", Code.CANCELLED)
        self._size += len(message["body"])
        self._check_size(self._size)
        self._has_body = not message["more_body"]
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.has_started = True
            own = list(message.get("headers", ()))
            taken = {name.decode().lower() for name, _ in own}
            added = [
                (name.encode(), quote(value, _SAFE, errors="replace").encode())
                for name, value in self._headers_for(message["status"])
                if name not in taken
            ]
            message = {**message, "headers": own + added}
        await self._send(message)

    def _headers_for(self, status: int) -> list[tuple[str, str]]:
        headers = [*_ALWAYS, ("date", formatdate(usegmt=True)), *self.reply_headers]
        for name, value in self.trailers[:_MAX_TRAILERS]:
            headers.append((f"grpc-trailer-{name}", value[:_MAX_TRAILER]))
        if status == 401:
            headers.append(("www-authenticate", 'Bearer realm="treadle"'))
        elif status == 408:
            headers.append(("connection", "close"))
        elif status == 429 and "retry_after" in self.facts:
            headers.append(("retry-after", self.facts["retry_after"]))
        return headers

    def _check_size(self, size: int) -> None:
        if size > (limit := self._limits.request_bytes):
            raise Refusal(413, f"The body is larger than {limit} bytes (limits.request_bytes).")


def _text(value: bytes) -> str:
    """curl sends UTF-8, and a browser Latin-1."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def _peer(scope: Scope) -> str:
    host, port = scope.get("client") or ("", 0)
    return f"http [{host}]:{port}" if ":" in host else f"http {host}:{port}"
