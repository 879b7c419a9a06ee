"""The SDK's server, made anew for each request and its caller."""

import secrets
from importlib.metadata import version
from typing import Any

from mcp.server.lowlevel.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.api.http.adapters.mcp.tools import AgentTools, Running, running_name
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface
from treadle.core.logs import silence
from treadle.runtime.endings import CANCELLED

_VERSION = version("treadle")
silence("mcp")


class Endpoint:
    def __init__(self, surface: Surface) -> None:
        self._surface, self._running = surface, Running()

    def respond(self, call: Call, body: bytes, message: dict[str, Any]) -> ASGIApp:
        method, params = message.get("method"), message.get("params")
        if method == "notifications/cancelled" and isinstance(params, dict):
            name = running_name(call, params.get("requestId"))
            if name and (turn := self._running.get(name)):
                turn.stop(CANCELLED)
        tools = AgentTools(self._surface, call, self._running)
        server: Server[Any] = Server(
            "treadle",
            version=_VERSION,
            on_list_tools=tools.list_tools,
            on_call_tool=tools.call_tool,
            get_tool_input_schema=lambda _: None,  # no argument is repeated in a header
        )
        server.middleware.clear()  # its spans: a turn has a trace of its own
        manager = StreamableHTTPSessionManager(
            server,
            stateless=True,
            json_response=method != "tools/call",
            max_request_body_size=len(body),  # the listener has bounded it
        )

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def receive_again() -> Message:
                return unread.pop() if unread else await receive()

            async def send_with_id(sent: Message) -> None:
                # Nothing is kept under it. It tells one client's request ids from another's.
                if method == "initialize" and sent.get("status") == 200:
                    header = b"mcp-session-id", secrets.token_hex(16).encode()
                    sent = {**sent, "headers": [*sent["headers"], header]}
                await send(sent)

            # The body has been read as JSON, whatever its type was said to be.
            others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
            scope = {**scope, "headers": [*others, (b"content-type", b"application/json")]}
            async with manager.run():
                await manager.handle_request(scope, receive_again, send_with_id)

        return respond
