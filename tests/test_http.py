"""The HTTP port of an open server: the gateway, its streams, and what it refuses."""

import asyncio
import base64
import json
import shutil
import socket
from contextlib import AsyncExitStack, suppress
from urllib.parse import quote, urlsplit

import pytest
import pytest_asyncio
from http_support import connection, events_in, head, http_server, raw, until_closed
from prometheus_client.parser import text_string_to_metric_families
from support import agent_file

from treadle.api.access.rules import options_of
from treadle.api.http.decoding import WITH_BODY
from treadle.api.http.router import VARIABLE
from treadle.api.rpcs.dispatch import SERVICES
from treadle.testing import Failure, Reply, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
SSE = {"accept": "text/event-stream"}
PAGE = "https://app.example.com"
LIMIT = 2_000_000
SETTINGS = f"""
server:
  heartbeat_seconds: 0.05
  allow_time_override: true
  allowed_hosts: [treadle.example.com]
  cors: {{allowed_origins: ["{PAGE}/"]}}
limits:
  request_bytes: {LIMIT}
  http_stall_seconds: 0.7
  http_transfer_seconds: 1.5
  http_connections: 12
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    files = {
        "treadle.yaml": SETTINGS,
        "agents/default.yaml": agent_file("default"),
        "agents/counted.yaml": agent_file("counted", observability={"tags": {"le": "x"}}),
        "agents/hidden.yaml": agent_file("hidden", observability={"export_metrics": False}),
    }
    async with http_server(tmp_path_factory.mktemp("http"), files) as started:
        yield started


async def state_of(server, turn_id):
    reply = await server.http.get("/treadle/v1/turns:get", params={"id": turn_id})
    return reply.json().get("turn", {}).get("state")


async def until_state(server, turn_id, state):
    async def has_it():
        return await state_of(server, turn_id) == f"TURN_STATE_{state}"

    await eventually(has_it)


async def test_json_is_camel_case_out_and_either_casing_in(server):
    first = await server.http.post("/v1/weave", json={"query": "Hi", "sessionId": "case"})
    await server.http.post("/v1/weave", json={"query": "More", "session_id": "case"})
    history = await server.http.get("/v1/sessions/case/history?limit=1&colour=red")

    assert (first.json()["text"], first.json()["sessionId"]) == ("Done.", "case")
    assert isinstance(first.json()["contextState"]["contextTokensMax"], str)
    assert first.headers["x-content-type-options"] == "nosniff"
    assert first.headers["cache-control"] == "no-store"
    assert len(history.json()["messages"]) == 1
    assert history.headers["grpc-trailer-warning"] == "the parameter colour has no effect"


@pytest.mark.parametrize("name", ["a/b", "x:subscribe", "50% é?#", "a%2Fb", "a/history"])
async def test_a_path_variable_holds_any_text(server, name):
    await server.http.post("/v1/weave", json={"query": "Hi", "sessionId": name})
    found = await server.http.get(f"/v1/sessions/{quote(name, safe='')}")
    assert found.json()["id"] == name


async def test_literal_routes_win_and_unknown_ones_say_so(server):
    missing = await server.http.get("/v1/artifacts/none")
    wrong = await server.http.put("/v1/sessions")

    assert (await server.http.get("/v1/artifacts/stats")).status_code == 200
    assert (missing.status_code, missing.json()["code"]) == (404, 5)
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "GET, POST")
    assert (await server.http.get("/nowhere")).status_code == 404
    assert (await server.http.head("/health")).status_code == 200
    assert (await server.http.get("/health")).json() == {"status": "healthy"}
    assert (await server.http.get("/ready")).json() == {"status": "ready"}


async def test_headers_are_metadata(server):
    body, key = {"query": "Hi", "sessionId": "hers"}, {"idempotency-key": "once"}
    first = await server.http.post("/v1/weave", json=body, headers={"x-user-id": "ada"} | key)
    loom = {"Grpc-Metadata-X-User-Id": "ada"}
    again = await server.http.post("/v1/weave", json=body, headers=loom | key)

    assert again.json()["traceId"] == first.json()["traceId"]
    assert (await server.http.get("/v1/sessions/hers")).status_code == 404
    assert (await server.http.get("/v1/sessions/hers", headers=loom)).status_code == 200


async def test_looms_events_have_their_own_json(server):
    body = {"query": "Hi", "sessionId": "sse", "other": 1, "occurred_at": {"seconds": 10**9}}
    reply = await server.http.post("/v1/weave:stream", json=body)
    events = events_in(reply.text)
    refused = await server.http.post("/v1/weave:stream", json={"query": "Hi", "agent_id": "no"})

    assert reply.headers["content-type"] == "text/event-stream"
    assert reply.headers["grpc-metadata-session-id"] == "sse"
    assert "other" in reply.headers["grpc-trailer-warning"]
    assert {key for event in events for key in event} == {"data"}
    last = events[-1]["data"]
    assert (last["stage"], last["partial_content"], type(last["timestamp"])) == (7, "Done.", int)
    [failure] = [event["data"] for event in events_in(refused.text)]
    assert (refused.status_code, failure["stage"]) == (200, "EXECUTION_STAGE_FAILED")
    assert failure["error"] and failure["progress"] == 0


async def test_a_turn_that_fails_midway_ends_with_looms_error_event(server):
    server.model.will(Failure(400, "No."))
    reply = await server.http.post("/v1/weave:stream", json={"query": "Hi"})
    assert "No." in events_in(reply.text)[-1]["data"]["error"]


async def test_a_turn_is_watched_as_lines_or_as_events_that_resume(server):
    server.model.will(Reply("One two three.", hold=(hold := asyncio.Event())))
    turn = (await server.http.post("/treadle/v1/turns", json={"text": "Hi"})).json()["turn"]
    url, heard = f"/treadle/v1/turns:watch?id={turn['id']}", ""
    async with server.http.stream("GET", url, headers=SSE) as reply:
        async for piece in reply.aiter_text():
            heard += piece
            if "textDelta" in heard and ": keep-alive" in heard and heard.endswith("\n\n"):
                break
    hold.set()
    before = events_in(heard)
    rest = await server.http.get(url, headers=SSE | {"last-event-id": before[-1]["id"]})
    *after, end = events_in(rest.text)
    lines = (await server.http.get(url)).text.splitlines()
    missing = await server.http.get("/treadle/v1/turns:watch?id=none/1")

    assert "".join(e["data"].get("textDelta", "") for e in before + after) == "One two three."
    assert all(event["id"] == event["data"]["cursor"] for event in before + after)
    assert end["event"] == "end"
    assert json.loads(lines[-1])["result"]["ended"]["answer"] == "One two three."
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, 5)


@pytest.mark.parametrize("path", ["/v1/weave", "/v1/weave:stream"])
async def test_a_client_that_leaves_cancels_its_call(server, path):
    server.model.will(Reply("Never ends.", hold=asyncio.Event()))
    session = f"left{len(path)}"
    body = json.dumps({"query": "Hi", "session_id": session}).encode()
    async with connection(server, head(f"POST {path}", f"content-length: {len(body)}") + body):
        await eventually(lambda: not server.model.unused)
    await until_state(server, f"{session}/1", "CANCELLED")


async def test_every_rpc_has_a_route_that_can_carry_its_request(server):
    paths = (await server.http.get("/openapi.json")).json()["paths"]
    for method in (method for service in SERVICES for method in service.methods):
        verb, path = options_of(method).http.split()
        assert paths[path][verb.lower()]["x-treadle-rule"]["action"] == method.name
        fields = method.input_type.fields_by_name
        for name, _ in VARIABLE.findall(path):
            outer, _, inner = name.partition(".")
            field = fields[outer].message_type.fields_by_name[inner] if inner else fields[outer]
            assert field.type in (field.TYPE_STRING, field.TYPE_ENUM)
        assert verb in WITH_BODY or not any(field.message_type for field in fields.values())


@pytest.mark.slow
async def test_the_openapi_document_is_valid_and_describes_real_replies(server):
    import jsonschema
    from openapi_spec_validator import validate

    document = (await server.http.get("/openapi.json")).json()
    await asyncio.to_thread(validate, document)
    reply = (await server.http.post("/v1/weave", json={"query": "Hi"})).json()
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        schema["additionalProperties"] = False
    jsonschema.validate(reply, document | schemas["loom.v1.WeaveResponse"])


async def test_metrics_count_turns_from_the_start_and_name_no_user(server):
    for agent in ("counted", "counted", "hidden"):
        body = {"query": "Hi", "agentId": agent}
        await server.http.post("/v1/weave", json=body, headers={"x-user-id": "grace"})
    text = (await server.http.get("/metrics")).text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def value(name, **labels):
        [found] = [
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return found

    ours = {"gen_ai_agent_name": "counted", "tag_le": "x"}
    assert value("treadle_turns_total", treadle_outcome="completed", **ours) == 2
    assert value("treadle_turn_duration_seconds_bucket", le="+Inf", **ours) == 2
    assert value("gen_ai_client_token_usage_sum", gen_ai_token_type="output", **ours) == 4
    assert value("treadle_agents", status="running") == 3
    assert value("treadle_open_turns") == 0
    assert "grace" not in text and "hidden" not in text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.example.net"}, 403),
        ({"host": "localhost.example.net:80"}, 403),
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "Treadle.example.com"}, 200),
        ({"origin": "https://other.example.net"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:2", "host": "localhost:1"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:1"}, 200),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"sec-fetch-site": "cross-site", "origin": PAGE}, 200),
    ],
)
async def test_a_foreign_page_is_refused(server, headers, status):
    for path in ("/health", "/v1/agents"):
        reply = await server.http.get(path, headers=headers)
        assert reply.status_code == status
        allowed = reply.headers.get("access-control-allow-origin")
        assert allowed == (PAGE if headers.get("origin") == PAGE else None)


async def test_a_named_origin_gets_its_preflight(server):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,last-event-id",
    }
    reply = await server.http.options("/v1/weave", headers=asking | {"origin": PAGE})
    other = await server.http.options("/v1/weave", headers=asking | {"origin": "http://a.example"})

    assert (reply.status_code, other.status_code) == (204, 403)
    assert reply.headers["access-control-allow-headers"] == "authorization, last-event-id"


BAD_BODIES = {
    "cut": (b'{"query": ', "not valid JSON"),
    "list": (b"[]", "JSON object"),
    "deep": (b'{"context":' + b"[" * 150_000, "nested too deeply"),
    "bytes": (b'{"query": "\xff"}', "UTF-8"),
    "surrogate": (b'{"query": "\\ud800 and"}', "not valid JSON"),
    "nan": (b'{"maxRounds": NaN}', "not valid JSON"),
    "float": (b'{"maxRounds": 1e999}', "range"),
    "digits": (b'{"maxRounds": ' + b"9" * 9_000 + b"}", "range"),
    "int32": (b'{"maxRounds": 99999999999}', "range"),
    "type": (b'{"query": 1}', "query"),
    "unknown": (b'{"querry": "Hi"}', "querry"),
}


@pytest.mark.parametrize("name", BAD_BODIES)
async def test_a_malformed_body_is_refused(server, name):
    body, phrase = BAD_BODIES[name]
    reply = await server.http.post("/v1/weave", content=body)
    assert (reply.status_code, reply.json()["code"]) == (400, 3)
    assert phrase in reply.json()["message"]


@pytest.mark.parametrize(
    "url",
    [
        "/v1/sessions/%ff",
        "/v1/sessions?limit=x",
        "/v1/sessions?limit=1&limit=2",
        "/v1/sessions?state=%ff",
        "/treadle/v1/turns?onlyOpen=perhaps",
    ],
)
async def test_a_malformed_url_is_refused(server, url):
    assert (await server.http.get(url)).status_code == 400


async def test_many_values_are_refused_and_a_text_full_of_commas_is_not(server):
    many = await server.http.post("/v1/weave", content=b'{"a":[' + b"[]," * 300_000 + b"0]}")
    text = await server.http.post("/v1/sessions", json={"name": "a", "x": '\\",' * 300_000})
    garbled = await server.http.post("/v1/artifacts", json={"name": "a", "content": "no base64!"})

    assert (many.status_code, garbled.status_code) == (413, 400)
    assert 'no field named "x"' in text.json()["message"]


async def test_what_is_too_large_stalled_or_no_http_is_refused(server):
    chunked = head("POST /v1/weave", "transfer-encoding: chunked")
    cases = [
        (b"", 408),
        (b"GET /health HTTP/1.1\r\nhos", 408),
        (head("POST /v1/weave", "content-length: 10") + b"{", 408),
        (head("POST /v1/weave", f"content-length: {LIMIT + 1}"), 413),
        (head("GET /health", "x: " + "y" * 66_000), 431),
        (b"GET /" + b"y" * 66_000, 431),
        (b"\x16\x03\x01 hello", 400),
        (chunked + b"zz\r\n", 400),
        (head("CONNECT localhost:1"), 400),
    ]
    heard = await asyncio.gather(*(raw(server, sent) for sent, _ in cases))
    assert [int(each.split()[1]) for each in heard] == [status for _, status in cases]
    assert all(json.loads(each.partition(b"\r\n\r\n")[2])["message"] for each in heard)


@pytest.mark.parametrize(
    ("piece", "status"), [(b"x" * 50_000, b"413"), (b" ", b"408")], ids=["fast", "slow"]
)
async def test_an_endless_body_is_refused_and_then_cut(server, piece, status):
    async with connection(server, head("POST /v1/weave", "transfer-encoding: chunked")) as link:
        hearing = asyncio.create_task(until_closed(link[0]))
        with suppress(ConnectionError):
            while not hearing.done():
                link[1].write(b"%x\r\n%s\r\n" % (len(piece), piece))
                await link[1].drain()
                await asyncio.wait([hearing], timeout=0.005)
        assert (await hearing).split()[1] == status


async def test_a_connection_serves_requests_in_turn_but_queues_none(server):
    async with connection(server) as (reader, writer):
        for _ in range(2):
            writer.write(head("GET /health"))
            await reader.readuntil(b'"healthy"}')
        writer.write(head("GET /health") * 50)
        heard = await until_closed(reader)
    assert heard.count(b"200 OK") == 1 and b"connection: close" in heard


async def test_too_many_connections_are_turned_away(server):
    async with AsyncExitStack() as stack:
        links = [await stack.enter_async_context(connection(server)) for _ in range(13)]
        heard = await asyncio.gather(*(until_closed(reader) for reader, _ in links))
    assert any(b" 503 " in each and b"limits.http_connections" in each for each in heard)
    assert (await server.http.get("/health")).status_code == 200


@pytest.mark.slow
async def test_a_reader_that_never_reads_is_cut(server):
    content = base64.b64encode(b"x" * 1_400_000).decode()
    stored = await server.http.post("/v1/artifacts", json={"name": "big", "content": content})
    request = head(f"GET /v1/artifacts/{stored.json()['artifact']['id']}/content")
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", urlsplit(server.url).port))
        with pytest.raises(ConnectionError):
            async with asyncio.timeout(30):
                while True:
                    deaf.send(request)
                    await asyncio.sleep(0.2)


@pytest.mark.parametrize("flags", [(), ("--http2",)])
async def test_curl_needs_no_content_type(server, flags):
    assert shutil.which("curl"), "these tests need curl"
    process = await asyncio.create_subprocess_exec(
        *("curl", "-q", "-sS", "--noproxy", "*", *flags, "-d", '{"query": "Hi"}'),
        f"{server.url}/v1/weave",
        stdout=asyncio.subprocess.PIPE,
    )
    assert json.loads((await process.communicate())[0])["text"] == "Done."
