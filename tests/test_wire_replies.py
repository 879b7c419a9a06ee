"""Reading replies, in every format."""

import asyncio
import base64
import copy
import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import outside_folder
from wire_support import EVENTS, Vendor, answering, chat, frame, sse, stream_of

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Delta, Finished, Message, ToolCall, Usage, Waiting
from treadle.providers.answer import Answer

FAULTS = {
    "auth": Fault.AUTH,
    "not_found": Fault.SETUP,
    "rate_limit": Fault.RATE_LIMIT,
    "context_overflow": Fault.OVERFLOW,
    "invalid_tool_call": Fault.PASSING,
    "bad_request": Fault.BAD_REQUEST,
}


@pytest.mark.parametrize("piece", [7, 101, 2**20])
async def test_recorded_replies_of_real_servers(piece):
    files = sorted(outside_folder("recorded").glob("*/*.json"))
    assert len(files) == 50
    for file in files:
        case, folder = json.loads(file.read_text()), file.parent.name
        name = {"openai_responses": "responses", "ollama_openai": "openai"}.get(folder, folder)
        body = case["body"].encode() if "body" in case else base64.b64decode(case["body_base64"])
        vendor, expect = Vendor(name, (case["status"], body), piece=piece), case["expect"]
        if expect["error"]:
            with pytest.raises(ProviderError) as caught:
                await vendor.ask()
            assert caught.value.fault == FAULTS[expect["error"]], file
            continue
        reader = vendor.account.wire.reader(vendor.provider.endpoint, vendor.request())
        for at in range(0, len(body), piece):
            reader.feed(body[at : at + piece])
        read, reply = reader.finish(), await vendor.ask()
        calls = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in reply.calls]
        assert (read.text, calls) == (expect["text"], expect["tool_calls"]), file
        assert read.reasoning == (expect["reasoning"] or ""), file
        counts = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
        assert reply.usage == Usage(*(expect[count] or 0 for count in counts)), file
        if "</think" in read.text:
            assert reply.text == "" and reply.reasoning in read.text and reply.reasoning, file
        else:
            assert reply.text == read.text, file


@pytest.mark.parametrize("name", EVENTS)
async def test_a_reply_is_the_same_in_any_pieces(name):
    whole = await answering(name).ask()

    assert (whole.text, whole.reasoning, whole.stop) == ("Voilà 😀", "Hm.", "end")
    assert whole.calls == (ToolCall("a", "f", '{"x": 1}'), ToolCall("b", "g", "{}"))
    assert whole.usage == Usage(10, 7, *{"ollama": (0, 0), "gemini": (3, 0)}.get(name, (3, 2)))
    for piece in range(1, 40):
        assert await answering(name, piece=piece).ask() == whole


@pytest.mark.parametrize("name", EVENTS)
async def test_a_stream_that_is_cut_anywhere_is_a_passing_fault(name):
    body = stream_of(name)
    for end in range(0, len(body) - 2, 11):
        with pytest.raises(ProviderError) as caught:
            await Vendor(name, body[:end]).ask()
        assert caught.value.fault == Fault.PASSING


def spoiled(events, chance):
    """With one value, anywhere, replaced."""
    events = json.loads(json.dumps(events))
    holder, key = events, chance.randrange(len(events))
    while isinstance(inner := holder[key], dict | list) and inner and chance.random() < 0.85:
        holder, key = (
            inner,
            chance.choice(list(inner if type(inner) is dict else range(len(inner)))),
        )
    junk = [None, True, -1, 10**30, 1e308, float("nan"), "", "x", "\ud83d", [], [[]], [1], {}]
    holder[key] = copy.deepcopy(chance.choice([*junk, {"text": 1}, {"error": [5]}, {"type": []}]))
    return events


@pytest.mark.parametrize("name", EVENTS)
async def test_garbage_gives_a_usable_reply_or_a_provider_error(name):
    chance, outcomes = random.Random(name), set()
    for _ in range(250):
        events = spoiled(EVENTS[name], chance)
        if name == "bedrock":
            pairs = (each for each in events if type(each) is list and len(each) == 2)
            body = b"".join(frame(ascii(kind).strip("'"), payload) for kind, payload in pairs)
        else:
            body = (
                sse(*events) if name != "ollama" else "\n".join(map(json.dumps, events))
            ).encode()
        if chance.random() < 0.2:
            at = chance.randrange(len(body))
            body = body[:at] + chance.randbytes(3) + body[at + 2 :]
        status = chance.choice([200] * 9 + [400])
        try:
            vendor = Vendor(name, (status, body), stream_of(name), piece=chance.randint(50, 999))
            reply = await vendor.ask()
        except ProviderError as error:
            outcomes.add(bool(error.message.encode()) and "error")
            continue
        outcomes.add("reply")
        stored = msgspec.json.decode(msgspec.json.encode(reply), type=Finished)
        said = vendor.said(msgspec.structs.replace(stored, calls=()))
        assert await vendor.sent(Message("user", "Hi"), said, Message("user", "More"))
    assert outcomes == {"reply", "error"}


def response(status, **keys):
    return {"status": status, "output": [], **keys}


@pytest.mark.parametrize(
    ("name", "body", "stop"),
    [
        ("anthropic", {"type": "message", "content": [], "stop_reason": "max_tokens"}, "length"),
        ("anthropic", {"type": "message", "content": [], "stop_reason": "refusal"}, "blocked"),
        ("responses", response("incomplete"), "length"),
        ("responses", response("incomplete", incomplete_details={"reason": "content_filter"}), "blocked"),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}, "blocked"),
        ("gemini", {"candidates": [{"finishReason": "CONTINUATION"}]}, "length"),
        ("ollama", json.dumps({"done": True, "done_reason": "length"}, indent=1), "length"),
        ("bedrock", {"output": {"message": {"content": []}}, "stopReason": "guardrail_intervened"}, "blocked"),
    ],
)  # fmt: skip
async def test_a_whole_reply_says_why_it_ended(name, body, stop):
    assert (await Vendor(name, body, piece=3).ask(watched=False)).stop == stop


async def test_a_whole_response_reads_as_its_stream_does():
    items = [event["item"] for event in EVENTS["responses"] if "item" in event]
    whole = EVENTS["responses"][-1]["response"] | response("completed", output=items, error=None)

    assert await Vendor("responses", whole).ask() == await answering("responses").ask()


async def test_a_prompt_that_an_old_ollama_has_cut_is_an_overflow():
    with pytest.raises(ProviderError) as caught:
        await Vendor("ollama", {"done": True, "prompt_eval_count": 32_768}).ask()
    assert caught.value.fault == Fault.OVERFLOW


def separated(*pieces, expect_lone_tag=False):
    answer = Answer(parse_calls=False, expect_lone_tag=expect_lone_tag)
    events = [event for piece in pieces for event in answer.feed(piece)]
    more, reply = answer.finish(Finished("".join(pieces)))
    shown = ""
    for event in events + more:
        shown = shown + event.text if isinstance(event, Delta) else ""
    assert shown == reply.text
    return reply.text, reply.reasoning


@pytest.mark.parametrize(
    ("text", "answer", "reasoning"),
    [
        ("\n<think>\nHm. <b></think>\n\nYes.", "Yes.", "Hm. <b>"),
        ("<thinking>Hm.</thinking> <think>So.</think>Yes.", "Yes.", "Hm.So."),
        ("<think>Cut off</thi", "", "Cut off</thi"),
        ("Hm.\n</think>\n\nYes.", "Yes.", "Hm."),
        ("</think>Yes.", "Yes.", ""),
        ("<think>Hm.</think>Write\n</think> last.", "Write\n</think> last.", "Hm."),
        *[
            (text, text, "")
            for text in (
                "Models write <think>like this</think>.",
                "It ends with </think>, or `</thinking>`.",
                "So:\n```\n</think>\n```",
                "Add this line:\n\n</thinking>\n\nThen run it.",
                '{"tag": "x</think>"}',
                " <thin",
                "1 < 2 </",
            )
        ],
    ],
)
def test_inline_reasoning_is_taken_out(text, answer, reasoning):
    assert separated(text) == separated(*text) == (answer, reasoning)


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from("<think>|</think>|<thinking>|</thinking>|<|/|think|>| |\n|a|```".split("|"))
    )
)
def test_how_inline_reasoning_is_split_makes_no_difference(pieces):
    text = "".join(pieces)
    assert separated(text) == separated(*pieces) == separated(*text)
    assert separated(text) == separated(*text, expect_lone_tag=True)


async def test_a_closed_model_keeps_a_closing_tag_in_its_answer():
    text = "Add:\n</think>\nDone."
    vendor = Vendor("openrouter", chat({"content": text}))
    vendor.model = "anthropic/claude-opus-5"
    assert (await vendor.ask()).text == text


def test_deltas_before_a_lone_tag_are_withdrawn_once_and_then_held_back():
    leaky = chat({"content": "Hm."}, {"content": "\n</think>\n"}, {"content": "Yes."})
    plain = chat({"content": "A"}, {"content": "B"})
    vendor = Vendor("vllm", leaky, leaky, plain, plain, piece=20)

    async def events():
        await vendor.ask()
        return [Waiting if isinstance(each, Waiting) else each.text for each in vendor.events]

    assert [asyncio.run(events()) for _ in range(4)] == [
        ["Hm.", Waiting, "Yes."],
        ["Yes."],
        ["AB"],
        ["A", "B"],
    ]
