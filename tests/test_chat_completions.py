"""The wire format, against a loopback server that sends given bytes in given pieces."""

import json
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import genai_prices
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from support import outside_folder
from treadle.providers.chat_completions import ChatCompletions
from treadle.providers.sse import EventReader

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Delta, Message, ModelRequest, ModelSettings, Usage
from treadle.providers import catalogue
from treadle.providers.http import Endpoint
from treadle.providers.selection import Providers
from treadle.spec.llm import LlmSpec
from treadle.spec.server import ServerLlmSpec

REQUEST = ModelRequest(ModelSettings("openai", "m"), "", [Message("user", "Hi")])
FAULTS = {
    "auth": {Fault.AUTH},
    "not_found": {Fault.SETUP},
    "context_overflow": {Fault.OVERFLOW},
    "invalid_tool_call": {Fault.PASSING},
    "bad_request": {Fault.BAD_REQUEST},
}


@asynccontextmanager
async def provider_sending(body, status):
    async def respond(request):
        return web.Response(body=body, status=status)

    app = web.Application()
    app.router.add_post("/", respond)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        endpoint = Endpoint("openai", f"http://127.0.0.1:{runner.addresses[0][1]}/", "", 10)
        async with aclosing(endpoint):
            yield endpoint
    finally:
        await runner.cleanup()


async def reply_to(body, status=200, piece=2**20):
    async with provider_sending(body.encode(), status) as endpoint:
        whole = endpoint.post

        async def in_pieces(request):  # the network would join them again
            async with aclosing(whole(request)) as chunks:
                async for chunk in chunks:
                    for start in range(0, len(chunk), piece):
                        yield chunk[start : start + piece]

        endpoint.post = in_pieces
        *deltas, finished = [event async for event in ChatCompletions(endpoint).stream(REQUEST)]
    assert all(isinstance(delta, Delta) for delta in deltas)
    assert not deltas or "".join(delta.text for delta in deltas) == finished.text
    return finished


def sse(*deltas, end="data: [DONE]\n\n"):
    return (
        "".join(f"data: {json.dumps({'choices': [{'delta': each}]})}\n\n" for each in deltas) + end
    )


def fragment(name=None, arguments=None, **keys):
    return {"function": {"name": name, "arguments": arguments}, **keys}


@pytest.mark.parametrize("piece", [7, 2**20])
async def test_recorded_replies_of_real_servers(piece):
    vendors = ("openai", "deepseek", "openrouter", "llamacpp", "ollama_openai", "mistral", "groq")
    files = [file for vendor in vendors for file in outside_folder("recorded", vendor).iterdir()]
    assert files
    for file in files:
        case = json.loads(file.read_text())
        expect = case["expect"]
        if expect["error"]:
            with pytest.raises(ProviderError) as caught:
                await reply_to(case["body"], case["status"], piece)
            assert caught.value.fault in FAULTS[expect["error"]], file
            continue
        reply = await reply_to(case["body"], case["status"], piece)
        calls = [
            {"name": call.name, "arguments": json.loads(call.arguments)} for call in reply.calls
        ]
        assert (reply.text, calls) == (expect["text"], expect["tool_calls"]), file
        assert reply.reasoning == (expect["reasoning"] or ""), file
        counts = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
        assert reply.usage == Usage(*(expect[count] or 0 for count in counts)), file


@pytest.mark.parametrize(
    "deltas",
    [
        [[fragment("f", "{}", id="a"), fragment("g", '{"x":', id="b")], [fragment(None, "1}")]],
        [[fragment("f", "{}", id="a", index=0)], [fragment("g", '{"x":1}', id="b", index=0)]],
        [[fragment("f", "{}")], [fragment("g", '{"x":')], [fragment(None, "1}")]],
        [
            [fragment("f", "{", id="a", index=0), fragment("g", '{"x":1}', id="b", index=1)],
            [fragment("f", "}", id="a", index=0)],
        ],
        [[fragment("f", {}, index=0), fragment("g", {"x": 1}, index=1)]],
    ],
)
async def test_fragments_of_calls_are_merged_however_they_are_labelled(deltas):
    reply = await reply_to(sse(*({"tool_calls": each} for each in deltas)))
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [
        ("f", {}),
        ("g", {"x": 1}),
    ]


async def test_an_emoji_split_between_deltas_is_joined():
    assert (
        await reply_to(sse({"content": "a\ud83d"}, {"content": "\ude00"}), piece=9)
    ).text == "a😀"


@pytest.mark.parametrize(
    "body",
    [
        sse({"tool_calls": [fragment("f", '{"path":"a","text":"hel', id="a")]}, end=""),
        sse({"content": "Half"}, end='data: {"error": {"message": "overloaded"}}\n\n'),
        "<html>Gateway</html>",
        '{"choices": [5]}',
        "{}",
        "",
    ],
)
async def test_a_200_without_a_whole_reply_is_a_passing_fault(body):
    with pytest.raises(ProviderError) as caught:
        await reply_to(body)
    assert caught.value.fault == Fault.PASSING


@given(
    st.lists(st.text(st.characters(exclude_characters="\r\n", codec="utf-8"))),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_events_are_the_same_in_any_pieces(events, newline, piece):
    data = (
        "".join(f": ping\nevent: e\ndata: {each}\n\n" for each in events)
        .replace("\n", newline)
        .encode()
    )
    reader = EventReader()
    read = [
        each for at in range(0, len(data), piece) for each in reader.feed(data[at : at + piece])
    ]
    assert read + reader.finish() == [each.encode() for each in events]


@pytest.mark.parametrize("model", ["gpt-4o", "gpt-5.5", "claude-sonnet-4-5", "gemini-2.5-pro"])
@pytest.mark.parametrize("tokens", [1_000, 300_000])
def test_our_quick_pricing_agrees_with_the_catalogues_own(model, tokens):
    usage = genai_prices.Usage(input_tokens=tokens, output_tokens=50, cache_read_tokens=400)
    expected = float(genai_prices.calc_price(usage, model).total_price)
    assert catalogue.look_up("openai", model).cost(Usage(tokens, 50, 400)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("settings", "environ", "expected"),
    [
        ({}, {}, "local/HuggingFaceTB/SmolLM2-360M-Instruct"),
        ({}, {"OLLAMA_HOST": "localhost"}, "ollama/llama3.1:8b"),
        ({"model": "m"}, {"OLLAMA_HOST": "localhost", "OPENAI_API_KEY": "k"}, "openai/m"),
        ({"provider": "ollama", "ollama_model": "m"}, {"OPENAI_API_KEY": "k"}, "ollama/m"),
    ],
)
def test_the_default_model(settings, environ, expected):
    providers = Providers(ServerLlmSpec(**settings), environ, Path())
    assert providers.select(LlmSpec()).label == expected


@pytest.mark.parametrize(
    ("environ", "problem"),
    [
        ({}, "Set OPENAI_API_KEY"),
        ({"OPENAI_BASE_URL": "localhost:8000"}, "must look like"),
        ({"OPENAI_BASE_URL": "http://me:hush@localhost/v1"}, "no user or password"),
        ({"OPENAI_API_KEY": "two\nlines"}, "Copy it again"),
    ],
)
def test_a_provider_that_is_set_up_wrongly_says_how(environ, problem):
    assert (
        problem
        in Providers(ServerLlmSpec(), environ, Path()).select(LlmSpec(provider="openai")).problem
    )
