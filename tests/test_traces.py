"""GetTrace and treadle trace, with no collector."""

import asyncio
import json
import re

import pytest
import pytest_asyncio
from cli_support import client_of
from support import ask, refused, stream, weave
from trace_support import get_trace, outline, shop_agent, traced_server

from treadle._proto.loom.v1 import session_pb2
from treadle.api.grpc.traces import fitted_trace
from treadle.core import entries
from treadle.core.model import ToolCall
from treadle.core.records import SessionRecord
from treadle.telemetry.tree import Tree
from treadle.testing import Reply, call, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
TURN, CHAT = "invoke_agent default", "chat gpt-4o"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory):
    files = {
        **shop_agent("default", llm={"provider": "openai", "model": "gpt-4o"}),
        **shop_agent("unpriced", llm={"provider": "openai", "model": "home-made"}),
    }
    async with traced_server(tmp_path_factory.mktemp("traces"), files) as running:
        yield running


def tree_of(*bodies):
    first, *rest = (entries.Entry(seq, 1, float(seq), body) for seq, body in enumerate(bodies, 1))
    tree = Tree(SessionRecord(1, "ada", "s", "a", 0.0, 0.0), first, 1000)
    for entry in (first, *rest):
        tree.add(entry)
    return tree


def calling(*names):
    calls = tuple(ToolCall(f"c{index}", name, "{}") for index, name in enumerate(names))
    return entries.Reply("openai", "m", "", 0, calls=calls)


STARTED = entries.Started("a", "r", entries.Question("Hi"))


async def test_a_turn_is_found_by_any_of_its_names_and_only_by_its_user(server):
    server.model.will("One.", "Other.", "Two.")
    first = await weave(server, "Hi", session_id="a/1", user="ada")
    await weave(server, "Hi", user="ada")
    asked = weave(server, "Again", session_id="a/1", user="ada", enable_trace=True)
    second = await asked

    assert re.fullmatch("[0-9a-f]{32}", first.trace_id)
    assert "warning" not in dict(list(await asked.trailing_metadata()))
    for name, reply in ((first.trace_id, first), ("a/1/1", first), ("a/1", second), ("", second)):
        trace = await get_trace(server, name, "ada")
        assert (trace.id, trace.session_id) == (reply.trace_id, "a/1")
        assert trace.total_cost == reply.cost and trace.spans[0] == trace.root_span
        with refused("NOT_FOUND"):
            await get_trace(server, name, "bob")
    for name in ("f" * 32, "0" * 32, "a/1/2", "a/1/0", "a/1/99", "a/1/" + "9" * 30):
        with refused("NOT_FOUND", "There is no trace"):
            await get_trace(server, name, "ada")
    request = session_pb2.DeleteSessionRequest(session_id="a/1")
    await server.client.loom.DeleteSession(request, metadata=[("x-user-id", "ada")])
    with refused("NOT_FOUND"):
        await get_trace(server, first.trace_id, "ada")


async def test_a_running_turn_shows_what_it_waits_for(server):
    server.model.will(call("pay"), "Paid.", "Next.")
    paying = stream(server, "Pay", session_id="waits")
    first = (await paying.initial_metadata())["trace-id"]
    (approval,) = await eventually(server.client.list_approvals)
    queued = stream(server, "And then?", session_id="waits")
    second = (await queued.initial_metadata())["trace-id"]

    trace, tool = await get_trace(server, first), "execute_tool pay"
    assert outline(trace.spans) == [
        (None, TURN),
        (TURN, CHAT),
        (TURN, tool),
        (tool, "wait approval"),
    ]
    assert [span.status for span in trace.spans] == ["running", "ok", "running", "running"]
    assert trace.root_span.end_time_us == 0 < trace.root_span.duration_us
    assert [event.attributes["verdict"] for event in trace.spans[2].events] == ["ask"]
    await server.client.decide(approval.id, "approved")
    [_ async for _ in paying], [_ async for _ in queued]

    outcomes = [s.attributes["treadle.outcome"] for s in (await get_trace(server, first)).spans]
    assert outcomes == ["completed", "ok", "ok", "approved", "ok"]
    assert outline((await get_trace(server, second)).spans)[1:] == [
        (TURN, "wait queue"),
        (TURN, CHAT),
    ]


async def test_huge_results_are_cut_to_fit_a_reply(server):
    for first in range(0, 30, 10):
        server.model.will(
            Reply(calls=[call("dump", {"size": 60_000 + first + n}) for n in range(10)])
        )
    server.model.will("Done.")
    trace = await get_trace(server, (await ask(server, "Dump")).trace_id)

    results = [s.attributes["gen_ai.tool.call.result"] for s in trace.spans if "dump" in s.name]
    assert len(results) == 30 and all(
        len(each) > 10_000 and each.endswith("[cut]") for each in results
    )
    assert len(json.loads(trace.spans[-1].attributes["gen_ai.input.messages"])) == 10


async def test_too_many_spans_are_counted_and_left_out():
    tree = tree_of(STARTED, *[entries.Reply("openai", "m" * 2000, "", 0)] * 1200)
    trace = fitted_trace(tree, tree.spans("a"), 0)
    assert 2**21 < trace.ByteSize() < 2**22
    assert len(trace.spans) + int(trace.root_span.attributes["treadle.left_out"]) == 1201


async def test_events_compensations_and_repeated_call_ids():
    failure = entries.Ended("failed", cause="model_passing", error="It said: Hi")
    step = calling("book"), entries.ToolStarted("c0"), entries.ToolResult("c0", "book", "ok", "")
    root, *spans = tree_of(
        *(STARTED, *step, entries.Folded(1, 1, 2, "summary"), *step, entries.Notice("nudge", "Go")),
        *(entries.Failing(failure), entries.Judged("c0", "unbook", "allow", "rule")),
        *(entries.Compensation(8, "unbook"), entries.Compensation(8, "unbook", "ok")),
        *(entries.Compensation(4, "unbook"), failure),
    ).spans("a")

    tools = [span for span in spans if span.kind == "tool"]
    assert [(span.name.split()[1], span.start, span.end, span.status) for span in tools] == [
        ("book", 3, 4, "ok"),
        ("book", 7, 8, "ok"),
        ("unbook", 12, 13, "ok"),
        ("unbook", 14, 15, "error"),
    ]
    assert len({span.id for span in spans}) == len(spans)
    assert [event.name for event in root.events] == ["fold", "notice", "failing", "verdict"]
    assert root.content["treadle.error"] == "It said: Hi"


async def test_without_a_collector_opentelemetry_is_not_even_imported(server):
    server.model.will(call("modules"), lambda request: request.texts[-1])
    assert (await ask(server, "Which?")).text == "[]"


async def test_the_waterfall(server):
    calls = [call("lookup", {"item": "hat"}), call("lookup", {"item": "private-ghost"})]
    server.model.will(Reply(calls=calls, reasoning="Look both up."), "One\x1b[2J\nof two.")
    reply = await ask(server, "Find \x9b31m them", agent="unpriced")
    treadle = client_of(server)
    brief, failed = await asyncio.gather(
        treadle("trace"),
        treadle("trace", reply.session_id, "--tool", "lookup", "--status", "error", "--json"),
    )

    assert reply.trace_id in brief.out and not {"\x1b", "\x9b"} & set(brief.out)
    assert re.search(
        r"^invoke_agent unpriced +\|={24}\| .* completed, .* cost unknown$", brief.out, re.M
    )
    assert re.search(r"^  execute_tool lookup +\| *=+ *\| +\d+ ms  error$", brief.out, re.M)
    for line in ("thinking  Look both up.", "out       private-result hat", "One␛[2J of two."):
        assert line in brief.out
    assert [s["attributes"]["gen_ai.tool.call.arguments"] for s in failed.json["spans"]] == [
        '{"item": "private-ghost"}'
    ]
    assert failed.json["total_cost"] is None


@pytest.mark.slow
async def test_whole_texts_after_a_restart(server):
    server.model.will("word " * 100 + "\nsecond line")
    reply = await ask(server, "Talk")
    await server.restart()
    treadle = client_of(server)

    full = (await treadle("trace", reply.trace_id, "--full")).out
    assert "word " * 100 in full and re.search("^ +second line$", full, re.M)
    assert "No span matches" in (await treadle("trace", "--status", "denied")).err
    assert "There is no trace" in (await treadle("trace", "nothing", status=1)).err
