"""The vendors' stand-ins do refuse bad requests, and ours fit the types of the vendors' SDKs."""

import asyncio
import copy
import json
from urllib.parse import quote

import aiohttp
import pytest
import pytest_asyncio
from support import weave
from turn_support import PNG, events_of, start
from vendors.converse import REGION
from vendors.script import Call, Say
from vendors.sdk_clients import calls_read_by_sdk
from vendors.sdk_types import problems
from vendors.stage import ANSWER_SCHEMA, VENDORS, add_agent, faults, open_stage

pytestmark = pytest.mark.asyncio(loop_scope="module")
SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"name": "ping", "parameters": SCHEMA}
MARKER = {"cache_control": {"type": "ephemeral"}}
THINKING_CALL = Say(calls=(Call("ping"),), thought="Better check.")


class Exchange:
    """A tool round as the vendor wants it, written by hand. `body` is its second request."""

    def __init__(self, vendor, http):
        self.vendor, self.http = vendor, http
        self.headers = {"authorization": f"Bearer {vendor.key}"}
        self.model = {"model": vendor.model}

    async def send(self):
        url = self.vendor.url + self.path
        async with self.http.post(url, json=self.body, headers=self.headers) as response:
            return response.status, await response.json(content_type=None)

    async def first(self, path, body):
        self.path, self.body = path, copy.deepcopy(body)
        self.vendor.will(THINKING_CALL, "Fine.", "Fine.")
        status, reply = await self.send()
        assert status == 200, reply
        return reply

    async def messages(self):
        self.headers = {"x-api-key": self.vendor.key, "anthropic-version": "2023-06-01"}
        body = {"max_tokens": 99, "system": "Hi", "messages": [{"role": "user", "content": "Go"}]}
        tools = {"tools": [{"name": "ping", "input_schema": SCHEMA}]}
        content = (await self.first("/v1/messages", self.model | body | tools))["content"]
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "pong"}
        self.body["messages"] += [
            {"role": "assistant", "content": content},
            {"role": "user", "content": [result]},
        ]

    async def chat(self):
        body = {"messages": [{"role": "user", "content": "Go"}]}
        tools = {"tools": [{"type": "function", "function": FUNCTION}]}
        reply = await self.first(self.vendor.dialect.path, self.model | body | tools)
        message = reply["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "pong"}
        self.body["messages"] += [message, result]

    async def responses(self):
        body = {"input": [{"role": "user", "content": "Go"}]}
        tools = {"tools": [{"type": "function", "strict": False, **FUNCTION}]}
        output = (await self.first("/v1/responses", self.model | body | tools))["output"]
        result = {"type": "function_call_output", "call_id": output[1]["call_id"], "output": "pong"}
        self.body["input"] += [*output, result]

    async def gemini(self):
        self.headers = {"x-goog-api-key": self.vendor.key}
        body = {"contents": [{"role": "user", "parts": [{"text": "Go"}]}]}
        body["tools"] = [{"functionDeclarations": [FUNCTION]}]
        reply = await self.first(f"/v1beta/models/{self.vendor.model}:generateContent", body)
        content = reply["candidates"][0]["content"]
        call_id = content["parts"][0]["functionCall"]["id"]
        result = {"functionResponse": {"name": "ping", "id": call_id, "response": {"output": "x"}}}
        self.body["contents"] += [content, {"role": "user", "parts": [result]}]

    async def converse(self):
        body = {"messages": [{"role": "user", "content": [{"text": "Go"}]}]}
        tool = {"toolSpec": {"name": "ping", "inputSchema": {"json": SCHEMA}}}
        path = f"/model/{self.vendor.model}/converse"
        reply = await self.first(path, body | {"toolConfig": {"tools": [tool]}})
        message = reply["output"]["message"]
        result = {"toolUseId": message["content"][-1]["toolUse"]["toolUseId"]}
        result["content"] = [{"text": "pong"}]
        self.body["messages"] += [message, {"role": "user", "content": [{"toolResult": result}]}]


GONE = object()


def edit(body, path, value):
    """An index past a list's end appends."""
    *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
    for step in steps:
        body = body[step]
    if value is GONE:
        del body[last]
    elif last == len(body):
        body.append(value)
    else:
        body[last] = value


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.mark.parametrize(
    ("name", "path", "value", "status", "phrase"),
    [
        ("anthropic", "system", "Hi at noon", 400, "bound to a different conversation"),
        ("anthropic", "messages.1.content.0.thinking", "Else.", 400, "modified"),
        ("anthropic", "messages.1.content.1", GONE, 400, "modified"),
        ("anthropic", "messages.1.content.0.cache_control", {}, 400, "unknown field"),
        ("anthropic", "messages.2.content", "Hello?", 400, "ids were found without"),
        ("anthropic", "messages.3", {"role": "user", "content": " "}, 400, "blank"),
        ("anthropic", "messages.3", {"role": "user", "content": [{"type": "text", "text": "x"} | MARKER] * 5}, 400, "maximum of 4"),
        ("anthropic", "temperature", 0.5, 400, "deprecated"),
        ("anthropic-budget", "thinking", {"type": "enabled", "budget_tokens": 1024}, 400, "budget_tokens"),
        ("openai-responses", "input.1", GONE, 400, "required reasoning item"),
        ("openai-responses", "input.2", GONE, 400, "required following item"),
        ("openai-responses", "tools.0.parameters.properties.tags", {"type": "array"}, 400, "missing items"),
        ("openai-chat", "reasoning_effort", "low", 400, "Function tools with reasoning_effort"),
        ("openai-chat", "max_tokens", 9, 400, "Unsupported parameter"),
        ("openai-chat", "messages.1.tool_calls.0.id", "x" * 41, 400, "tool call id"),
        ("mistral", "stream_options", {}, 422, "extra_forbidden"),
        ("mistral", "messages.1.tool_calls.0.id", "call_1234", 400, "tool call id"),
        ("mistral", "messages.3", {"role": "user", "content": "And?"}, 400, "order of roles"),
        ("groq", "messages.1.reasoning_content", "Hm.", 400, "unknown field"),
        ("deepseek", "messages.1.reasoning_content", GONE, 400, "must be passed back"),
        ("openrouter", "messages.1.reasoning_details.0.signature", "eA==", 400, "invalid signature"),
        ("gemini", "contents.1.parts.0.thoughtSignature", GONE, 400, "missing a thought_signature"),
        ("gemini", "contents.2.parts.0.functionResponse.response", "x", 400, "must be an object"),
        ("gemini", "tools.0.functionDeclarations.0.parameters.additionalProperties", False, 400, "unknown field"),
        ("bedrock-bearer", "messages.3", {"role": "user", "content": [{"text": "And?"}]}, 400, "alternate"),
        ("bedrock-bearer", "messages.1.content.3", {"text": ""}, 400, "blank"),
        ("bedrock-bearer", "toolConfig", GONE, 400, "bound to a different conversation"),
    ],
)  # fmt: skip
async def test_one_edit_gets_a_good_request_refused(http, name, path, value, status, phrase):
    async with VENDORS[name]() as vendor:
        exchange = Exchange(vendor, http)
        await getattr(exchange, type(vendor).__name__.lower())()
        assert (await exchange.send())[0] == 200, vendor.refusals

        edit(exchange.body, path, value)
        got, reply = await exchange.send()

        assert got == status and phrase in json.dumps(reply), reply
        exchange.headers = {}
        assert (await exchange.send())[0] in (400, 401, 403) and vendor.refusals[-1] == "wrong key"


async def test_ollama_drops_old_messages_unless_told_not_to(http):
    async with VENDORS["ollama"]() as vendor:
        exchange = Exchange(vendor, http)
        messages = [{"role": "user", "content": text} for text in ("old " * 5000, "new")]

        await exchange.first("/api/chat", exchange.model | {"messages": messages, "stream": False})
        exchange.body["truncate"] = False

        assert vendor.last.every("texts") == ["new"] and (await exchange.send())[0] == 400


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "anthropic openai-responses openai-chat mistral groq gemini ollama bedrock-sigv4".split(),
)
async def test_the_vendors_own_sdk_is_admitted_and_reads_the_stream(name, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("MISTRAL_SDK_TELEMETRY", "false")
    async with VENDORS[name]() as vendor:
        vendor.will(Say("Let me see.", (Call("lookup", {"order": 7}),), "Better check."))

        read = await asyncio.to_thread(calls_read_by_sdk, vendor)

        assert read == ("Let me see.", [("lookup", {"order": 7})]) and vendor.last.is_streamed


@pytest.mark.slow
async def test_bedrock_takes_the_signature_of_botocore_for_that_body_alone(http):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials
    from yarl import URL

    async with VENDORS["bedrock-sigv4"]() as vendor:
        vendor.will("Fine.")
        url = f"{vendor.url}/model/{quote(vendor.model, safe='')}/converse"
        body = json.dumps({"messages": [{"role": "user", "content": [{"text": "Go"}]}]})
        request = AWSRequest("POST", url, {"content-type": "application/json"}, body)
        credentials = Credentials(vendor.access_key, vendor.secret_key, vendor.key)
        SigV4Auth(credentials, "bedrock", REGION).add_auth(request)

        for data, status in ((body, 200), (body.replace("Go", "No"), 403)):
            sent = http.post(URL(url, encoded=True), data=data, headers=dict(request.headers))
            async with sent as response:
                assert response.status == status


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stage(tmp_path_factory):
    async with open_stage(tmp_path_factory.mktemp("vendors")) as server:
        yield server


@pytest.fixture
def server(stage):
    for vendor in stage.vendors.values():
        vendor.reset()
    return stage


def misfits(vendor):
    return {found for seen in vendor.requests for found in problems(vendor, seen.body)}


@pytest.mark.slow
@pytest.mark.parametrize("name", VENDORS)
async def test_our_requests_fit_the_types_of_the_sdk(server, name):
    vendor, other = server.vendors[name], "groq" if name == "gemini" else "gemini"
    calls = (Call("lookup", {"order": -1}), Call("ping"))
    tool_round = (Say("Looking.", calls, "Hm."), Say("Done.", thought="So."))
    server.vendors[other].will(*tool_round)
    vendor.will(*tool_round * 3, "Careful.", '{"city": "Oslo"}')

    # Another vendor's history, an image, its own history, a wrap-up, an effort and a schema.
    await weave(server, "Go", agent_id=f"{other}-tools", session_id=name)
    turn = await start(server, "Look", agent=f"{name}-tools", session_id=name, images=[PNG])
    await events_of(server, turn.id)
    for max_rounds in (0, 1):
        await weave(server, "Go", session_id=name, max_rounds=max_rounds)
    for llm in ({"reasoning_effort": "high"}, {"output_schema": ANSWER_SCHEMA}):
        kind = await add_agent(server, vendor, llm)
        await weave(server, "Go", agent_id=f"{name}-{kind}")

    assert not faults(server) and len(vendor.requests) == 8
    assert not misfits(vendor)
    body = vendor.last.body
    turns = next(body[key] for key in ("messages", "input", "contents") if key in body)
    turns[-1]["colour"] = "red"
    assert "colour" in str(problems(vendor, body))


SAMPLING = {"temperature": 0.3, "top_p": 0.9, "top_k": 40, "stop_sequences": ["END"]}
SETTINGS = {
    "sampling": (SAMPLING | {"max_tokens": 500, "cache": "1h"}, {}),
    "hot": ({"temperature": 1.5}, None),
    "sampling-and-effort": (SAMPLING | {"reasoning_effort": "max", "max_tokens": 2000}, None),
    "no-effort": ({"reasoning_effort": "none"}, {}),
    "forced": ({}, {"require_first": "ping"}),
    "forced-and-effort": ({"reasoning_effort": "low"}, {"require_first": "any"}),
    "schema-and-tools": ({"output_schema": ANSWER_SCHEMA}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", VENDORS)
async def test_no_setting_breaks_a_vendors_rules_or_types(server, name, setting):
    vendor, (llm, tools) = server.vendors[name], SETTINGS[setting]
    if setting == "forced-and-effort" and not vendor.reasons_with_tools:
        pytest.skip("OpenAI offers this only on Responses")
    vendor.will(*[THINKING_CALL] * (tools is not None), '{"city": "Oslo"}')
    kind = await add_agent(server, vendor, llm, tools)

    turn = await start(server, "Go", agent=f"{name}-{kind}")
    ended = (await events_of(server, turn.id))[-1].ended

    assert not faults(server)
    assert ended.answer == '{"city": "Oslo"}', ended.error
    assert not misfits(vendor)
