"""Traces and metrics, as a collector receives them, and the log's lines about turns."""

import asyncio
import json
import signal

import pytest
import pytest_asyncio
from support import ask, stream
from trace_support import (
    CALLER_SPAN,
    CALLER_TRACE,
    PROMPTLY,
    get_trace,
    grpc_collector,
    http_collector,
    outline,
    plain,
    shop_agent,
    traced_server,
)

from treadle._proto.loom.v1 import weave_pb2
from treadle._proto.treadle.v1 import sessions_pb2, turns_pb2
from treadle.testing import Failure, Reply, call, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
PRICED = {"provider": "openai", "model": "gpt-4o"}
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
AGENTS = {
    **shop_agent("default", llm=PRICED),
    **shop_agent("counted", llm=PRICED, observability={"tags": {"team": "shop"}}),
    **shop_agent("unpriced", llm={"provider": "openai", "model": "home-made"}),
    **shop_agent("untraced", observability={"export_traces": False}),
    **shop_agent("untraced-too", config={"enable_tracing": False}),
    **shop_agent("uncounted", observability={"export_metrics": False}),
}
TURN, CHAT = "invoke_agent default", "chat gpt-4o"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def collector():
    async with http_collector() as running:
        yield running


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tmp_path_factory, collector):
    env = PROMPTLY | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=hush-1,hush-2",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "TREADLE_LOGGING_LEVEL": "debug",
        "TREADLE_LOGGING_FORMAT": "json",
    }
    async with traced_server(tmp_path_factory.mktemp("export"), AGENTS, env) as running:
        yield running


def script_a_turn(model):
    calls = [call("lookup", {"item": "private-hat"}), call("lookup", {"item": "private-ghost"})]
    first = Reply(calls=calls, reasoning="private-thought", usage=USAGE)
    model.will(first, Reply("private-answer", usage=USAGE))


def weave_under(server, traceparent, *metadata, **fields):
    request = weave_pb2.WeaveRequest(query="Hello", **fields)
    return server.client.loom.Weave(request, metadata=[("traceparent", traceparent), *metadata])


async def flushed(server, collector):
    """Spans and metrics keep their order, so all that came before this turn has arrived."""

    def turns():
        return sum(p.as_int for p in collector.points("treadle.turns", {"error.type": cause}))

    cause, session = "model_auth", f"flush-{len(server.model.requests)}"
    before = turns()
    server.model.will(Failure(401, "private-complaint"))
    with pytest.raises(Exception, match="private-complaint"):
        await ask(server, "Hi", session=session)
    await eventually(lambda: turns() > before)
    return await collector.trace((await get_trace(server, session)).id, 2)


async def test_a_turn_arrives_as_a_tree_without_its_content(server, collector):
    script_a_turn(server.model)
    reply = await ask(server, "private-question")

    spans = await collector.trace(reply.trace_id, 5)
    tool = "execute_tool lookup"
    assert outline(spans) == [(None, TURN), (TURN, CHAT), (TURN, tool), (TURN, tool), (TURN, CHAT)]
    root, first, found, missing, last = spans
    assert root.parent_id == "" and root.attributes["gen_ai.usage.input_tokens"] == 2000
    assert root.attributes["treadle.cost_usd"] == pytest.approx(reply.cost.total_cost_usd)
    assert first.raw.kind == first.raw.SPAN_KIND_CLIENT
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.conversation.id": reply.session_id,
        "gen_ai.usage.output_tokens": 100,
        "gen_ai.response.finish_reasons": ["tool_call"],
    }.items() <= first.attributes.items()
    assert (found.raw.status.code, missing.raw.status.code) == (0, 2)
    assert missing.attributes["error.type"] == "tool_error"
    times = [root.raw.start_time_unix_nano]
    times += [
        t
        for s in (first, found, last)
        for t in (s.raw.start_time_unix_nano, s.raw.end_time_unix_nano)
    ]
    assert [*times, root.raw.end_time_unix_nano] == sorted([*times, root.raw.end_time_unix_nano])
    assert {span.id for span in (await get_trace(server, reply.trace_id)).spans} == {
        span.id for span in spans
    }
    assert collector.resource["service.name"] == "treadle"
    assert collector.resource["deployment.environment.name"] == "test"
    assert collector.headers["x-key"] == "hush-1"
    failed, *_ = await flushed(server, collector)
    assert failed.raw.status.message == "model_auth"
    assert b"private-" not in collector.everything
    assert "private-" not in server.log and "hush" not in server.log


async def test_each_failed_try_is_a_span(server, collector):
    server.model.will(Failure(500, "private-complaint"), "Hello.")
    root, failed, worked = await collector.trace((await ask(server, "Hi")).trace_id, 3)

    assert [span.raw.status.code for span in (root, failed, worked)] == [0, 2, 0]
    assert failed.attributes["error.type"] == "model_passing" and "500" in failed.raw.status.message
    assert "gen_ai.usage.input_tokens" not in failed.attributes
    assert failed.raw.start_time_unix_nano < worked.raw.start_time_unix_nano
    assert b"private-" not in collector.everything


async def test_metrics_count_tokens_turns_tools_and_cost(server, collector):
    script_a_turn(server.model)
    request = turns_pb2.StartTurnRequest(agent="counted", text="Hi")
    started = await server.client.turns.StartTurn(request)
    [_ async for _ in server.client.watch(started.turn.id)]
    server.model.will(call("made_up_name"), "Sorry.")
    unpriced = await ask(server, "Hi", agent="unpriced")
    await flushed(server, collector)

    def point(name, agent="counted", **labels):
        (only,) = collector.points(name, {"gen_ai.agent.name": agent, **labels})
        return only

    tokens = point("gen_ai.client.token.usage", **{"gen_ai.token.type": "input"})
    assert (tokens.count, tokens.sum) == (2, 2000)
    assert point("gen_ai.client.operation.duration").count == 2
    assert point("gen_ai.client.operation.time_to_first_chunk").count == 1
    assert point("treadle.turns", team="shop", **{"treadle.outcome": "completed"}).as_int == 1
    for outcome in ("ok", "error"):
        labels = {"gen_ai.tool.name": "lookup", "treadle.outcome": outcome}
        assert point("treadle.tool.calls", **labels).as_int == 1
    assert point("treadle.cost").as_double == pytest.approx(0.007)
    assert point("treadle.unpriced.calls", "unpriced").as_int == 2
    assert collector.points("treadle.cost", {"gen_ai.agent.name": "unpriced"}) == []
    assert "gen_ai.tool.name" not in plain(point("treadle.tool.calls", "unpriced").attributes)
    for span in await collector.trace(unpriced.trace_id, 4):
        assert "treadle.cost_usd" not in span.attributes
    tagged = [s for s in collector.spans if s.attributes["gen_ai.agent.name"] == "counted"]
    assert [span.attributes["team"] for span in tagged] == ["shop"] * 5


async def test_the_callers_trace_is_continued_by_each_rpc(server, collector):
    header = f"00-{CALLER_TRACE}-{CALLER_SPAN}-01"
    metadata = [("traceparent", header)]
    server.model.will("One.", "Two.", "Three.")
    reply = await weave_under(server, header, ("idempotency-key", "k"))
    retried = await weave_under(server, f"00-{'1' * 32}-{'2' * 16}-01", ("idempotency-key", "k"))
    streamed = server.client.loom.StreamWeave(weave_pb2.WeaveRequest(query="Hi"), metadata=metadata)
    [_ async for _ in streamed]
    await server.client.turns.StartTurn(turns_pb2.StartTurnRequest(text="Hi"), metadata=metadata)

    roots = [span for span in await collector.trace(CALLER_TRACE, 6) if span.name == TURN]
    assert [root.parent_id for root in roots] == [CALLER_SPAN] * 3
    assert len({root.id for root in roots}) == 3
    assert roots[0].attributes["treadle.trace_id"] == reply.trace_id == retried.trace_id


async def test_a_malformed_parent_is_ignored_and_an_unsampled_one_obeyed(server, collector):
    valid = f"00-{'a' * 32}-{'b' * 16}-00"
    for header in (
        "nonsense",
        valid.upper(),
        f"{valid}-x",
        f"ff{valid[2:]}",
        valid.replace("a", "0"),
    ):
        server.model.will("Hello.")
        root, _ = await collector.trace((await weave_under(server, header)).trace_id, 2)
        assert root.parent_id == ""
    server.model.will("Hello.")
    reply = await weave_under(server, valid)
    await flushed(server, collector)
    assert not {"a" * 32, reply.trace_id} & {span.trace_id for span in collector.spans}
    assert (await get_trace(server, reply.trace_id)).root_span.parent_id == "b" * 16


async def test_an_agent_can_opt_out(server, collector):
    agents = {"untraced", "untraced-too", "uncounted"}
    for agent in agents:
        server.model.will("Hello.")
        await ask(server, "Hi", agent=agent)
    await flushed(server, collector)
    traced = {span.attributes["gen_ai.agent.name"] for span in collector.spans}
    counted = {a for a in agents if collector.points("treadle.turns", {"gen_ai.agent.name": a})}
    assert (traced & agents, counted) == ({"uncounted"}, {"untraced", "untraced-too"})


async def test_a_summary_outside_any_turn_is_a_trace_of_its_own(server, collector):
    server.model.will("Hello. " * 200, "They greeted each other.")
    await ask(server, "Hi", session="folded")
    await server.client.sessions.CompactSession(
        sessions_pb2.CompactSessionRequest(session_id="folded")
    )
    (span,) = await eventually(
        lambda: [s for s in collector.spans if s.attributes.get("treadle.purpose") == "summary"]
    )
    assert (span.name, span.parent_id) == (CHAT, "")
    assert span.attributes["gen_ai.conversation.id"] == "folded"


async def test_the_lines_of_a_turn_name_it(server):
    server.model.will(Failure(401))
    failing = stream(server, "Hi", session_id="logged\x1b")
    trace_id = (await failing.initial_metadata())["trace-id"]
    with pytest.raises(Exception, match="scripted failure"):
        [_ async for _ in failing]

    lines = [json.loads(line) for line in server.log.splitlines() if trace_id in line]
    assert [line["event"] for line in lines] == ["turn failed", "turn ended"]
    for line in lines:
        assert (line["turn"], line["agent"]) == (1, "default") and "logged" not in str(line)
    assert lines[1]["outcome"] == "failed" and {"ms", "input_tokens"} <= lines[1].keys()


async def test_grpc_with_content_by_the_servers_file_and_a_last_export_at_shutdown(tmp_path):
    async with grpc_collector() as collector:
        block = {
            "otlp_endpoint": collector.url,
            "otlp_protocol": "grpc",
            "otlp_headers": {"X-Key": "hush"},
            "capture_content": True,
        }
        files = shop_agent("default", llm=PRICED)
        files["treadle.yaml"] = json.dumps({"observability": block})
        async with traced_server(tmp_path, files, {"OTEL_SERVICE_NAME": "shop"}) as server:
            script_a_turn(server.model)
            reply = await ask(server, "private-question")
            assert await server.stop() == 0

    root, first, found, _, last = spans = await collector.trace(reply.trace_id, 5)
    assert {parent for parent, _ in outline(spans)} == {None, TURN}
    assert json.loads(root.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "private-question"}]}
    ]
    (message,) = json.loads(first.attributes["gen_ai.output.messages"])
    assert [part["type"] for part in message["parts"]] == ["reasoning", "tool_call", "tool_call"]
    assert found.attributes["gen_ai.tool.call.result"] == "private-result private-hat"
    assert "private-error" in last.attributes["gen_ai.input.messages"]
    assert [point.as_int for point in collector.points("treadle.turns", {})] == [1]
    assert (collector.headers["x-key"], collector.resource["service.name"]) == ("hush", "shop")


@pytest.mark.slow
async def test_turns_that_a_crash_cut_are_exported_once_under_their_ids(tmp_path, collector):
    env = PROMPTLY | {"LOOM_OTLP_ENDPOINT": f"{collector.url}/v1/traces"}
    async with traced_server(tmp_path, shop_agent("default", llm=PRICED), env) as server:
        never, ids = Reply("Never.", hold=asyncio.Event()), []
        server.model.will(call("lookup", {"item": "hat"}), never, never, "At last.")
        calls = []
        for key, requests in (("kept", 2), ("", 3)):
            calls.append(stream(server, "Hi", key=key))
            ids.append((await calls[-1].initial_metadata())["trace-id"])
            await eventually(lambda: len(server.model.requests) == requests)  # noqa: B023
        await server.restart(signal.SIGKILL)

        resumed, (abandoned,) = await collector.trace(ids[0], 4), await collector.trace(ids[1], 1)
        assert [span.name for span in resumed] == [TURN, CHAT, "execute_tool lookup", CHAT]
        assert [event.name for event in resumed[0].raw.events] == ["resume"]
        assert abandoned.attributes["treadle.outcome"] == "interrupted"
        assert (await get_trace(server, ids[0])).root_span.id == resumed[0].id


@pytest.mark.slow
async def test_the_sampler_thins_traces_and_not_metrics(tmp_path):
    async with http_collector() as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_TRACES_SAMPLER": "traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.5",
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true",
        }
        async with traced_server(tmp_path, env=env) as server:
            server.model.otherwise = "private-answer"
            ids = [(await ask(server, "Hi")).trace_id for _ in range(40)]
            await server.stop()
    sampled = {each for each in ids if each[16] in "01234567"}
    assert 0 < len(sampled) < 40 and {span.trace_id for span in collector.spans} == sampled
    assert [point.as_int for point in collector.points("treadle.turns", {})] == [40]
    assert b"private-answer" in collector.everything


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_a_collector_that_never_answers_holds_up_neither_turns_nor_the_end(
    tmp_path, protocol
):
    listen = grpc_collector if protocol == "grpc" else http_collector
    async with listen(asyncio.Event().wait) as collector:
        env = PROMPTLY | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",  # so that waiting for it would fail the test
        }
        async with traced_server(tmp_path, env=env) as server:
            server.model.otherwise = "Hello."
            await collector.trace((await ask(server, "Hi")).trace_id, 1)
            assert [(await ask(server, "Hi")).text for _ in range(5)] == ["Hello."] * 5
            assert await server.stop() == 0
            assert "the last traces and metrics are lost" in server.log
