"""How the console's files are served, and the RPCs that were made for it."""

import re

import pytest
from http_support import head, http_server, raw
from routing_support import fresh
from sharing_support import module_fixture, shares_server
from support import ROOT, agent_file
from workflow_support import line, workflows

from treadle._proto.treadle.v1 import sessions_pb2
from treadle.testing import call, eventually

STATIC = ROOT / "src" / "treadle" / "api" / "console" / "static"
FILES = {p.relative_to(STATIC).as_posix(): p for p in STATIC.rglob("*") if p.is_file()}
LINK = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate", "sec-fetch-dest": "document"}


@module_fixture
async def server(tmp_path_factory):
    fan = {"type": "fork_join", "prompt": "{{input}}", "agent_ids": ["default", "other"]}
    files = workflows(
        fan=fan | {"merge_strategy": "concatenate"},
        gated=line({"agent_id": "default", "hitl_gate": {"prompt_template": "Good?"}}, "other"),
    )
    files["agents/default.yaml"] = agent_file("default", tools=["contact_human"])
    files["agents/other.yaml"] = agent_file("other")
    async with http_server(tmp_path_factory.mktemp("console"), files) as server:
        yield server


async def read(server, path, user="", **params):
    response = await server.http.get(path, params=params, headers={"x-user-id": user})
    assert response.is_success, response.text
    return response.json()


@shares_server
@pytest.mark.parametrize("path", ["/", "/console", "/console/"])
async def test_the_port_leads_to_the_console(server, path):
    page = await server.http.get(path, follow_redirects=True)
    assert page.url.path == "/console/" and page.text == FILES["index.html"].read_text()
    assert f"{server.url}/console/" in server.log


@shares_server
async def test_every_file_comes_under_a_strict_policy_and_is_checked_before_reuse(server):
    kinds = {
        ".html": "text/html",
        ".js": "text/javascript",
        ".css": "text/css",
        ".svg": "image/svg",
    }
    for name, path in FILES.items():
        sent = await server.http.get(f"/console/{name}")
        policy = dict(
            each.split(" ", 1) for each in sent.headers["content-security-policy"].split("; ")
        )
        assert sent.content == path.read_bytes()
        assert sent.headers["content-type"].startswith(kinds[path.suffix])
        assert policy.pop("require-trusted-types-for") == "'script'"
        assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'"}
        assert sent.headers["x-content-type-options"] == "nosniff"
        assert sent.headers["referrer-policy"] == "no-referrer"
        assert sent.headers["cache-control"] == "no-cache"

    known = {"if-none-match": (await server.http.get("/console/main.js")).headers["etag"]}
    assert (await server.http.get("/console/main.js", headers=known)).status_code == 304
    assert (await server.http.get("/console/shell.js", headers=known)).status_code == 200


def test_no_file_names_an_outside_address_or_makes_markup_of_text():
    for name, path in FILES.items():
        text = path.read_text().replace("http://www.w3.org/2000/svg", "")  # a namespace
        assert not re.search(r"https?://|[\"'(]//|@import|url\(", text), name
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|\beval\(", text), name
    assert not re.search(r"<style|style=|<script>| on\w+=", FILES["index.html"].read_text())


@shares_server
@pytest.mark.parametrize(
    "path", ["../routes.py", "%2e%2e/routes.py", "..%2f..%2fhttp/treadle.js", "css", "main.js%00"]
)
async def test_no_path_leads_out_of_the_consoles_files(server, path):
    said = await raw(server, head(f"GET /console/{path}", "connection: close"))
    assert said.startswith(b"HTTP/1.1 404")


@shares_server
async def test_a_link_from_another_site_opens_the_page_and_nothing_else(server):
    async def status(path, **more):
        return (await server.http.get(path, headers=LINK | more)).status_code

    assert (await status("/"), await status("/console/")) == (307, 200)
    for path in ("/v1/agents", "/treadle/v1/caller", "/console/main.js", "/health"):
        assert await status(path) == 403
    for more in ({"sec-fetch-dest": "iframe"}, {"origin": "null"}, {"host": "other.test"}):
        assert await status("/console/", **more) == 403


@shares_server
async def test_previews_say_how_each_session_began(server):
    user = fresh()
    for query, agent in (("First " * 100, "default"), ("Second", "other")):
        body = {"query": query, "agentId": agent}
        await server.http.post("/v1/weave", json=body, headers={"x-user-id": user})
    await server.http.post("/v1/sessions", json={"name": "Named"}, headers={"x-user-id": user})

    page = await read(server, "/treadle/v1/sessions", user, limit=2)
    rest = await read(server, "/treadle/v1/sessions", user, offset=page["nextOffset"])
    others = await read(server, "/treadle/v1/sessions", agent="other", allUsers=True)

    assert [each["title"] for each in page["sessions"]] == ["Named", "Second"]
    [first] = rest["sessions"]
    assert first["title"].startswith("First") and len(first["title"]) <= 200
    assert first["messages"] == 2 and "nextOffset" not in rest
    assert [each["title"] for each in others["sessions"] if each["user"] == user] == ["Second"]


@shares_server
async def test_context_sizes_are_those_of_each_request_as_it_was_sent(server):
    session = fresh()
    for number in range(3):
        await server.client.ask("Tell me more. " * 100, session=session)
        if number == 1:
            await server.http.post(f"/treadle/v1/sessions/{session}:compact", json={})

    sizes = sessions_pb2.ListContextSizesRequest(session_id=session)
    reports = (await server.client.sessions.ListContextSizes(sizes)).reports

    assert [each.summary_version for each in reports] == [0, 0, 1]
    for report in reports:
        wanted = sessions_pb2.GetContextRequest(session_id=session, at=report.reply)
        whole, *_ = [each.report async for each in server.client.sessions.GetContext(wanted)]
        whole.ClearField("out_of_view")
        assert report == whole


@shares_server
async def test_the_count_of_approvals_changes_when_one_takes_anothers_place(server):
    async def after(earlier):
        counted = await read(server, "/treadle/v1/approvals:count")
        return counted.get("open") == 1 and counted != earlier and counted

    server.model.will(*(call("contact_human", {"question": text}) for text in ("One?", "Two?")))
    turn, counted = await server.client.start("Ask me"), None
    for _ in range(2):
        counted = await eventually(lambda: after(counted))  # noqa: B023
        [asked] = (await read(server, "/treadle/v1/approvals"))["approvals"]
        answer = {"verdict": "VERDICT_ANSWERED", "text": "Yes"}
        await server.http.post(f"/treadle/v1/approvals/{asked['id']}:decide", json=answer)
    await server.client.wait(turn.id)

    assert "open" not in await read(server, "/treadle/v1/approvals:count")


@shares_server
async def test_a_runs_graph_has_what_ran_side_by_side_and_what_a_person_was_asked(server):
    async def start(workflow):
        body = {"workflow": workflow, "variables": {"input": "Hi"}}
        return (await server.http.post("/treadle/v1/runs", json=body)).json()["run"]

    async def graph(run):
        found = await read(server, "/treadle/v1/runs:get", id=run["id"], withGraph=True)
        return {each["name"]: (each.get("after"), each.get("verdict")) for each in found["graph"]}

    async def asked():
        return (await server.client.get_turn(gated["turn"]["id"])).approvals

    fan, gated = await start("fan"), await start("gated")
    await server.client.wait(fan["turn"]["id"])
    [gate] = await eventually(asked)
    assert await graph(fan) == {"task-1": (None, None), "task-2": (None, None)}
    assert (await graph(gated))["stage-1/gate"] == (["stage-1"], "waiting")

    approve = {"verdict": "VERDICT_APPROVED"}
    await server.http.post(f"/treadle/v1/approvals/{gate.id}:decide", json=approve)
    await server.client.wait(gated["turn"]["id"])
    assert await graph(gated) == {
        "stage-1": (None, None),
        "stage-1/gate": (["stage-1"], "approved"),
        "stage-2": (["stage-1/gate"], None),
    }


def test_the_wheel_has_every_file():
    from hatchling.builders.wheel import WheelBuilder

    packed = {each.distribution_path for each in WheelBuilder(str(ROOT)).recurse_included_files()}
    assert {f"treadle/api/console/static/{name}" for name in FILES} <= packed
