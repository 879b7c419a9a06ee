"""REST, GraphQL, folders and MCP."""

import json
from pathlib import Path
from types import SimpleNamespace

import graphql
import pytest
from aiohttp import web
from backend_support import Tools, results
from mcp_support import MOCK, mock
from support import agent_file

TOKEN = "token-of-the-tests"
SCHEMA = graphql.build_schema(
    "type Pet { name: String } type Query { pet(id: Int!): Pet } type Mutation { adopt: Int }"
)


@pytest.fixture
async def api():
    seen, statuses = [], []

    async def answer(request):
        seen.append(request)
        if statuses:
            return web.Response(status=statuses.pop(0), text="not now")
        if "to" in request.query:
            raise web.HTTPFound(request.query["to"])
        if request.path == "/graphql":
            body, root = await request.json(), {"pet": {"name": "Rex"}, "adopt": 1}
            done = await graphql.graphql(SCHEMA, body["query"], root, None, body["variables"])
            return web.json_response(done.formatted)
        echo = {"url": request.raw_path, "body": await request.text(), **request.headers}
        return web.json_response(echo)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield SimpleNamespace(url=url, seen=seen, statuses=statuses)
    await runner.cleanup()


async def test_a_rest_call_stays_under_the_base_url(api, tmp_path):
    tools = Tools(tmp_path, "rest", base_url=f"{api.url}/v1/?version=2")

    assert list(tools.tools) == ["api_get"]
    query = {"tag": ["a&b", 1], "all": True, "version": 9}
    echo = json.loads(await tools.text("api_get", path="/my pets/a%2Fb?x=1", query=query))
    assert echo["url"] == "/v1/my%20pets/a%2Fb?version=2&x=1&tag=a%26b&tag=1&all=true"
    assert "/v1/moved" in await tools.text("api_get", path="a", query={"to": "/v1/moved"})
    for path in (
        "../x",
        "a/%2e%2e/%2E./x",
        "..\\x",
        "..;/x",
        "%252e%252e/x",
        f"{api.url}/x",
        api.url[5:],
    ):
        assert "invalid_path" in await tools.text("api_get", path=path), path
    for target in ("/admin", "/v1x", "/v1/../admin"):
        assert "invalid_path" in await tools.text("api_get", path="a", query={"to": target})
    assert all(request.path.startswith("/v1/") for request in api.seen)


@pytest.mark.parametrize(
    ("keys", "header", "value"),
    [
        ({"auth": {"token": "${T}"}}, "authorization", f"Bearer {TOKEN}"),
        ({"auth_type": "bearer", "auth_token_env": "T"}, "authorization", f"Bearer {TOKEN}"),
        ({"api_key_env": "T"}, "x-api-key", TOKEN),
        ({"auth": {"type": "apikey", "token": TOKEN, "header_name": "X-K"}}, "x-k", TOKEN),
        (
            {"auth": {"type": "basic", "username": "al", "password": "pw"}},
            "authorization",
            "Basic YWw6cHc=",
        ),
        ({"headers": {"X-Token": "${T}"}}, "x-token", TOKEN),
    ],
)
async def test_credentials_are_sent_and_never_shown(api, tmp_path, keys, header, value):
    tools = Tools(tmp_path, "rest-api", {"T": TOKEN}, base_url=api.url, **keys)

    echo = await tools.text("api_get", path="")

    assert api.seen[0].headers[header] == value
    assert "[hidden]" in echo and value.split()[-1] not in echo


async def test_only_safe_calls_are_tried_again(api, tmp_path):
    keys = {"max_retries": 2, "retry_delay_seconds": 0, "allow_writes": True, "max_bytes": 60}
    tools = Tools(tmp_path, "rest", base_url=api.url, **keys)

    async def outcome(statuses, name, **arguments):
        api.statuses[:], api.seen[:] = statuses, []
        return await tools.text(name, path="pets", **arguments), len(api.seen)

    text, tries = await outcome([503, 429], "api_get")
    assert "Cut at 60 bytes" in text and tries == 3
    assert await outcome([503] * 5, "api_get") == ("ToolFault http_503: not now", 3)
    assert await outcome([404], "api_get") == ("ToolError http_404: not now", 1)
    text, tries = await outcome([503], "api_send", method="POST")
    assert text.startswith("OutcomeUnknown") and tries == 1
    text, _ = await outcome([], "api_send", method="PUT", body={"a": 1})
    assert '{\\"a\\": 1}' in text and api.seen[0].content_type == "application/json"


async def test_graphql_reads_unless_writes_are_allowed(api, tmp_path):
    tools = Tools(tmp_path, "graphql", endpoint=f"{api.url}/graphql")

    for query in (
        "mutation { adopt }",
        "query A { a } mutation B { adopt }",
        "subscription { a }",
        "{",
    ):
        assert "query_refused" in await tools.text("graphql_query", query=query)
    assert api.seen == [] and "graphql_mutation" not in tools.tools
    query = "query($n: Int!) { pet(id: $n) { ...P } } fragment P on Pet { name } # mutation"
    assert "Rex" in await tools.text("graphql_query", query=query, variables={"n": 1})
    assert "ToolError query_failed" in await tools.text("graphql_query", query="{ cat }")
    assert "pet(id: Int!): Pet" in await tools.text("graphql_schema")
    assert "name: String" in await tools.text("graphql_schema", type="Pet")

    writer = Tools(tmp_path, "graphql", endpoint=f"{api.url}/graphql", allow_writes=True)
    assert '"adopt": 1' in await writer.text("graphql_mutation", query="mutation { adopt }")


@pytest.mark.slow
async def test_folder_mcp_and_rest_backends_serve_turns(serve, model, api):
    mcp = {"mcp": mock() | {"args": ["-IS", "out/server"], "required": True}}
    rest = {"base_url": api.url, "auth": {"token": "${T}"}, "health_check": {"endpoint": "up"}}
    agents = {
        "reader": {"type": "file", "config": {"dsn": "notes"}},
        "writer": {"type": "file", "config": {"dsn": "out", "allow_writes": True}},
        "wide": {"type": "file", "config": {"dsn": ".", "allow_writes": True}},
        "waiting": {"config_file": "out/later.yaml"},
        "sums": {"name": "sums", "type": "mcp", "config": mcp},
        "pets": {"type": "rest", "description": "It knows pets.", "config": rest},
    }
    files = {f"agents/{name}.yaml": agent_file(name, backend=each) for name, each in agents.items()}
    files |= {
        "notes/old/a.txt": "one\nTwo\n",
        "private.txt": "two",
        "out/server": Path(MOCK).read_text(),
    }
    server = await serve(files, env={"T": TOKEN})

    listed, found, read, outside, written = await results(
        server,
        model,
        "reader",
        ("list_files", {}),
        ("search_files", {"text": "two"}),
        ("read_file", {"path": "old/a.txt", "max_lines": 1}),
        ("read_file", {"path": "../private.txt"}),
        ("write_file", {"path": "b.txt", "content": "x"}),
    )
    assert (listed, found) == ("old/", "old/a.txt:2: Two")
    assert read.startswith("one\n") and "read_file" in read
    assert "denied" in outside and "unknown_tool" in written

    def write(path):
        return "write_file", {"path": path, "content": "x", "mode": "overwrite"}

    allowed, *denied = await results(
        server, model, "writer", *map(write, ("b.txt", "later.yaml", "server"))
    )
    denied += await results(server, model, "wide", write("agents/b.yaml"), write("prompt.md"))
    assert "Wrote" in allowed and ["denied" in each for each in denied] == [True] * 4
    assert "writes nothing in the project folder" in str((await server.agents())["wide"])

    echoed = await results(server, model, "sums", ("sums_echo", {"user_name": "Ada"}))
    assert json.loads(echoed[0])["user_name"] == "Ada"

    assert api.seen == []  # not even a health check, before the agent's first turn
    await results(server, model, "pets", ("api_get", {"path": "pets"}))
    assert "It knows pets." in str(model.requests[-1].body["tools"])
    assert TOKEN not in f"{model.requests}{server.log}{await server.agents()}"
