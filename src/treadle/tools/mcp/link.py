"""One open session with a server. It imports the SDK, which is slow, so load it in a thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Literal

import httpx2
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from treadle import __version__
from treadle.core.logs import silence
from treadle.core.tasks import cancel_and_wait, in_daemon_thread
from treadle.core.text import shorten
from treadle.core.tool import OutcomeUnknown, ToolError, ToolFault
from treadle.spec.mcp import McpServerSpec, Transport
from treadle.spec.settings import Settings
from treadle.tools.mcp.child import running_child
from treadle.tools.mcp.failures import LinkFailed, NotDelivered
from treadle.tools.mcp.http import Exchange, TooLarge, exchange, explain_status, make_client
from treadle.tools.mcp.listing import Listing, is_chosen
from treadle.tools.mcp.masking import scrubbed
from treadle.tools.mcp.results import text_of
from treadle.tools.mcp.schemas import read_listing
from treadle.tools.mcp.stdio import over_pipes

_Way = Literal["stdio", "old stdio", "streamable", "sse"]
# Old servers exit when asked which versions they speak, and files say `http` for both kinds.
_WAYS: dict[Transport, tuple[_Way, ...]] = {
    "stdio": ("stdio", "old stdio"),
    "streamable-http": ("streamable",),
    "http": ("streamable", "sse"),
    "sse": ("sse", "streamable"),
}
_MAX_PAGES, _MAX_TOOLS = 1_000, 5_000
_AS_LISTED = "treadle/tools"
_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout)
_NO_VERDICT = (types.INTERNAL_ERROR, types.PARSE_ERROR, types.CONNECTION_CLOSED)

silence("mcp", "client", "httpx2", "httpcore2")


class Link:
    client: Client

    def __init__(self, spec: McpServerSpec) -> None:
        self._spec = spec
        self.lost = ""  # why, once it is
        self.needs_look = asyncio.Event()  # it is lost, may be, or has other tools now
        self.is_suspect = False  # a call was given up, and nothing was answered since
        self.idle = asyncio.Event()
        self.idle.set()
        self._calls = 0
        self._listed: tuple[list[Any], Listing] = ([], Listing())

    def lose(self, why: str) -> None:
        self.lost = self.lost or why
        self.needs_look.set()

    @property
    def capabilities(self) -> list[str]:
        return sorted(self.client.server_capabilities.model_dump(exclude_none=True))

    async def list_tools(self) -> Listing:
        """The same object for as long as the server lists the same. Raises LinkFailed."""
        exchange.set(answer := Exchange())
        try:
            entries = await self._entries()
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND or self.client.server_capabilities.tools:
                raise LinkFailed(self.explain(error, answer)) from None
            entries = []
        except ValueError as error:
            raise LinkFailed(self.explain(error, answer)) from None
        self.is_suspect = False
        if entries != self._listed[0]:
            wanted = filter(self._is_offered, entries)
            self._listed = entries, await in_daemon_thread(lambda: read_listing(wanted))
        return self._listed[1]

    async def _entries(self) -> list[Any]:
        entries, cursors, cursor = list[Any](), set[str](), None
        while len(cursors) < _MAX_PAGES and len(entries) <= _MAX_TOOLS:
            page = await self.client.list_tools(cursor=cursor)
            entries += (page.meta or {})[_AS_LISTED]
            if not (cursor := page.next_cursor) or cursor in cursors:
                return entries
            cursors.add(cursor)
        raise LinkFailed(f"it lists more than {_MAX_TOOLS:,} tools or {_MAX_PAGES:,} pages")

    def _is_offered(self, entry: Any) -> bool:
        name = str(entry.get("name")) if isinstance(entry, dict) else ""
        return is_chosen(name, self._spec.include, self._spec.exclude)

    async def call(self, tool: str, arguments: dict[str, Any]) -> str:
        """Raises ToolError or NotDelivered. Cancelling it tells the server to stop."""
        token = exchange.set(answer := Exchange())
        self._calls += 1
        self.idle.clear()
        try:
            result = await self.client.call_tool(tool, arguments)
        except asyncio.CancelledError:
            self.is_suspect = True
            self.needs_look.set()
            raise
        except Exception as error:
            raise self._verdict(error, answer) from None
        finally:
            exchange.reset(token)
            self._calls -= 1
            if not self._calls:
                self.idle.set()
        self.is_suspect = False
        return text_of(result)

    def _verdict(self, error: Exception, answer: Exchange) -> Exception:
        why, status = self.explain(error, answer), answer.status
        is_reply = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
        if isinstance(error, MCPError) and is_reply:
            said = shorten(scrubbed(error.message, self._spec), 2_000)
            is_sound = status < 300 and error.code not in _NO_VERDICT
            if is_sound or error.code == types.INVALID_PARAMS:
                return ToolError(f"The MCP server refused the call: {said}")
            why = f"{why} ({said})" if status < 300 else why
        # The standard says 404 for a session that is gone, and many servers say 400.
        is_forgotten = answer.had_session and status in (400, 404)
        if is_forgotten or (not status and isinstance(error.__cause__, _NOT_SENT)):
            self.lose("it has forgotten the session" if is_forgotten else why)
            return NotDelivered(self.lost)
        self.needs_look.set()
        if 300 <= status < 500 or status == 503:
            return ToolFault(f"The MCP server did not take the call: {why}.")
        return OutcomeUnknown(f"The call may have taken effect, but the MCP server failed: {why}.")

    def explain(self, error: BaseException, answer: Exchange) -> str:
        """In our words, since the server's and the libraries' may quote a secret."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = error.__cause__ if isinstance(error, MCPError) and error.__cause__ else error
        if self.lost or isinstance(error, LinkFailed):
            return self.lost or str(error)
        if isinstance(cause, TooLarge):
            return str(cause)
        if isinstance(cause, httpx2.HTTPStatusError):
            return explain_status(cause.response.status_code)
        if isinstance(cause, _NOT_SENT):
            is_tls = "SSL" in str(cause) or "certificate" in str(cause)
            return "its TLS certificate or handshake failed" if is_tls else "its url is unreachable"
        if isinstance(cause, httpx2.LocalProtocolError | httpx2.UnsupportedProtocol):
            return "its url or one of its headers is not valid"
        if isinstance(cause, ConnectionClosedError | httpx2.RequestError):
            return "the connection broke"
        if answer.status >= 300:
            return explain_status(answer.status)
        if isinstance(error, MCPError):
            return f"it answered with the error {error.code}"
        return "its answer is not valid MCP"

    async def on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.needs_look.set()

    async def listen(self) -> None:
        """From protocol 2026-07-28 on, changes are sent only to a client that asks for them."""
        offer = self.client.server_capabilities.tools
        if (
            self.client.protocol_version in MODERN_PROTOCOL_VERSIONS
            and offer
            and offer.list_changed
        ):
            while True:
                with suppress(Exception):  # the regular looks notice changes too
                    async with self.client.listen(tools_list_changed=True) as changes:
                        self.needs_look.set()  # nothing earlier is replayed
                        async for _ in changes:
                            self.needs_look.set()
                    self.needs_look.set()
                await asyncio.sleep(5)


@asynccontextmanager
async def open_link(spec: McpServerSpec, settings: Settings) -> AsyncIterator[Link]:
    """Raises LinkFailed. The caller sets the deadline."""
    reasons = []
    for way in _WAYS[spec.chosen_transport]:
        link, was_open = Link(spec), False
        exchange.set(answer := Exchange())
        try:
            async with AsyncExitStack() as stack:
                client = Client(
                    await _transport(way, link, spec, settings, stack),
                    mode="auto" if way in ("stdio", "streamable") else "legacy",
                    client_info=types.Implementation(name="treadle", version=__version__),
                    message_handler=link.on_message,
                    middleware=[_keep_tools_raw],
                    validate_tool_results=False,  # the call has taken effect by then
                    cache=None,
                )
                link.client = await stack.enter_async_context(client)
                stack.push_async_callback(cancel_and_wait, [asyncio.create_task(link.listen())])
                was_open = True
                yield link
            return
        except Exception as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None  # which a failing clean-up replaced
            reasons.append(link.explain(error, answer))
            if was_open:
                raise LinkFailed(reasons[-1]) from None
    raise LinkFailed(reasons[0])


async def _transport(
    way: _Way, link: Link, spec: McpServerSpec, settings: Settings, stack: AsyncExitStack
) -> Any:
    limit = settings.spec.limits.tool_result_bytes
    if way in ("stdio", "old stdio"):
        child = running_child(spec, settings.root, settings.environ)
        return over_pipes(await stack.enter_async_context(child), limit, link.lose)
    lose = link.lose if way == "sse" else None
    http = await in_daemon_thread(lambda: make_client(spec, limit, lose))
    stack.push_async_callback(http.aclose)
    if way == "sse":
        return sse_client(
            spec.url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=limit
        )
    return streamable_http_client(
        spec.url, http_client=http, max_sse_event_size=limit, keep_open_on_network_error=True
    )


async def _keep_tools_raw(message: Any, call_next: Any) -> Any:
    """The SDK refuses a whole page for one bad tool, so the tools go around its check."""
    result = await call_next(message)
    if message.method != "tools/list":
        return result
    entries = result["tools"] if isinstance(result.get("tools"), list) else []
    # Newer protocols copy some arguments into headers, which the SDK learns from the schemas.
    for_headers = [
        {"name": each["name"], "inputSchema": {"type": "object", "properties": properties}}
        for each in entries
        if message.context.protocol_version in MODERN_PROTOCOL_VERSIONS
        and isinstance(each, dict)
        and isinstance(each.get("name"), str)
        and isinstance(each.get("inputSchema"), dict)
        and isinstance(properties := each["inputSchema"].get("properties"), dict)
    ]
    return result | {"tools": for_headers, "_meta": {_AS_LISTED: entries}}
