import asyncio
import time
from urllib.parse import unquote

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from google.rpc import error_details_pb2, status_pb2
from support import agent_file, ask, history, journal, one_agent, refused, stream, weave, with_tools

from treadle._proto.loom.v1 import weave_pb2 as pb
from treadle.testing import Failure, Reply, call, eventually

LOOKUP = '''
import treadle

@treadle.tool
def lookup(order: int) -> dict:
    """Find an order."""
    return {"order": order, "state": "shipped"}
'''


async def test_a_conversation_goes_on_after_a_restart(serve, model):
    server = await serve(one_agent())
    model.will("Hello, Ada.", "Ada.")

    first = await ask(server, "I am Ada.")
    await server.restart()
    second = await ask(server, "Who am I?", session=first.session_id)

    assert (first.text, second.text) == ("Hello, Ada.", "Ada.")
    assert first.session_id.startswith("sess_") and len(first.session_id) == 13
    assert first.agent_id == second.agent_id == (await server.agents())["support"].id
    assert model.requests[1].system.endswith("Be brief.")
    assert model.requests[1].texts == ["I am Ada.", "Hello, Ada.", "Who am I?"]
    assert model.requests[1].messages[0] == model.requests[0].messages[0]


async def test_cost_and_metadata_cover_the_whole_turn(serve, model):
    llm = {"provider": "openai", "model": "gpt-4o", "temperature": 0, "max_tokens": 50}
    server = await serve(with_tools(LOOKUP, "lookup", llm=llm))
    cached = {"prompt_tokens_details": {"cached_tokens": 1000}}
    model.will(
        Reply(
            calls=[call("lookup", {"order": 7})],
            usage={"prompt_tokens": 1000, "completion_tokens": 10},
        ),
        Reply("Shipped.", usage={"prompt_tokens": 1200, "completion_tokens": 20, **cached}),
    )

    reply = await ask(server, "Where is 7?")

    cost = reply.cost.llm_cost
    assert (cost.provider, cost.model) == ("openai", "gpt-4o")
    assert (cost.input_tokens, cost.output_tokens, cost.total_tokens) == (2200, 30, 2230)
    assert cost.cache_read_input_tokens == 1000
    assert reply.cost.total_cost_usd == pytest.approx((1200 * 2.5 + 1000 * 1.25 + 30 * 10) / 1e6)
    assert (reply.metadata.llm_calls, reply.metadata.tool_executions) == (2, 1)
    assert reply.context_state.context_tokens_used == pytest.approx(1215, abs=5)
    assert reply.context_state.context_tokens_max == 128_000
    assert "lookup" in reply.context_state.tools_loaded
    body = model.requests[0].body
    assert (body["temperature"], body["max_tokens"]) == (0, 50)
    assert "top_p" not in body


async def test_a_stream_tells_the_turn_as_looms_clients_expect(serve, model):
    server = await serve(with_tools(LOOKUP, "lookup"))
    rest = asyncio.Event()
    model.will(call("lookup", {"order": 7}), Reply("It has shipped.", hold=rest))

    rpc, events = stream(server, "Where is 7?"), []
    async for event in rpc:
        events.append(event)
        if event.is_token_stream:
            rest.set()

    session = (await rpc.initial_metadata())["session-id"]
    started, ended = (event for event in events if event.stage == pb.EXECUTION_STAGE_TOOL_EXECUTION)
    assert started.is_tool_started and dict(started.tool_input) == {"order": 7}
    assert ended.is_tool_completed and ended.tool_success
    assert ended.tool_call_id == started.tool_call_id
    assert ended.tool_result.struct_value["state"] == "shipped"
    drafts = [event.partial_content for event in events if event.is_token_stream]
    assert (drafts[0], drafts[-1]) == ("It ", "It has shipped.")
    assert [event.stage for event in events].count(pb.EXECUTION_STAGE_COMPLETED) == 1
    final = events[-1]
    assert final.message == "Query completed successfully"
    assert final.partial_content == final.partial_result.data_json == "It has shipped."
    assert final.cost.llm_cost.input_tokens > 0
    assert (await history(server, session))[-1] == ("assistant", "It has shipped.")


async def test_the_agent_is_the_named_the_sessions_the_default_or_the_only_one(serve, model):
    server = await serve({f"agents/{name}.yaml": agent_file(name, name) for name in ("a", "b")})
    model.otherwise = lambda request: request.system.split()[-1]

    with refused("INVALID_ARGUMENT", "a, b"):
        await ask(server, "Hi")
    with refused("NOT_FOUND", '"c"', "a, b"):
        await ask(server, "Hi", agent="c")
    assert (await ask(server, "Hi", agent=(await server.agents())["b"].id, session="s")).text == "b"
    await server.save("agents/x.yaml", agent_file("default", "default"))
    assert (await ask(server, "Hi", session="s")).text == "b"
    assert (await ask(server, "Hi")).text == "default"
    assert (await ask(server, "Hi", agent="a", session="s")).text == "a"
    assert len(model.requests[-1].messages) == 5


@pytest.mark.slow
async def test_request_fields_are_honoured_or_say_that_they_are_not(serve, model):
    server = await serve(one_agent(), env={"TREADLE_SERVER_ALLOW_TIME_OVERRIDE": "true"})
    model.otherwise = "OK"
    then = Timestamp(seconds=1_700_000_000)

    await weave(server, "Hi", session_id="s", context={"plan": "gold"}, occurred_at=then)
    assert model.requests[-1].messages[0]["content"] == (
        '[Tue 2023-11-14 22:13 UTC]\n[context: {"plan": "gold"}]\nHi'
    )
    await weave(server, "Afresh", session_id="s", reset_context=True)
    await server.restart()
    await weave(server, "More", session_id="s")
    assert model.requests[-1].texts == ["Afresh", "OK", "More"]
    assert (await history(server, "s"))[0] == ("user", "Hi")

    rpc = weave(server, "Hi", backend_config={"a": "b"})
    await rpc
    assert "backend_config has no effect" in (await rpc.trailing_metadata())["warning"]
    for bad in (
        {"max_rounds": -1},
        {"session_id": "x" * 2000},
        {"occurred_at": Timestamp(seconds=int(time.time()) + 3600)},
        {"occurred_at": Timestamp(seconds=-(2**60))},
    ):
        with refused("INVALID_ARGUMENT"):
            await weave(server, "Hi", **bad)
    with refused("INVALID_ARGUMENT", "query is empty"):
        await weave(server, " ")


async def test_a_timeout_ends_the_turn_and_not_the_session(serve, model):
    files = one_agent() | {"agents/b.yaml": agent_file("hasty", config={"timeout_seconds": 1})}
    server = await serve(files)
    model.will(*[Reply("Never", hold=asyncio.Event())] * 2, "Here.")

    async def times_out(whose, **fields):
        with refused("DEADLINE_EXCEEDED", f"{whose} timeout_seconds of 1"):
            await weave(server, "Slow", **fields)

    await asyncio.gather(
        times_out("the request's", agent_id="support", session_id="s", timeout_seconds=1),
        times_out("the agent's", agent_id="hasty", timeout_seconds=500),
    )

    assert (await ask(server, "Again", session="s")).text == "Here."
    with refused("FAILED_PRECONDITION", "allow_time_override"):
        await weave(server, "Hi", occurred_at=Timestamp(seconds=1))


async def test_turns_of_a_session_run_one_at_a_time_in_order_of_arrival(serve, model):
    server = await serve(one_agent(), env={"TREADLE_LIMITS_WAITING_TURNS": "3"})
    release = asyncio.Event()
    model.will(Reply("re 0", hold=release))
    model.otherwise = lambda request: f"re {request.texts[-1]}"

    streams = []
    for number in range(4):
        streams.append(stream(server, str(number), session_id="s"))
        await streams[-1].read()
    with refused("RESOURCE_EXHAUSTED", "limits.waiting_turns"):
        await ask(server, "4", session="s")
    assert (await ask(server, "other")).text == "re other"
    streams[2].cancel()

    async def is_cancelled():
        return any(entry.get("outcome") == "cancelled" for entry in await journal(server, "s"))

    await eventually(is_cancelled)
    release.set()
    while await streams[3].read():
        pass

    expected = ["0", "re 0", "1", "re 1", "3", "re 3"]
    assert [text for _, text in await history(server, "s")] == expected
    assert model.requests[-1].texts == expected[:-1]


async def test_a_passing_fault_is_retried_and_a_lasting_one_is_named(serve, model):
    server = await serve(one_agent(), env={"OPENAI_API_KEY": "sk-very-secret"})
    model.will(Failure(503), Failure(429, headers={"retry-after": "0"}), "Third time.")
    events = [event async for event in stream(server, "Hi")]
    assert events[-1].partial_content == "Third time."
    assert sum("Trying again" in event.message for event in events) == 2

    for failures, code, phrase in [
        ([Failure(500)] * 3, "UNAVAILABLE", 'provider "openai"'),
        ([Failure(401, "Bad key sk-very-secret")], "FAILED_PRECONDITION", "Bad key [key]"),
        ([Failure(429, headers={"retry-after": "900"})], "RESOURCE_EXHAUSTED", "rate"),
        ([Failure(429, "insufficient_quota")], "RESOURCE_EXHAUSTED", "quota"),
    ]:
        model.will(*failures)
        with refused(code, phrase):
            await ask(server, "Hi")
        assert model.unused == 0
    assert "sk-very-secret" not in server.log


async def test_a_provider_that_is_down_is_unavailable_by_name(serve, model):
    server = await serve(one_agent())
    await model.__aexit__()

    events = []
    with refused("UNAVAILABLE", 'provider "openai"', model.url.removesuffix("/v1")) as caught:
        async for event in stream(server, "Hi", session_id="s"):
            events.append(event)

    assert events[-1].stage == pb.EXECUTION_STAGE_FAILED
    trailer = caught.value.trailing_metadata()["grpc-status-details-bin"]
    info = error_details_pb2.ErrorInfo()
    status_pb2.Status.FromString(trailer).details[0].Unpack(info)
    assert info.metadata["session_id"] == "s"


async def test_an_agent_without_a_usable_model_says_so_and_takes_no_other(serve, model):
    server = await serve(one_agent(llm={"provider": "anthropic", "model": "x"}))

    assert "Set ANTHROPIC_API_KEY" in (await server.agents())["support"].metadata["warnings"]
    with refused("FAILED_PRECONDITION", "Set ANTHROPIC_API_KEY"):
        await ask(server, "Hi")
    assert model.requests == []


async def test_a_message_that_the_provider_refuses_does_not_spoil_the_session(serve, model):
    server = await serve(one_agent())
    model.will(*[Failure(400, "Unsupported parameter")] * 3, "Mended.")
    model.otherwise = lambda request: Failure(400) if "poison" in request.texts else "Fine."
    for innocent in ("one", "two"):
        with refused("FAILED_PRECONDITION", "Unsupported parameter"):
            await ask(server, innocent, session="other")
    await ask(server, "three", session="other")
    assert model.requests[-1].texts == ["one", "two", "three"]

    with refused("FAILED_PRECONDITION", "refused the request"):
        await ask(server, "poison", session="s")

    assert (await ask(server, "Hi", session="s")).text == "Fine."
    assert (await history(server, "s"))[0] == ("user", "poison")


async def test_odd_text_never_breaks_a_session(serve, model):
    server = await serve(one_agent())
    odd, session = "a\0b <|endoftext|> \u2028 ${HOME} 😀", "naïve\0 '; --"
    model.will("x\0y \ud800 z", " ", "", "half \udc00", "Fine.")

    assert (await ask(server, odd, session=session)).text == "x\0y \ufffd z"
    assert (await ask(server, "Empty?", session=session)).text == ""
    events = [event async for event in stream(server, "Stream", session_id=session)]
    assert events[-1].partial_content == "half \ufffd"
    await server.restart()

    assert (await ask(server, "Well?", session=session)).text == "Fine."
    assert (await history(server, session))[0] == ("user", odd)
    assert model.requests[-1].texts[0] == odd.replace("\0", "␀")
    raw = server.client.channel.unary_unary("/loom.v1.LoomService/Weave")
    with refused("INVALID_ARGUMENT", "UTF-8"):
        await raw(b"\x0a\x03\xed\xa0\x80")


async def test_requests_and_replies_keep_within_their_limits(serve, model):
    server = await serve(one_agent())
    model.otherwise = "é" * 3_000_000

    with refused("RESOURCE_EXHAUSTED", "16777216"):
        await ask(server, "x" * 17 * 2**20)
    reply = await ask(server, "Say a lot.", session="s")

    assert reply.text.startswith("ééé") and "sessions export" in reply.text[-100:]
    assert await history(server, "s") == [("user", "Say a lot.")]
    assert len(await history(server, "s", offset=1)) == 1
    assert (await journal(server, "s"))[1]["text"] == model.otherwise


async def test_an_empty_reply_is_asked_for_again_and_a_cut_one_says_so(serve, model):
    server = await serve(one_agent())
    model.will("", "There.", Reply("Half an ans", finish_reason="length"))

    assert (await ask(server, "Hi")).text == "There."
    assert "was empty" in model.requests[1].texts[-1]
    rpc = weave(server, "Hi")
    assert (await rpc).text == "Half an ans"
    assert "length limit" in (await rpc.trailing_metadata())["warning"]


async def test_a_turn_sent_right_behind_another_takes_its_agent(serve, model):
    server = await serve(
        {f"agents/{name}.yaml": agent_file(name, name) for name in ("default", "b")}
    )
    release, session = asyncio.Event(), "100%41 é"
    model.will(Reply("First.", hold=release))
    model.otherwise = lambda request: request.system.split()[-1]

    first = stream(server, "1", session_id=session, agent_id="b")
    assert unquote((await first.initial_metadata())["session-id"]) == session
    second = asyncio.ensure_future(ask(server, "2", session=session))
    release.set()

    assert (await second).text == "b"
