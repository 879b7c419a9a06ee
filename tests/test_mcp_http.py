"""Agents that use MCP servers over HTTP."""

import secrets

import pytest
from aiohttp import web
from mcp_mock import OBJECT, Mock
from mcp_support import agent_using, degraded, offered, results, server_file

from treadle.testing import call, eventually


class HttpMock:
    def __init__(self):
        self.mock, self.sessions, self.port = Mock(), set(), 0

    async def start(self):
        app = web.Application()
        app.router.add_post("/mcp", self.post)
        self.runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()
        self.port = self.runner.addresses[0][1]

    async def post(self, request):
        message, session = await request.json(), request.headers.get("mcp-session-id")
        if request.headers.get("authorization") != "Bearer sesame":
            return web.Response(status=401, text=f"not {request.headers.get('authorization')}")
        if message["method"] == "initialize":
            self.sessions.add(session := secrets.token_hex(4))
        elif session not in self.sessions:
            return web.Response(status=404 if session else 400)
        arguments = (message.get("params") or {}).get("arguments", {})
        if "status" in arguments:
            return web.Response(status=arguments["status"])
        if "size" in arguments:
            arguments["padding"] = "x" * arguments["size"]
        if reply := self.mock.answer(message):
            return web.json_response(reply, headers={"mcp-session-id": session})
        return web.Response(status=202)


@pytest.fixture
async def remote():
    mock = HttpMock()
    await mock.start()
    yield mock
    await mock.runner.cleanup()


@pytest.mark.slow
async def test_sessions_statuses_and_outages(serve, model, remote):
    url = f"http://127.0.0.1:{remote.port}/mcp?key=in-the-url"
    servers = {
        "shop": {"transport": "http", "url": url, "headers": {"Authorization": "Bearer ${KEY}"}},
        "locked": {"url": url, "headers": {"Authorization": "Bearer wrong-key"}},
    }
    settings = server_file(servers) + "limits: {tool_result_bytes: 100000}\n"
    files = {"treadle.yaml": settings, **agent_using("shop", "locked")}
    server = await serve(files, env={"KEY": "sesame"})
    assert await results(server, model, call("shop_grow", {"n": 1})) == ['{"n": 1}']
    assert "HTTP 401. Check the credentials" in await degraded(server)

    remote.sessions.clear()
    remote.mock = Mock([*remote.mock.tools, {"name": "fresh", "inputSchema": OBJECT}])
    assert await results(server, model, call("shop_grow", {"n": 2})) == ['{"n": 2}']
    assert remote.mock.calls == ["grow"]
    assert "shop_fresh" in await offered(server, model)

    busy, broken, huge = await results(
        server,
        model,
        call("shop_fresh", {"status": 429}),
        call("shop_fresh", {"status": 502}),
        call("shop_fresh", {"size": 200_000}),
    )
    assert "did not take the call" in busy and "HTTP 429" in busy
    assert "may have taken effect" in broken and "HTTP 502" in broken
    assert "may have taken effect" in huge and "limits.tool_result_bytes" in huge

    async def then_it_goes_away(request):
        await remote.runner.cleanup()
        return call("shop_about")

    model.will(then_it_goes_away)
    (down,) = await results(server, model)
    assert "is not connected: its url is unreachable" in down
    assert await offered(server, model) == {}
    await remote.start()
    await eventually(lambda: offered(server, model))
    seen = f"{server.log}{await server.agents()}{busy}{broken}{down}"
    assert not any(secret in seen for secret in ("sesame", "wrong-key", "in-the-url", "Traceback"))
