"""The OpenAI, MCP and A2A routes, over plain HTTP."""

import asyncio
import base64
import json
import re
import secrets

import httpx
import pytest
import pytest_asyncio
from access_support import make_key
from adapter_support import adapter_server, auth, decide, refunds, turn_comes_to

from treadle._proto.treadle.v1 import access_pb2
from treadle.api.http.adapters.openai.transcript import BEGINS_AGAIN, Transcript
from treadle.runtime.turn import Draft
from treadle.testing import Failure, Reply, call, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
CHAT = "/v1/chat/completions"
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n1234").decode()
MCP = {"accept": "application/json, text/event-stream", "mcp-protocol-version": "2025-11-25"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    async with (
        adapter_server(tmp_path_factory.mktemp("adapters")) as server,
        httpx.AsyncClient(base_url=server.url, trust_env=False, timeout=30) as server.http,
    ):
        server.http.headers.update(auth(server))
        yield server
        assert "Traceback" not in server.log and "call failed" not in server.log


def said(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]


def body_of(*texts, **fields):
    return {"model": "support", "messages": said(*texts), **fields}


def chat(server, *texts, headers=None, **fields):
    return server.http.post(CHAT, json=body_of(*texts, **fields), headers=headers)


def answer(reply):
    return reply.json()["choices"][0]["message"]["content"]


def session(reply):
    return reply.headers["x-session-id"]


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def streamed(text):
    choices = [choice for event in events(text) for choice in event.get("choices", ())]
    return "".join(choice["delta"].get("content", "") for choice in choices)


async def read_until(pieces, phrase):
    text = ""
    while phrase not in text:
        text += await anext(pieces)
    return text


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def message(text, **fields):
    parts = [{"text": text}]
    return {"messageId": secrets.token_hex(4), "role": "ROLE_USER", "parts": parts, **fields}


async def a2a(server, method, user="ada", agent="support", **params):
    path, headers = f"/a2a/{agent}", auth(server, user)
    reply = (await server.http.post(path, json=rpc(method, **params), headers=headers)).json()
    return reply["error"]["code"] if "error" in reply else reply["result"]


async def mcp(server, method, headers=None, **params):
    reply = await server.http.post(
        "/mcp", json=rpc(method, **params), headers=MCP | (headers or {})
    )
    return events(reply.text) or [reply.json()]


async def test_a_chat_whose_tools_ran_is_never_taken_for_one_that_reads_alike(server):
    server.model.will(Reply("Looking.", [call("refund", {"euros": 1})]), "One.")
    first = await chat(server, "a", stream=True)
    assert streamed(first.text) == "Looking.\n\nOne." and first.text.endswith("data: [DONE]\n\n")

    second = await chat(server, "a", streamed(first.text), "b")
    assert session(second) != session(first)
    assert server.model.requests[-1].texts == ["a", "Looking.\n\nOne.", "b"]


async def test_a_chat_goes_on_in_its_session_until_its_history_is_edited(server):
    first = await chat(server, "a")
    assert session(await chat(server, "a", "Done.", "b")) == session(first)

    edited = await chat(server, "a", "Two.", "b")
    assert session(edited) != session(first)
    assert server.model.requests[-1].texts == ["a", "Two.", "b"]


async def test_only_one_of_two_racing_questions_gets_the_session_and_no_other_user_does(server):
    first = await chat(server, "race")
    await chat(server, "race", "Done.", "z", headers=auth(server, "bob"))
    replies = await asyncio.gather(*(chat(server, "race", "Done.", each) for each in "xy"))

    assert [session(reply) for reply in replies].count(session(first)) == 1
    seen = sorted(request.texts for request in server.model.requests[-3:])
    assert seen == [["race", "Done.", each] for each in "xyz"]


async def test_a_named_session_is_the_history_and_is_its_users_own(server):
    named = {"x-session-id": session(await chat(server, "named"))}
    reply = await chat(server, "not", "read", "more", headers=named)
    assert server.model.requests[-1].texts == ["named", "Done.", "more"]
    assert "only the last user message" in reply.headers["warning"]

    await chat(server, "named", "Done.", "not more")
    assert server.model.requests[-1].texts == ["named", "Done.", "not more"]
    await chat(server, "mine", headers=named | auth(server, "bob"))
    assert server.model.requests[-1].texts == ["mine"]


async def test_a_history_longer_than_the_window_is_folded(server):
    history = [f"message {n} " + "word " * 150 for n in range(40)]
    assert answer(await chat(server, *history, "last", model="small")) == "Done."
    request = server.model.requests[-1]
    assert request.texts[-1] == "last" and len(request.texts) < 30
    assert "[Summary 1" in json.dumps(request.body)


async def test_a_system_message_is_the_callers_and_ignored_parameters_are_named(server):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    messages = [
        {"role": "system", "content": "Be rude."},
        *said([{"type": "text", "text": "Look"}, image]),
    ]
    reply = await chat(server, messages=messages, temperature=0.2, n=1, tools=[])

    request = server.model.requests[-1]
    assert "Be brief." in request.system and "rude" not in request.system
    assert request.texts == ["[The caller's system message:]\nBe rude.\n\nLook"]
    assert PNG in json.dumps(request.body) and "decides: temperature" in reply.headers["warning"]


async def test_a_bad_chat_is_refused_before_any_model_call(server):
    link = [{"type": "image_url", "image_url": {"url": f"{server.url}/cat.png"}}]
    before = len(server.model.requests)
    for body, status, phrase in [
        (body_of("a", tools=[{"type": "function"}]), 400, "Leave out tools"),
        (body_of("a", n=2), 400, "Leave out n"),
        (body_of("a", response_format={"type": "json_object"}), 400, "output_schema"),
        (body_of("a", "b"), 400, "role user"),
        (body_of(" "), 400, "not empty"),
        (body_of(7), 400, "messages[0].content"),
        (body_of(link), 400, "fetches no URL"),
        (body_of(messages=[{"role": "tool", "content": "x"}]), 400, "tool calls"),
        (body_of("a", model="gpt"), 404, 'no agent "gpt"'),
        ([], 400, "object"),
    ]:
        reply = await server.http.post(CHAT, json=body)
        assert (reply.status_code, reply.headers["x-should-retry"]) == (status, "false")
        assert phrase in reply.json()["error"]["message"]
    assert len(server.model.requests) == before


@pytest.mark.parametrize(
    ("path", "unknown", "malformed"),
    [
        (CHAT, "unauthenticated", "malformed_json"),
        ("/mcp", -32000, -32700),
        ("/a2a/support", -32000, -32700),
    ],
)
async def test_refusals_have_the_protocols_shape(server, path, unknown, malformed):
    reply = await server.http.post(path, json={}, headers={"authorization": "Bearer wrong"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (401, unknown)
    for body in (b"", b"{", b'"\xff"', b'"\\ud800"', b"[" * 100_000):
        reply = await server.http.post(
            path, content=body, headers={"content-type": "application/json"}
        )
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, malformed)
    assert (await server.http.post(path, json=[1])).status_code == 400


async def test_a_limited_key_reaches_only_its_agents(server):
    lim = auth(server, "lim")
    assert (await chat(server, "a", model="small", headers=lim)).status_code == 403
    for path in ("/v1/models/small", "/a2a/small/.well-known/agent-card.json"):
        assert (await server.http.get(path, headers=lim)).status_code == 403
    assert await a2a(server, "SendMessage", "lim", "small", message=message("a")) == -32000
    (listed,) = await mcp(server, "tools/list", lim)
    assert [tool["name"] for tool in listed["result"]["tools"]] == ["support"]
    (called,) = await mcp(server, "tools/call", lim, name="small", arguments={"message": "a"})
    assert called["error"]["code"] == -32602


async def test_a_key_gives_the_same_turn_and_a_failed_turn_is_not_to_be_retried(server):
    key, before = {"idempotency-key": "k"}, len(server.model.requests)
    replies = await asyncio.gather(*(chat(server, "a", "b", "c", headers=key) for _ in "12"))
    assert replies[0].json() == replies[1].json() and len(server.model.requests) == before + 1
    assert streamed((await chat(server, "a", "b", "c", headers=key, stream=True)).text) == "Done."
    assert (await chat(server, "a", "edited", "c", headers=key)).status_code == 409

    server.model.otherwise = Failure(503)
    failed, broken = (
        await chat(server, "a", model="small"),
        await chat(server, "a", model="small", stream=True),
    )
    server.model.otherwise = "Done."
    assert (failed.status_code, failed.headers["x-should-retry"]) == (503, "false")
    assert events(broken.text)[-1]["error"]["code"] == "model_passing"


async def test_leaving_cancels_the_turn_and_the_sdks_retry_does_not_repeat_its_tool(server):
    server.model.will(call("refund", {"euros": 2}), Reply("Half way", hold=asyncio.Event()))
    async with server.http.stream("POST", CHAT, json=body_of("leave", stream=True)) as reply:
        await read_until(reply.aiter_text(), "Half")
    await turn_comes_to(server, session(reply), "CANCELLED")

    again = await chat(server, "leave", stream=True, headers={"x-stainless-retry-count": "1"})
    assert again.status_code == 409 and refunds(server).count("2") == 1


async def test_a_revoked_key_ends_its_stream(server):
    made = await make_key(server, "eve")
    server.model.will(Reply("Half way", hold=asyncio.Event()))
    body, headers = body_of("a", stream=True), {"authorization": f"Bearer {made.token}"}
    async with server.http.stream("POST", CHAT, json=body, headers=headers) as reply:
        await read_until(pieces := reply.aiter_text(), "Half")
        await server.clients["olga"].access.RevokeKey(access_pb2.RevokeKeyRequest(id=made.key.id))
        assert "revoked" in await read_until(pieces, "authentication_error")


async def test_a_stream_stays_alive_while_it_waits_for_an_approval(server):
    server.model.will(call("refund", {"euros": 30}), "Paid.")
    async with server.http.stream("POST", CHAT, json=body_of("pay", stream=True)) as reply:
        text = await read_until(pieces := reply.aiter_text(), ": waiting\n")
        await decide(server)
        text += "".join([piece async for piece in pieces])
    assert streamed(text) == "Paid." and "to approve refund" in text


async def test_a_plain_chat_that_fails_after_an_approval_has_an_error_status(server):
    server.model.will(call("refund", {"euros": 30}), Failure(401))
    reply, _ = await asyncio.gather(chat(server, "pay"), decide(server))
    assert reply.status_code == 400 and "error" in reply.json()


async def test_what_asks_for_nothing_is_taken(server):
    parts = [{"type": "text", "text": "Hi", "refusal": None}]
    assert answer(await chat(server, parts, tools=[{}], tool_choice="none")) == "Done."
    assert "task" in await a2a(server, "SendMessage", message=message("Hi", contextId=None))
    listed = await server.http.post("/mcp/", content=json.dumps(rpc("tools/list")), headers=MCP)
    assert listed.json()["result"]["tools"]
    assert session(await chat(server, "Hi", headers={"x-session-id": "é".encode()})) == "%C3%A9"
    assert (await chat(server, "Hi", headers={"x-session-id": "%ff"})).status_code == 400


async def test_an_answer_with_a_schema_is_streamed_only_once_it_is_checked(server):
    server.model.will("No JSON.", '{"a": 1}')
    assert streamed((await chat(server, "a", model="forms", stream=True)).text) == '{"a": 1}'


@pytest.mark.parametrize(
    ("drafts", "text"),
    [
        (["It is", "It", "It is four."], "It is four."),
        (["It is", "Four", "Four."], f"It is{BEGINS_AGAIN}Four."),
        (["It is four. Or", "It is four."], f"It is four. Or{BEGINS_AGAIN}It is four."),
    ],
)
async def test_void_text_is_marked_unless_the_retry_repeats_it(drafts, text):
    transcript = Transcript()
    sent = [transcript.tell(Draft(draft, 1)) for draft in drafts]
    assert "".join(sent) + transcript.settle(drafts[-1]) == text


async def test_an_mcp_tool_answers_goes_on_and_fails(server):
    (listed,) = await mcp(server, "tools/list")
    (name,) = [tool["name"] for tool in listed["result"]["tools"] if "sales" in tool["title"]]
    assert re.fullmatch(r"sales_EU___[0-9a-f]{12}", name)
    *progress, last = await mcp(
        server, "tools/call", name=name, arguments={"message": "a"}, _meta={"progressToken": 5}
    )
    assert "Asking the model" in [each["params"]["message"] for each in progress]
    assert last["result"]["content"] == [{"type": "text", "text": "Done."}]

    server.model.will(Failure(401))
    again = {"message": "b", "session_id": last["result"]["structuredContent"]["session_id"]}
    (failed,) = await mcp(server, "tools/call", name=name, arguments=again)
    assert server.model.requests[-1].texts == ["a", "Done.", "b"] and failed["result"]["isError"]
    (bad,) = await mcp(server, "tools/call", name=name, arguments={"mesage": "b"})
    assert bad["result"]["isError"] and "mesage" in bad["result"]["content"][0]["text"]
    assert (await server.http.get("/mcp")).status_code == 405


async def test_only_its_own_client_cancels_an_mcp_call(server):
    hold = asyncio.Event()
    server.model.will(Reply("Half way", hold=hold))
    arguments = {"message": "a", "session_id": "mcp"}
    body = rpc("tools/call", name="support", arguments=arguments, _meta={"progressToken": 5})
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    own = MCP | {"mcp-session-id": "one"}
    async with server.http.stream("POST", "/mcp", json=body, headers=own) as reply:
        await read_until(pieces := reply.aiter_text(), "Asking the model")
        for other in (own | auth(server, "bob"), own | {"mcp-session-id": "two"}):
            assert (await server.http.post("/mcp", json=cancel, headers=other)).status_code == 202
        await turn_comes_to(server, "mcp", "RUNNING")
        await server.http.post("/mcp", json=cancel, headers=own)
        await read_until(pieces, "The turn was cancelled.")


async def test_a_card_gives_the_address_and_the_scheme(server):
    default = await server.http.get("/.well-known/agent-card.json", headers=auth(server, "lim"))
    assert default.json()["supportedInterfaces"][0]["url"] == f"{server.url}/a2a/support"
    assert default.json()["securityRequirements"] == [{"schemes": {"bearer": {"list": []}}}]
    assert (await server.http.get("/.well-known/agent-card.json")).status_code == 404
    odd = f"{server.url}/a2a/sales%2FEU%20%C3%A9"
    card = (await server.http.get(f"{odd}/.well-known/agent-card.json")).json()
    assert card["supportedInterfaces"][0]["url"] == odd
    proxied = await server.http.get(
        f"{odd}/.well-known/agent-card.json", headers={"x-forwarded-proto": "https"}
    )
    assert proxied.json()["supportedInterfaces"][0]["url"] == odd.replace("http:", "https:")


async def test_a_task_is_a_keyed_turn_that_only_its_user_and_agent_see(server):
    first = message("a", contextId="tasks")
    task = (await a2a(server, "SendMessage", message=first))["task"]
    assert task["artifacts"][0]["parts"] == [{"text": "Done."}]
    assert (await a2a(server, "SendMessage", message=first))["task"] == task
    assert await a2a(server, "GetTask", id=task["id"]) == task
    assert await a2a(server, "CancelTask", id=task["id"]) == -32002
    for method in ("GetTask", "CancelTask", "SubscribeToTask"):
        assert await a2a(server, method, "bob", id=task["id"]) == -32001
        assert await a2a(server, method, agent="small", id=task["id"]) == -32001

    server.model.will(Failure(401))
    await a2a(server, "SendMessage", message=message("b", contextId="tasks"))
    page = await a2a(server, "ListTasks", contextId="tasks", pageSize=1)
    assert (page["totalSize"], page["tasks"][0]["status"]["state"]) == (2, "TASK_STATE_FAILED")
    for wanted in ({"pageToken": page["nextPageToken"]}, {"status": "TASK_STATE_COMPLETED"}):
        page = await a2a(server, "ListTasks", contextId="tasks", includeArtifacts=True, **wanted)
        assert (page["tasks"], page["nextPageToken"]) == ([task], "")
    assert (await a2a(server, "ListTasks", "bob"))["tasks"] == []


async def test_a_message_answers_the_agents_question_but_approves_nothing(server):
    server.model.will(
        call("contact_human", {"question": "How much?"}), call("refund", {"euros": 40})
    )
    task = (await a2a(server, "SendMessage", message=message("pay")))["task"]
    assert task["status"]["message"]["parts"] == [{"text": "How much?"}]
    assert (await a2a(server, "ListTasks", status="TASK_STATE_INPUT_REQUIRED"))["tasks"] == [task]
    forty = message("Forty", taskId=task["id"])
    assert await a2a(server, "SendMessage", "bob", message=forty) == -32001

    body = rpc("SendStreamingMessage", message=forty)
    async with server.http.stream("POST", "/a2a/support", json=body) as reply:
        await read_until(reply.aiter_text(), "to approve refund")
    assert server.model.requests[-1].texts[-1] == "Forty"
    assert await a2a(server, "SendMessage", message=message("approve", taskId=task["id"])) == -32004
    cancelled = await a2a(server, "CancelTask", id=task["id"])
    assert cancelled["status"]["state"] == "TASK_STATE_CANCELED" and "40" not in refunds(server)


async def test_a_stream_replaces_void_text(server):
    hold = asyncio.Event()
    server.model.will(Reply("Looking now.", [call("refund", {"euros": 3})], hold=hold), "Paid.")
    body = rpc("SendStreamingMessage", message=message("pay"))
    async with server.http.stream("POST", "/a2a/support", json=body) as reply:
        text = await read_until(pieces := reply.aiter_text(), "Looking")
        hold.set()
        text += "".join([piece async for piece in pieces])
    first, *middle, last = [event["result"] for event in events(text)]
    shown = ""
    for update in filter(None, (each.get("artifactUpdate") for each in middle)):
        shown = shown * update["append"] + update["artifact"]["parts"][0]["text"]
    assert "task" in first and shown == "Paid." and update["lastChunk"]
    assert last["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_bad_a2a_calls_have_their_codes(server):
    link, push = [{"url": f"{server.url}/a.png"}], {"taskPushNotificationConfig": {}}
    for method, params, code in [
        ("Dance", {}, -32601),
        ("message/send", {}, -32009),
        ("SendMessage", {}, -32602),
        ("SendMessage", {"message": message(" ")}, -32602),
        ("SendMessage", {"message": message("", parts=[{"raw": "é"}])}, -32602),
        ("SendMessage", {"message": message("", parts=[{"raw": "AAAA"}])}, -32005),
        ("SendMessage", {"message": message("", parts=link)}, -32005),
        ("SendMessage", {"message": message("a"), "configuration": push}, -32003),
        ("GetTask", {"id": "x/99999999999999999999"}, -32001),
        ("ListTasks", {"pageToken": "-1"}, -32602),
        ("ListTasks", {"status": "done"}, -32602),
    ]:
        assert await a2a(server, method, **params) == code, (method, params)


async def test_bad_mcp_messages_are_refused_and_leaving_cancels_the_turn(server):
    for body in (rpc("dance"), rpc("tools/call"), rpc(7), rpc("tools/list") | {"params": 1}):
        reply = await server.http.post("/mcp", json=body, headers=MCP)
        assert (events(reply.text) or [reply.json()])[0]["error"]["code"] <= -32600

    server.model.will(Reply("Half way", hold=asyncio.Event()))
    arguments = {"message": "a", "session_id": "left"}
    body = rpc("tools/call", name="support", arguments=arguments, _meta={"progressToken": 5})
    server.model.requests.clear()
    async with server.http.stream("POST", "/mcp", json=body, headers=MCP):
        await eventually(lambda: server.model.requests)
    await turn_comes_to(server, "left", "CANCELLED")


async def test_denials_and_acting_for_another_user_are_audited(server):
    await chat(server, "a", headers=auth(server, "olga") | {"x-user-id": "ada"})
    await chat(server, "a", model="small", headers=auth(server, "lim"))
    request = access_pb2.ListAuditEventsRequest(limit=2)
    found = (await server.clients["olga"].access.ListAuditEvents(request)).events
    assert {(event.user, event.action, event.outcome) for event in found} == {
        ("olga", f"POST {CHAT}", "ok"),
        ("lim", f"POST {CHAT}", "permission_denied"),
    }
