"""Writing requests, in every format."""

import json
import re
from itertools import pairwise

import pytest
from msgspec.structs import replace
from wire_support import EVENTS, Vendor, answering, chat, stream_of

from treadle.core.errors import ProviderError
from treadle.core.model import ANY_TOOL, Image, Message, Origin, ToolCall, ToolSchema
from treadle.providers.accounts import VENDORS
from treadle.providers.wires.schemas import closed, fitted

SONNET, HAIKU, OPUS = "claude-sonnet-4-6", "claude-haiku-4-5-20251001", "claude-opus-5-5"
ALL = [*{vendor.name: None for vendor in VENDORS.values()}, "responses"]
TOOLS = tuple(ToolSchema(name, "Does it.", {"type": "object"}) for name in "fg")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
PICTURE = Image("image/png", b"PNG")
MARKER = re.compile(r', "cache_control": \{.*?\}|, \{"cachePoint": \{.*?\}\}')


def user(text="Hi", **keys):
    return Message("user", text, **keys)


def results(*ids):
    return [Message("tool", f"result {number}", call_id=each) for number, each in enumerate(ids)]


def foreign(*ids):
    origin = Origin("other", "m", "Foreign.", {"anthropic": [{"kept": {"signature": "FOREIGN"}}]})
    return Message("assistant", "", tuple(ToolCall(each, "f", "{}") for each in ids), origin=origin)


def refusal(text, status=400):
    return status, {"error": {"message": text}}


async def tool_turn(vendor, **keys):
    return [user(), vendor.said(await vendor.ask(tools=TOOLS, **keys)), *results("a", "b")]


def conversation(body):
    return body.get("messages") or body.get("contents") or body["input"]


@pytest.mark.parametrize("name", [name for name in EVENTS if name != "ollama"])
async def test_signed_reasoning_goes_back_only_to_the_model_that_wrote_it(name):
    vendor = answering(name, model=SONNET)
    history = await tool_turn(vendor)

    for other, is_echoed in [
        (vendor, True),
        (answering(name, model=HAIKU), False),
        (answering("mistral", model=SONNET), False),
        (vendor, True),
    ]:
        sent = json.dumps(await other.sent(*history, tools=TOOLS))
        assert ("SIGNED" in sent) == is_echoed and (is_echoed or "Hm." not in sent)


@pytest.mark.parametrize("name", ["anthropic", "bedrock", "openrouter"])
async def test_claudes_thinking_is_left_out_once_its_prefix_has_changed(name):
    vendor = answering(name, model=OPUS)
    history = await tool_turn(vendor)

    assert "SIGNED" in str(await vendor.sent(*history, tools=TOOLS, intact_from=1))
    assert "SIGNED" not in str(await vendor.sent(*history, tools=TOOLS, intact_from=2))


async def test_refused_reasoning_is_left_out_from_then_on():
    vendor = answering("anthropic", model=OPUS)
    history = await tool_turn(vendor)
    vendor.answers.insert(0, refusal("Invalid `signature` in `thinking` block"))

    later = [*history, vendor.said(await vendor.ask(*history, tools=TOOLS)), *results("a", "b")]
    await vendor.ask(*later, tools=TOOLS)

    assert [str(body).count("SIGNED") for body in vendor.bodies] == [0, 1, 0, 1]
    assert "SIGNED" in str(vendor.bodies[-1]["messages"][3])


@pytest.mark.parametrize("name", ALL)
async def test_each_request_starts_as_the_last_one_did(name):
    vendor = answering(name, model=SONNET)
    history = await tool_turn(vendor)
    for more in (
        [],
        [foreign("a", "é" * 70), *results("a", "é" * 70)],
        [user("And?", images=(PICTURE,))],
        [user("Well?")],
        [Message("assistant", "One."), Message("assistant", "Two."), user()],
    ):
        history += more
        await vendor.ask(*history, tools=TOOLS)

    texts = [MARKER.sub("", json.dumps(conversation(body))) for body in vendor.bodies]
    assert all(later.startswith(text.rstrip("]}")) for text, later in pairwise(texts))
    assert "FOREIGN" not in texts[-1] and "Foreign." not in texts[-1]
    assert ("UE5H" in texts[-1]) == vendor.account.vendor.sees_images
    restarted = [replace(message, encoded={}) for message in history]
    await vendor.ask(*restarted, tools=TOOLS)
    assert vendor.requests[-1].content == vendor.requests[-2].content


async def test_anthropic():
    vendor = answering("anthropic", model=SONNET)
    history = await tool_turn(vendor)
    history[-1] = Message("tool", "Error: no", call_id="b", is_error=True, images=(PICTURE,))

    body = await vendor.sent(*history, tools=TOOLS, cache="1h", must_call="f")

    request, (_, said, answered) = vendor.requests[-1], body["messages"]
    assert request.url.path == "/v1/messages" and "authorization" not in request.headers
    assert {"x-api-key", "anthropic-version"} <= set(request.headers)
    assert said["content"] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"},
        {"type": "text", "text": "Voilà 😀"},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
        {"type": "tool_use", "id": "b", "name": "g", "input": {}},
    ]
    assert [each["type"] for each in answered["content"]] == [*["tool_result"] * 2, "image", "text"]
    assert answered["content"][1]["is_error"] and str(body).count("'ttl': '1h'") == 4
    assert body["tool_choice"] == {"type": "tool", "name": "f"}
    assert "cache_control" not in str(await vendor.sent(*history, tools=TOOLS, cache="off"))


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        (SONNET, {"temperature": 0.5, "top_p": 0.5}, {"temperature": 0.5}),
        (OPUS, {"temperature": 0.5, "must_call": ANY_TOOL}, {}),
        (OPUS, {"reasoning_effort": "none"}, {"output_config": {"effort": "low"}}),
        (SONNET, {"reasoning_effort": "minimal"}, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}),
        (HAIKU, {"reasoning_effort": "high", "max_tokens": 4000, "must_call": "f", "top_k": 3}, {"thinking": {"type": "enabled", "budget_tokens": 3000}}),
        (HAIKU, {"reasoning_effort": "high", "max_tokens": 1000}, {}),
    ],
)  # fmt: skip
async def test_each_claude_gets_only_what_it_accepts(model, settings, expected):
    body = await answering("anthropic", model=model).sent(tools=TOOLS, **settings)

    always = ("model", "max_tokens", "tools", "system", "messages", "stream")
    assert {key: value for key, value in body.items() if key not in always} == expected


async def test_thinking_on_a_budget_does_not_start_within_another_models_turn():
    vendor, keys = answering("anthropic", model=HAIKU), {"reasoning_effort": "low", "tools": TOOLS}
    begun = [user(), foreign("a"), *results("a")]

    assert "thinking" not in await vendor.sent(*begun, **keys)
    assert "thinking" in await vendor.sent(*begun, Message("assistant", "Done."), user(), **keys)
    assert "thinking" in await vendor.sent(*await tool_turn(vendor), **keys)


@pytest.mark.parametrize("name", ["anthropic", "bedrock", "litellm"])
async def test_calls_are_told_in_words_when_no_tool_is_offered(name):
    vendor = answering(name, model=SONNET)

    sent = json.dumps(await vendor.sent(*await tool_turn(vendor), user("Wrap up.")))

    assert "result 1" in sent and not re.search(r'"tool|SIGNED', sent)


async def test_responses():
    vendor = answering("responses", model="gpt-6-luna")
    history = await tool_turn(vendor)

    body = await vendor.sent(
        *history, tools=TOOLS, reasoning_effort="low", temperature=0, stop=("x",)
    )

    ids = [item.get("id") or item.get("call_id") for item in body["input"][1:]]
    assert ids == ["rs_1", "msg_1", "fc_1", "fc_2", "a", "b"]
    assert body["input"][2]["phase"] == "commentary" and body["tools"][0]["strict"] is False
    assert (body["store"], body["prompt_cache_key"]) == (False, "frame")
    assert body["reasoning"]["effort"] == "low" and not {"temperature", "stop"} & set(body)


async def test_reasoning_whose_calls_were_dropped_is_not_sent_alone():
    vendor = answering("responses")
    reasoning, _, call, _ = (await vendor.ask()).opaque["responses"]
    origin = Origin("openai", "m", "", {"responses": [{"text": 3}, reasoning, call]})

    body = await vendor.sent(user(), Message("assistant", "So.", origin=origin), user())

    assert [item.get("role") for item in body["input"]] == ["user", "assistant", "user"]


async def test_gemini():
    vendor = answering("gemini", model="gemini-3.8-flash")
    history = [*await tool_turn(vendor), foreign("c", "d"), *results("c", "d"), user("And?")]

    body = await vendor.sent(*history, tools=TOOLS, reasoning_effort="max", must_call="g")

    turns, url = body["contents"], vendor.requests[-1].url
    assert url.raw_path == b"/v1beta/models/gemini-3.8-flash:streamGenerateContent?alt=sse"
    assert [[part.get("thoughtSignature") for part in turns[at]["parts"]] for at in (1, 3)] == [
        [None, "SIGNED", None],
        ["skip_thought_signature_validator", None],
    ]
    assert [part["functionResponse"]["name"] for part in turns[2]["parts"]] == ["f", "g"]
    assert [len(turn["parts"]) for turn in turns[4:]] == [2, 1]
    assert body["generationConfig"]["thinkingConfig"]["thinkingLevel"] == "HIGH"
    assert body["toolConfig"]["functionCallingConfig"]["allowedFunctionNames"] == ["g"]


async def test_ollama():
    vendor = answering("ollama")

    body = await vendor.sent(*await tool_turn(vendor), tools=TOOLS, watched=False)

    assert body["options"] == {"num_ctx": 32_768}
    assert body["truncate"] is body["shift"] is body["stream"] is False
    assert body["messages"][2]["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    assert [each.get("tool_name") for each in body["messages"][3:]] == ["f", "g"]


async def test_bedrock_gives_other_makers_models_less():
    vendor = answering("bedrock", model="us.meta.llama4:0")
    history = [user(), foreign("a"), Message("tool", " ", call_id="a", is_error=True), user()]

    body = await vendor.sent(*history, tools=TOOLS, must_call="f")

    assert vendor.requests[-1].url.raw_path == b"/model/us.meta.llama4%3A0/converse-stream"
    assert [turn["role"] for turn in body["messages"]] == [*["user", "assistant"] * 2, "user"]
    assert not re.search("cachePoint|status|toolChoice|' '", str(body))


async def test_mistral():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "signature": "S"}
    vendor = Vendor("mistral", chat({"content": [thought]}, {"content": "Yes."}))
    history = [user(), vendor.said(await vendor.ask()), user()]
    history += [
        foreign("call_0"),
        *results("call_0"),
        foreign("call_0"),
        *results("call_0"),
        user(),
    ]

    body = await vendor.sent(*history, tools=TOOLS, top_k=3)

    messages = body["messages"]
    ids = [each["tool_call_id"] for each in messages if each["role"] == "tool"]
    assert ids == [call["id"] for each in messages for call in each.get("tool_calls", ())]
    assert len(set(ids)) == 2 and all(re.fullmatch("[a-z0-9]{9}", each) for each in ids)
    assert [each["role"] for each in messages[-3:]] == ["tool", "assistant", "user"]
    assert messages[2]["content"] == [thought, {"type": "text", "text": "Yes."}]
    assert not {"stream_options", "top_k"} & set(body)


@pytest.mark.parametrize(("name", "expected"), [("deepseek", ["Hm.", ""]), ("groq", [None] * 2)])
async def test_plain_reasoning_goes_back_only_where_it_is_demanded(name, expected):
    vendor = answering(name)

    body = await vendor.sent(*await tool_turn(vendor), foreign("c"), *results("c"), tools=TOOLS)

    assert [m.get("reasoning_content") for m in body["messages"] if "tool_calls" in m] == expected


@pytest.mark.parametrize(
    ("name", "model", "key", "goes_with_tools"),
    [
        ("anthropic", SONNET, "output_config", True),
        ("bedrock", SONNET, "outputConfig", True),
        ("responses", "m", "text", True),
        ("azure-openai", "m", "response_format", True),
        ("gemini", "gemini-3.8-flash", "generationConfig", True),
        ("gemini", "gemini-2.5-flash", "generationConfig", False),
        ("llamacpp", "m", "response_format", False),
        ("ollama", "m", "format", False),
    ],
)
async def test_a_schema_is_enforced_where_it_can_be_and_else_asked_for(
    name, model, key, goes_with_tools
):
    vendor = answering(name, model=model)

    assert "integer" in str((await vendor.sent(output_schema=SCHEMA))[key])
    body = await vendor.sent(output_schema=SCHEMA, tools=TOOLS)
    assert (key in body) == goes_with_tools == ("meets this schema" not in str(body))


@pytest.mark.parametrize(
    "part",
    [{"type": "integer", "minimum": 1}, {"type": "object"}, {"type": "array"}, {}, {"$ref": "#"}],
)
def test_a_schema_that_says_more_than_strict_mode_can_is_not_closed(part):
    assert closed(SCHEMA) == SCHEMA | {"additionalProperties": False}
    assert closed(SCHEMA | {"properties": {"n": part}}) is None


def test_references_are_written_out_for_ollama():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/N"}, "k": {"const": 1}}}
    schema = {"anyOf": [{"properties": {"n": {"$ref": "#/$defs/N"}}}], "$defs": {"N": node}}

    (tool,) = fitted([ToolSchema("f", "", schema)], plain=True)

    inner = {"next": {"type": "object"}, "k": {"enum": [1]}}
    assert json.loads(bytes(tool.parameters)) == {
        "type": "object",
        "properties": {"n": {"type": "object", "properties": inner}},
    }


async def test_an_argument_whose_name_is_refused_goes_by_another():
    call = {"functionCall": {"name": "f", "args": {"a_b": 1, "a_b_2": 2}}}
    vendor = Vendor(
        "gemini", {"candidates": [{"content": {"parts": [call]}, "finishReason": "STOP"}]}
    )
    schema = {"properties": {"a_b": {}, "a[b": {"type": "array"}}, "required": ["a[b"]}

    reply = await vendor.ask(tools=[ToolSchema("f", "", schema)])

    sent = vendor.bodies[0]["tools"][0]["functionDeclarations"][0]["parametersJsonSchema"]
    assert sent["required"] == ["a_b_2"] and sent["properties"]["a_b_2"]["items"] == {}
    assert json.loads(reply.calls[0].arguments) == {"a_b": 1, "a[b": 2}


@pytest.mark.parametrize(
    "no_tools",
    [
        (400, {"error": "registry.ollama.ai/library/m does not support tools"}),
        refusal('"auto" tool choice requires --enable-auto-tool-choice to be set'),
        refusal("tools param requires --jinja flag", 500),
    ],
)
async def test_tools_move_to_the_prompt_of_a_model_that_takes_none(no_tools):
    written = chat({"content": 'So.<tool_call>[{"name": "f", "arguments": {}}]</tool_call>'})
    vendor = Vendor("vllm", no_tools, written, written, written, no_tools, piece=9)

    reply = await vendor.ask(tools=TOOLS)
    await vendor.ask(user(images=(PICTURE,)), foreign("a"), *results("a"), tools=TOOLS)
    vendor.model = "another"
    await vendor.ask(tools=TOOLS, tool_calls="prompt")
    with pytest.raises(ProviderError):
        await vendor.ask(tools=TOOLS, tool_calls="native")

    assert (reply.text, reply.calls) == ("So.", (ToolCall("", "f", "{}"),))
    assert ["tools" in body for body in vendor.bodies] == [True, False, False, False, True]
    assert all(each in str(vendor.bodies[2]) for each in ("<tools>", "<tool_response>", "UE5H"))


@pytest.mark.parametrize(
    ("name", "settings", "said", "gone"),
    [
        ("azure-openai", {"temperature": 0}, "Unsupported value: 'temperature'", "temperature"),
        ("openai", {"max_tokens": 9}, "Unsupported parameter: 'max_tokens'", "max_tokens"),
        ("openai", {"output_schema": SCHEMA}, "Invalid schema for response_format", "response_format"),
        ("ollama", {"reasoning_effort": "low"}, '"m" does not support thinking', "think"),
    ],
)  # fmt: skip
async def test_what_a_model_has_refused_is_not_sent_again(name, settings, said, gone, caplog):
    vendor = answering(name, refusal(said))

    await vendor.ask(**settings)
    await vendor.ask(**settings)

    assert [gone in body for body in vendor.bodies] == [True, False, False]
    assert caplog.text.count("refuses these settings") == (gone in ("temperature", "think"))


async def test_a_concession_that_does_not_help_is_not_kept():
    vendor = Vendor("openai", *[refusal("Unsupported: temperature")] * 2, stream_of("openai"))

    with pytest.raises(ProviderError):
        await vendor.ask(temperature=0)

    assert "temperature" in await vendor.sent(temperature=0)
