"""Relief, summaries and the budget, through the real server."""

import asyncio
import signal
from itertools import pairwise

import pytest
from memory_support import Windowed, context_of, is_summary, prompt_tokens, words
from support import agent_file, ask, history, journal, one_agent, refused, weave, with_tools

from treadle._proto.loom.v1 import session_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.testing import Failure, Reply, call, eventually

FETCH = """
import treadle

@treadle.tool
def fetch(size: int, tag: str = "result") -> str:
    return f"{tag} " + "word " * size
"""


def window(tokens, **llm):
    return {"llm": {"max_context_tokens": tokens, **llm}}


async def entries(server, kind, session="s"):
    return [entry for entry in await journal(server, session) if entry["kind"] == kind]


async def talk(server, turns, size=100, session="s", agent=""):
    for turn in turns:
        reply = await ask(server, words(size, f"turn{turn}"), session=session, agent=agent)
    return reply


def compact(server, session="s"):
    request = sessions_pb2.CompactSessionRequest(session_id=session)
    return server.client.sessions.CompactSession(request)


def fetching(size):
    def answer(request):
        is_answered = request.messages[-1]["role"] == "tool"
        return "OK." if is_answered else call("fetch", {"size": size})

    return answer


async def test_a_conversation_outgrows_its_window_and_keeps_its_prefix(serve, model):
    server = await serve(one_agent(**window(2000)))
    llm = Windowed(model, 2000)

    await talk(server, range(60))
    before = await eventually(lambda: entries(server, "folded"))
    await server.restart(signal.SIGKILL)
    await talk(server, [60])

    folds = await entries(server, "folded")
    assert llm.overflows == 0 and len(await history(server, "s")) == 122
    assert [fold["version"] for fold in folds] == list(range(1, len(folds) + 1))
    assert llm.asked[0].tools == [] and llm.asked[-1].tools == ["query_tool_result", "recall"]
    assert f"of msg:1-{before[-1]['last']}" in llm.asked[-1].system or len(folds) > len(before)
    assert "The gist (msg:1)." in llm.asked[-1].system
    assert "msg:1 user: " in llm.summaries[0].texts[0]
    assert "The gist" in llm.summaries[1].texts[0]
    broken = [
        (prompt_tokens(earlier), prompt_tokens(later))
        for earlier, later in pairwise(llm.asked)
        if later.body["messages"][: len(earlier.body["messages"])] != earlier.body["messages"]
    ]
    assert 0 < len(broken) <= len(folds) <= 12
    for earlier, later in broken:  # of the 1,800 that are usable; a turn adds 130
        assert earlier > 0.9 * 1800 - 200 and later < 0.6 * 1800 + 2 * 130


async def test_results_are_evicted_before_anything_is_folded_and_old_ones_first(serve, model):
    server = await serve(with_tools(FETCH, "fetch", **window(8000)))
    llm = Windowed(model, 8000)
    llm.answer = fetching(600)

    await talk(server, range(14), size=5)

    results = [each["content"] for each in llm.asked[-1].messages if each["role"] == "tool"]
    stubs = [text for text in results if "is out of view" in text]
    assert (llm.summaries, llm.overflows, len(results)) == ([], 0, 14)
    assert 0 < len(stubs) < 13 and results[: len(stubs)] == stubs
    report, _ = await context_of(server, "s")
    assert [gap.reason for gap in report.out_of_view] == ["evicted"] * len(stubs)


async def test_protected_turns_keep_their_results_while_older_turns_can_be_folded(serve, model):
    memory = {"memory_compression": {"protected_turns": 3}}
    server = await serve(with_tools(FETCH, "fetch", memory=memory, **window(6000)))
    llm = Windowed(model, 6000)
    await talk(server, range(9), size=400)
    llm.answer = fetching(400)

    await talk(server, range(9, 12), size=5)

    (fold,) = await eventually(lambda: entries(server, "folded"))
    assert await entries(server, "evicted") == []
    assert "turn9" not in llm.summaries[0].texts[0] and fold["first"] == 1


async def test_one_long_turn_is_relieved_around_its_question(serve, model):
    config = {"max_turns": 100, "max_tool_executions": 100}
    server = await serve(with_tools(FETCH, "fetch", config=config, **window(2000)))
    llm = Windowed(model, 2000)
    llm.answer = lambda _: call("fetch", {"size": 150}) if len(llm.asked) < 60 else "Done."
    question = words(300, "Find")

    reply = await ask(server, question, session="s")

    assert (reply.text, llm.overflows) == ("Done.", 0)
    assert all(request.texts[0] == question for request in llm.asked)
    assert all(request.texts[-1].startswith("result word") for request in llm.asked[1:])
    assert llm.summaries and reply.metadata.llm_calls == 60 + len(llm.summaries)
    every_call = [*llm.asked, *llm.summaries]
    assert reply.cost.llm_cost.input_tokens == sum(map(prompt_tokens, every_call))


async def test_nobody_waits_for_a_fold_and_a_reset_drops_it(serve, model):
    server = await serve(one_agent(**window(4000)))
    llm, slow = Windowed(model, 4000), asyncio.Event()
    llm.summarise = lambda _: Reply("The gist.", hold=slow)
    await talk(server, range(8), size=385)
    await eventually(lambda: llm.summaries)

    assert (await talk(server, [8], size=5)).text == "OK."
    await weave(server, "Afresh", session_id="s", reset_context=True)
    slow.set()
    (paid,) = await eventually(lambda: entries(server, "side_call"))
    await talk(server, [9], size=5)

    assert await entries(server, "folded") == [] and "gist" not in llm.asked[-1].system
    replies = await entries(server, "reply")
    session = await server.client.loom.GetSession(session_pb2.GetSessionRequest(session_id="s"))
    assert paid["cost"] > 0
    assert session.total_cost_usd == pytest.approx(sum(each["cost"] for each in [*replies, paid]))


@pytest.mark.parametrize(
    "failure",
    [
        Failure(500),
        "",
        words(3000),
        Reply("I cannot help with that request.", finish_reason="content_filter"),
        Reply("The", finish_reason="length"),
    ],
    ids=["error", "nothing", "longer", "blocked", "cut"],
)
@pytest.mark.slow
async def test_a_failed_summary_keeps_the_old_one_and_adds_an_extract(serve, model, failure):
    server = await serve(one_agent(**window(3000)))
    llm = Windowed(model, 3000)
    await talk(server, range(22))
    await eventually(lambda: entries(server, "folded"))
    llm.summarise = lambda _: failure

    await talk(server, range(22, 60))

    first, *_, last = await entries(server, "folded")
    assert first["summary"] == last["summary"] == "The gist (msg:1)."
    assert last["extract"].startswith("msg:") and " user: turn" in last["extract"]
    assert llm.overflows == 0 and "no summary" in server.log and "turn2" not in server.log
    report, _ = await context_of(server, "s")
    assert {segment.name: segment.tokens for segment in report.segments}["l2"] < 450


async def test_a_small_compressor_reads_the_region_in_pieces(serve, model):
    small = {"provider": "openai", "model": "small", "max_context_tokens": 900}
    server = await serve(one_agent(compressor_llm=small, **window(8000, stop_sequences=["X"])))
    llm = Windowed(model, 8000)
    llm.summarise = lambda _: f"Part {len(llm.summaries)}."

    await talk(server, range(6), size=1100)

    (fold,) = await eventually(lambda: entries(server, "folded"))
    assert fold["summary"] == f"Part {len(llm.summaries)}." and len(llm.summaries) > 4
    for number, request in enumerate(llm.summaries):
        assert request.body["model"] == "small" and "stop" not in request.body
        assert prompt_tokens(request) <= 810
        assert number == 0 or f"Part {number}." in request.texts[0]


async def test_an_overflow_brings_harder_relief_and_one_retry(serve, model):
    server = await serve(one_agent())  # which believes in a far larger window
    llm = Windowed(model, 1500)

    await talk(server, range(30))

    assert 0 < llm.overflows < 8
    before = llm.overflows
    with refused("RESOURCE_EXHAUSTED", "too long"):
        await talk(server, [30], size=3000)
    assert len([each for each in model.requests[-3:] if not is_summary(each)]) == 2
    assert llm.overflows >= before + 2
    assert (await talk(server, [31])).text == "OK."


async def test_a_summary_cannot_fill_a_window_that_is_smaller_than_stated(serve, model):
    server = await serve(one_agent())
    llm = Windowed(model, 1500)
    llm.summarise = lambda _: Failure(400)

    assert (await talk(server, range(40))).text == "OK."


@pytest.mark.slow
async def test_a_summary_shrinks_with_the_window_though_nothing_is_left_to_fold(serve, model):
    server = await serve(one_agent(**window(30_000)))
    llm = Windowed(model, 30_000)
    llm.summarise = lambda _: words(2800, "Gist")
    await talk(server, range(2), size=2000)
    await compact(server)
    server.write("agents/support.yaml", agent_file(**window(2000)))
    await server.restart()
    llm.window = 2000

    await talk(server, [2])

    assert llm.overflows == 0 and "Gist word" in llm.asked[-1].system
    assert llm.asked[-1].texts == [words(100, "turn2")]


@pytest.mark.parametrize("event", ["reset", "delete"])
@pytest.mark.slow
async def test_a_compaction_that_is_overtaken_says_so(serve, model, event):
    server = await serve(one_agent())
    llm, slow = Windowed(model, 100_000), asyncio.Event()
    llm.summarise = lambda _: Reply("The gist.", hold=slow)
    await talk(server, range(2))
    compaction = compact(server)
    await eventually(lambda: llm.summaries)

    if event == "reset":
        await weave(server, "Afresh", session_id="s", reset_context=True)
    else:
        await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id="s"))
    slow.set()

    with refused("ABORTED", "Nothing was folded"):
        await compaction


async def test_the_providers_usage_corrects_our_count_and_reasoning_does_not(serve, model):
    server = await serve(one_agent(**window(4000)))
    llm = Windowed(model, 4000, inflation=1.8)
    await talk(server, range(40))
    assert llm.summaries and llm.overflows == 0

    model.otherwise = Reply("OK.", usage={"prompt_tokens": 1500, "completion_tokens": 3000})
    reply = await talk(server, range(3), size=5, session="thinker")
    assert await entries(server, "side_call", "thinker") == []
    assert 1500 <= reply.context_state.context_tokens_used < 1520


@pytest.mark.slow
async def test_a_tiny_window_works_with_a_reserve_that_is_larger(serve, model):
    server = await serve(one_agent(**window(600, reserved_output_tokens=20_000, max_tokens=4096)))
    llm = Windowed(model, 600)

    await talk(server, range(25), size=30)

    assert llm.overflows == 0 and await entries(server, "folded")
    assert '"max_tokens" is cut to' in (await server.agents())["support"].metadata["warnings"]


@pytest.mark.slow
async def test_a_model_that_takes_no_tools_goes_on_after_a_fold(serve, model):
    server = await serve(one_agent(**window(2000)))
    llm = Windowed(model, 2000)
    llm.answer = lambda request: Failure(400, "Unknown field: tools") if request.tools else "OK."

    assert (await talk(server, range(30))).text == "OK."

    assert sum(bool(request.tools) for request in llm.asked) == 1
    assert "cannot recall" in server.log


@pytest.mark.slow
async def test_each_limit_on_counts_has_its_effect(serve, model):
    def compression(**keys):
        return {"memory_compression": keys}

    memories = {
        "history": {"max_history": 4},
        "messages": compression(max_l1_messages=8, min_l1_messages=2),
        "floor": compression(max_l1_messages=8, min_l1_messages=8),
        "batch": compression(max_l1_messages=8, min_l1_messages=2, batch_sizes={"normal": 8}),
        "results": {"max_tool_results": 2},
    }
    tools = {"custom": [{"implementation": "tools/shop.py:fetch"}]}
    files = {
        f"agents/{name}.yaml": agent_file(name, memory=keys, tools=tools)
        for name, keys in memories.items()
    }
    server = await serve(files | {"tools/shop.py": FETCH})
    llm = Windowed(model, 100_000)

    for name, left in {"history": 4, "messages": 4, "floor": 8, "batch": 2}.items():
        await talk(server, range(5), size=20, session=name, agent=name)
        await eventually(lambda name=name: entries(server, "folded", name))
        assert len((await context_of(server, name))[1]["messages"]) == 1 + left, name

    llm.answer = fetching(200)
    await talk(server, range(5), size=5, agent="results")

    async def has_two_whole_results():
        return len((await context_of(server, "s"))[0].out_of_view) == 3

    await eventually(has_two_whole_results)


async def test_deleting_a_session_stops_its_fold(serve, model):
    server = await serve(one_agent(memory={"max_history": 2}))
    llm, slow = Windowed(model, 100_000), asyncio.Event()
    llm.summarise = lambda _: Reply("A secret gist.", hold=slow)
    await talk(server, range(4))
    await eventually(lambda: llm.summaries)

    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id="s"))
    slow.set()
    await talk(server, range(2))

    assert {entry["kind"] for entry in await journal(server, "s")} == {"started", "reply", "ended"}
