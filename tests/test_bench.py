"""What keeps the benchmarks honest: the model's check of the history, and where load may go."""

import argparse
import sys

import msgspec
import pytest
from support import ROOT

sys.path.append(str(ROOT))
from bench.harness import history, script
from bench.harness.aim import loopback_address

SESSION = "tools-0a"


def turn(number):
    calls, results = history.calls(SESSION, number), script.results(SESSION, number)
    return [
        {"role": "user", "content": f"[12:00] {script.question(SESSION, number)}"},
        {"role": "assistant", "content": None, "tool_calls": msgspec.to_builtins(calls)},
        *(
            {"role": "tool", "tool_call_id": each.id, "content": results[each.function.name]}
            for each in calls
        ),
        {"role": "assistant", "content": [{"text": script.answer(SESSION, number)}]},
    ]


def is_accepted(messages, tools=("stock_of", "price_of")):
    body = {"messages": messages, "tools": [{"function": {"name": name}} for name in tools]}
    return msgspec.convert(body, history.Request).is_whole(SESSION, 1)


WHOLE = [{"role": "system", "content": script.SYSTEM_PROMPT}, *turn(0), *turn(1)[:-1]]


def test_the_model_accepts_a_whole_history_before_and_after_the_tools_run():
    assert is_accepted(WHOLE[:-3])
    assert is_accepted(WHOLE)
    assert not is_accepted(WHOLE, tools=["stock_of"])


@pytest.mark.parametrize("at", range(len(WHOLE)))
def test_the_model_refuses_a_history_with_any_message_dropped_or_stubbed(at):
    stub = {**WHOLE[at], "content": "(left out)", "tool_calls": None}
    assert not is_accepted([*WHOLE[:at], *WHOLE[at + 1 :]])
    assert not is_accepted([*WHOLE[:at], stub, *WHOLE[at + 1 :]])


def test_load_is_aimed_at_a_loopback_address_as_it_was_checked():
    assert loopback_address("localhost:60051") == "127.0.0.1:60051"
    assert loopback_address("[::1]:60051") == "[::1]:60051"


@pytest.mark.parametrize(
    "address",
    ["192.0.2.1:80", "0.0.0.0:80", "127.0.0.1.invalid:80", "127.0.0.1", "127.0.0.1:0", "unix:/x"],
)
def test_any_other_address_is_refused_as_it_is_parsed(address):
    with pytest.raises(argparse.ArgumentTypeError, match="not a loopback address"):
        loopback_address(address)
