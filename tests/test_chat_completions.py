"""What servers that claim to be compatible with Chat Completions really send."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire_support import Vendor, chat

from treadle.core.errors import Fault, ProviderError
from treadle.providers.wires.framing import EventReader


async def reply_to(body, piece=2**20):
    return await Vendor("openai", body, piece=piece).ask()


def fragment(name=None, arguments=None, **keys):
    return {"function": {"name": name, "arguments": arguments}, **keys}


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
    reply = await reply_to(chat(*({"tool_calls": each} for each in deltas)))
    assert [(call.name, json.loads(call.arguments)) for call in reply.calls] == [
        ("f", {}),
        ("g", {"x": 1}),
    ]


async def test_an_emoji_split_between_deltas_is_joined():
    assert (
        await reply_to(chat({"content": "a\ud83d"}, {"content": "\ude00"}), piece=9)
    ).text == "a😀"


@pytest.mark.parametrize(
    "body",
    [
        chat({"tool_calls": [fragment("f", '{"path":"a","text":"hel', id="a")]}, end=""),
        chat({"content": "Half"}, end='data: {"error": {"message": "overloaded"}}\n\n'),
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
