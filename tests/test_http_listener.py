"""Starting and stopping the HTTP port, its gate, and the browser module."""

import asyncio
import json
import os
import shutil
import signal
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from access_support import make_key, team_server
from http_support import assert_quiet, client_of, events_in, head, raw
from support import one_agent

from treadle.testing import Reply, Server, eventually
from treadle.testing.server import ServerExited

WATCHER = """
import { Treadle } from "./treadle.mjs";
const [url, token] = process.argv.slice(2);
const treadle = new Treadle({ url, token, retryMs: 5 });
const turn = await treadle.start({ text: "Hi" });
for await (const event of treadle.watch(turn.id)) console.log(JSON.stringify(event));
const refusal = await new Treadle({ url }).start({ text: "Hi" }).catch((error) => error);
console.log(refusal.status);
"""


def server_with(tmp_path, settings="{}", args=()):
    env = {"TREADLE_LLM_PROVIDER": "openai"}  # or it would look for a local model
    server = Server(tmp_path / "project", scratch=tmp_path, env=env, http=True, args=args)
    for path, content in (one_agent() | {"treadle.yaml": settings}).items():
        server.write(path, content)
    return server


async def test_the_gate_comes_first_and_a_stream_outlasts_the_signal_to_stop(tmp_path):
    async with team_server(tmp_path, one_agent(), http=True) as server, client_of(server) as http:
        for path in ("/nowhere", "/v1/sessions/%ff", "/v1/weave", "/openapi.json", "/metrics"):
            reply = await http.get(path)
            assert (reply.status_code, reply.headers["www-authenticate"][:6]) == (401, "Bearer")
        asking = "content-length: 99999999", "expect: 100-continue", "connection: close"
        assert (await raw(server, head("POST /v1/weave:stream", *asking))).split()[1] == b"401"
        key = await make_key(server, "eve", requests_per_minute=1)
        http.headers["authorization"] = f"Bearer {key.token}"
        assert (await http.get("/metrics")).status_code == 403
        assert int((await http.get("/v1/agents")).headers["retry-after"]) > 1

        async def is_draining():
            return (await http.get("/ready")).status_code == 503

        http.headers["authorization"] = f"Bearer {server.tokens['ada']}"
        server.model.will(Reply("One two.", hold=(hold := asyncio.Event())))
        async with http.stream("POST", "/v1/weave:stream", json={"query": "Hi"}) as reply:
            server.process.terminate()
            await eventually(is_draining)
            hold.set()
            events = events_in((await reply.aread()).decode())
        assert events[-1]["data"]["partial_content"] == "One two."
        assert await server.process.wait() == 0
        assert_quiet(server)


@pytest.mark.slow
async def test_a_taken_port_or_cors_for_everyone_stops_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        args = ["--http-port", str(taken.getsockname()[1])]
        with pytest.raises(ServerExited, match="it is in use"):
            await server_with(tmp_path, args=args).start()
    with pytest.raises(ServerExited, match="allows every origin"):
        await server_with(tmp_path / "cors", settings="server: {cors: {enabled: true}}").start()


@pytest.mark.slow
async def test_a_stalled_tls_handshake_is_cut(tmp_path):
    settings = "{server: {tls: {mode: self-signed}}, limits: {http_stall_seconds: 1}}"
    async with server_with(tmp_path, settings=settings) as server, client_of(server) as http:
        assert await raw(server, b"\x16\x03\x01") == b""
        assert b"healthy" not in await raw(server, head("GET /health"))
        assert (await http.get("/health")).status_code == 200
        assert_quiet(server)


@pytest.mark.slow
async def test_an_ipv6_host(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    async with server_with(tmp_path, args=["--host", "::1"]) as server, client_of(server) as http:
        assert (await http.get("/v1/agents")).status_code == 200


@pytest.mark.slow
async def test_the_browser_module_resumes_over_drops_and_a_restart(tmp_path):
    if not shutil.which("node"):
        assert not os.environ.get("CI"), "CI needs node"
        pytest.skip("needs node")
    answer, drops = " ".join(f"wörd{n}" for n in range(30)), []

    async def relay(reader, writer):
        """Cuts the first reply to a POST, and every stream in the middle of its second event."""
        with suppress(OSError, asyncio.IncompleteReadError):
            request = await reader.readuntil(b"\r\n\r\n")
            if is_post := request.startswith(b"POST"):
                request += await reader.readuntil(b"}")
            replies, upstream = await asyncio.open_connection(
                "127.0.0.1", urlsplit(server.url).port
            )
            try:
                upstream.write(request.replace(b"keep-alive", b"close"))
                if is_post:
                    writer.write(await replies.read() if drops else await replies.read(20))
                else:
                    writer.write(await replies.readuntil(b"}\n\n"))
                    writer.write((await replies.readuntil(b"}\n\n"))[:-6])
                drops.append(request)
            finally:
                upstream.close()
        writer.close()

    async with (
        team_server(tmp_path, one_agent(), http=True) as server,
        await asyncio.start_server(relay, "127.0.0.1", 0) as proxy,
    ):
        async with client_of(server) as http:
            (tmp_path / "treadle.mjs").write_text((await http.get("/treadle.js")).text)
        (tmp_path / "watcher.mjs").write_text(WATCHER)
        server.model.will(Reply("Lost words.", hold=asyncio.Event()), answer)
        url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        node = await asyncio.create_subprocess_exec(
            "node", tmp_path / "watcher.mjs", url, server.tokens["ada"], stdout=-1
        )
        try:
            events = []
            while not (events and "ended" in events[-1]):
                events.append(json.loads(await node.stdout.readline()))
                if events[-1].get("textDelta", "").startswith("Lost"):
                    await server.restart(signal.SIGKILL)
            assert await node.stdout.read() == b"401\n"
        finally:
            with suppress(ProcessLookupError):
                node.kill()
            await node.wait()

    texts = ["|" if "textReset" in event else event.get("textDelta", "") for event in events]
    assert "".join(texts).replace("Lost |", "Lost|") == f"Lost|{answer}"
    assert [event["note"]["kind"] for event in events if "note" in event] == ["started", "resumed"]
    assert len(server.model.requests) == 2 and len(drops) > 4
