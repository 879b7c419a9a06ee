import json
from itertools import pairwise

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from treadle.core.model import Message, ModelRequest, ModelSettings, ToolCall, ToolSchema
from treadle.providers.prompted_tools import (
    UNNAMED,
    ReplyParser,
    TextUntil,
    plain_messages,
    system_with_schema,
    system_with_tools,
    with_tools_in_prompt,
)

PARIS = '{"name": "weather", "arguments": {"city":  "Paris"}}'
PARIS_CALL = ToolCall("", "weather", '{"city":  "Paris"}')


def parse(*pieces: str) -> tuple[str, tuple[ToolCall, ...]]:
    parser = ReplyParser()
    shown = "".join(parser.feed(piece) for piece in pieces)
    rest, calls = parser.finish()
    return shown + rest, calls


def split(text: str, cuts: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]


def test_schemas_follow_the_system_prompt() -> None:
    system = system_with_tools("Be brief.", [ToolSchema("météo", "Weather.", {"type": "object"})])

    listed = json.loads(system.partition("<tools>")[2].partition("</tools>")[0])
    assert system.startswith("Be brief.\n\n")
    assert [tool["function"]["name"] for tool in listed] == ["météo"]
    assert system_with_tools("Be brief.", []) == "Be brief."


def test_calls_and_results_become_alternating_plain_messages() -> None:
    calls = (PARIS_CALL, ToolCall("", "clock", "{}"))
    question, answer, results = plain_messages(
        [
            Message("user", "Weather and time?"),
            Message("assistant", "One moment.", calls),
            Message("tool", "Foggy"),
            Message("tool", "Noon"),
            Message("user", "Quickly!"),
        ]
    )

    assert [question.role, answer.role, results.role] == ["user", "assistant", "user"]
    assert parse(answer.text) == ("One moment.", calls)
    assert results.text.index("Foggy") < results.text.index("Noon") < results.text.index("Quickly")


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        ("1 < 2, said the <tool", "1 < 2, said the <tool", ()),
        (f"Wait. <tool_call>\n[{PARIS}]\n</tool_call>\n", "Wait. ", (PARIS_CALL,)),
        (f"<tool_call>{PARIS}</tool_call>Done.", "Done.", (PARIS_CALL,)),
        (f"<tool_call>[{PARIS}]</tool_call>" * 2, "", (PARIS_CALL, PARIS_CALL)),
        (f"<tool_call>[{PARIS}]</tool_", "", (PARIS_CALL,)),
        ('<tool_call>[{"name": "clock"}]</tool_call>', "", (ToolCall("", "clock", "{}"),)),
        ("<tool_call>[]</tool_call>", "", ()),
    ],
)
def test_a_reply_is_separated_into_text_and_calls(
    reply: str, text: str, calls: tuple[ToolCall, ...]
) -> None:
    assert parse(reply) == (text, calls)


def test_a_cut_off_call_keeps_its_raw_arguments() -> None:
    _, calls = parse('<tool_call>[{"name": "write", "arguments": {"path":"a","text":"hel')

    assert calls == (ToolCall("", "write", '{"path":"a","text":"hel'),)


@pytest.mark.parametrize(
    ("block", "name"),
    [
        *[(f"[{PARIS}]"[:end], "weather") for end in range(19, len(PARIS) + 2)],
        ('[{"name": "write", "parameters": {"path": "a"}}]', "write"),
        ('[{"name": "write", "arguments": {"path": "a"}}, "text": "b"}]', "write"),
        ('[{"arguments": {}}]', UNNAMED),
        ("[7]", UNNAMED),
        ("weather(Paris)", UNNAMED),
        ("", UNNAMED),
        pytest.param("[" * 100_000, UNNAMED, id="deep"),
    ],
)
def test_a_malformed_call_can_never_run(block: str, name: str) -> None:
    text, (call,) = parse(f"<tool_call>{block}")

    assert (text, call.name) == ("", name)
    assert call.arguments.strip()
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)


def fragments(*choices: str) -> st.SearchStrategy[str]:
    return st.lists(st.sampled_from(choices) | st.text(max_size=3), max_size=10).map("".join)


markup = fragments("<tool_call>", "</tool_call>", "<tool", "<", "[", "]", '"', PARIS)
cut_points = st.lists(st.integers(0, 150))


@seed(1)
@settings(deadline=None, database=None)
@given(markup, cut_points)
def test_how_a_reply_is_split_makes_no_difference(reply: str, cuts: list[int]) -> None:
    assert parse(*split(reply, cuts)) == parse(*reply) == parse(reply)


@seed(2)
@settings(deadline=None, database=None)
@given(fragments("<tool", "<", "é"), st.lists(markup, min_size=1, max_size=3), cut_points)
def test_rendered_calls_parse_back(text: str, values: list[str], cuts: list[int]) -> None:
    calls = tuple(ToolCall("", "note", json.dumps({"text": value})) for value in values)
    (rendered,) = plain_messages([Message("assistant", text, calls)])

    assert parse(*split(rendered.text, cuts)) == (text, calls)


@seed(3)
@settings(deadline=None, database=None)
@given(st.text("ab", max_size=30), st.text("ab", min_size=1, max_size=4), cut_points)
def test_text_ends_where_the_marker_starts(text: str, marker: str, cuts: list[int]) -> None:
    until = TextUntil([marker, ""])
    passed = "".join(until.feed(piece) for piece in split(text, cuts))

    assert until.found == (marker in text)
    assert passed + until.held == text
    assert not until.found or passed == text.partition(marker)[0]


def test_a_demanded_call_and_a_schema_are_asked_for_in_words() -> None:
    settings = ModelSettings("local", "m", must_call="clock", output_schema={"title": "Time"})
    history = [Message("assistant", "", (PARIS_CALL,)), Message("tool", "Foggy")]

    plain = with_tools_in_prompt(ModelRequest(settings, "", history, [ToolSchema("clock", "", {})]))

    assert "use the tool clock now" in plain.system and not plain.tools
    assert system_with_schema(plain).endswith('{"title": "Time"}')
    assert plain.messages[-1].text.endswith("in JSON.")
