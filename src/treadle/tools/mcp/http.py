"""The HTTP client under the SDK's transports, which hide statuses and bound no JSON body."""

from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass

import httpx2

from treadle.spec.mcp import McpServerSpec
from treadle.tools.mcp.failures import LinkFailed

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_FAREWELL_SECONDS = 2


class TooLarge(httpx2.ReadError):
    pass


@dataclass
class Exchange:
    """How the last POST of the task that set it was answered."""

    status: int = 0
    had_session: bool = False


# The SDK posts a message in the context of the task that sent it.
exchange: ContextVar[Exchange] = ContextVar("exchange")


def make_client(
    spec: McpServerSpec, limit: int, lose: Callable[[str], None] | None
) -> httpx2.AsyncClient:
    """Blocks, to load certificates. `lose` is for a session that ends with its event stream."""

    async def on_request(request: httpx2.Request) -> None:
        if request.method == "DELETE":  # ends the session, and must not hold up a shutdown
            request.extensions["timeout"] = httpx2.Timeout(_FAREWELL_SECONDS).as_dict()

    async def on_response(response: httpx2.Response) -> None:
        if response.request.method == "POST" and (current := exchange.get(None)):
            current.status = response.status_code
            current.had_session = "mcp-session-id" in response.request.headers
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.stream = _Bounded(response.stream, limit)
        elif lose:
            response.stream = _Watched(response.stream, lose)

    try:
        return httpx2.AsyncClient(
            headers={"accept-encoding": "identity", **spec.headers},
            timeout=httpx2.Timeout(spec.connection_timeout_seconds, read=None),
            trust_env=httpx2.URL(spec.url).host not in _LOOPBACK,  # which no proxy can reach
            event_hooks={"request": [on_request], "response": [on_response]},
        )
    except (httpx2.InvalidURL, ValueError):
        raise LinkFailed("its url or one of its headers is not valid") from None


def explain_status(status: int) -> str:
    fix = "Check the credentials in its headers" if status in (401, 403) else "Check its url"
    return f"it answered with HTTP {status}" + (f". {fix}" if status < 429 else "")


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, limit: int) -> None:
        self._stream, self._room = stream, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._room -= len(chunk)
            if self._room < 0:
                raise TooLarge("it sent a message larger than limits.tool_result_bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Watched(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, lose: Callable[[str], None]) -> None:
        self._stream, self._lose = stream, lose

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        self._lose("its event stream ended")
        await self._stream.aclose()
