"""One contract for every provider, through the real server, against each vendor's strict rules."""

import json
from itertools import count
from uuid import uuid4

import pytest
import pytest_asyncio
from support import history, journal, refused, stream, weave
from turn_support import PNG, cancel, events_of, of_kind, read_until, start, story, watch
from vendors.rules import followed
from vendors.script import Call, Fail, Say
from vendors.stage import ANSWER_SCHEMA, PROMPT, VENDORS, add_agent, faults, open_stage, spare_for

from treadle._proto.loom.v1 import model_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.context.summary import INSTRUCTIONS

pytestmark = pytest.mark.asyncio(loop_scope="module")
slow = pytest.mark.slow
TEXT = "Grüße aus 東京 🧵,\nand a line\u2028separator too."
LONG = " ".join(f"word{n}" for n in range(30))
TRIES = 3


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stage(tmp_path_factory):
    async with open_stage(tmp_path_factory.mktemp("vendors")) as server:
        yield server


@pytest.fixture
def server(stage):
    for vendor in stage.vendors.values():
        vendor.reset()
    yield stage
    assert not faults(stage)


@pytest.fixture(params=VENDORS)
def vendor(server, request):
    return server.vendors[request.param]


class Talk:
    """A new session with one of a vendor's agents."""

    def __init__(self, server, vendor, kind="tools"):
        self.server, self.agent, self.session = server, f"{vendor.name}-{kind}", uuid4().hex

    async def __call__(self, text, *, streamed=False, **fields):
        """Returns the answer, and keeps the turn's counts in `cost`."""
        fields |= {"agent_id": self.agent, "session_id": self.session}
        if not streamed:
            reply = await weave(self.server, text, **fields)
            self.cost = reply.cost.llm_cost
            return reply.text
        self.events = [event async for event in stream(self.server, text, **fields)]
        self.cost = self.events[-1].cost.llm_cost
        return self.events[-1].partial_result.data_json

    async def start(self, text, **fields):
        turn = await start(self.server, text, agent=self.agent, session_id=self.session, **fields)
        return turn.id

    async def switch(self, name):
        request = model_pb2.SwitchModelRequest(session_id=self.session, provider_name=name)
        assert (await self.server.client.loom.SwitchModel(request)).success

    async def fold(self):
        request = sessions_pb2.CompactSessionRequest(session_id=self.session)
        await self.server.client.sessions.CompactSession(request)

    async def entries(self, kind):
        return of_kind(await journal(self.server, self.session), kind)


def lookups(*orders):
    return tuple(Call("lookup", {"order": order}) for order in orders)


def results(seen):
    return [result.text for result in seen.every("results")]


def spent(cost):
    counts = (cost.cache_read_input_tokens, cost.cache_creation_input_tokens)
    return (cost.input_tokens, cost.output_tokens, *counts)


def billed(*requests):
    rows = [(u.input, u.output, u.read, u.written) for u in (each.usage for each in requests)]
    return tuple(map(sum, zip(*rows, strict=True)))


def summarising(answer):
    return lambda seen: "The gist (msg:1)." if INSTRUCTIONS in seen.text else answer


both_ways = pytest.mark.parametrize(
    "streamed", [pytest.param(False, id="whole", marks=slow), pytest.param(True, id="streamed")]
)


async def test_text_arrives_whole_and_streamed_with_its_usage(server, vendor):
    talk = Talk(server, vendor, "plain")
    vendor.will(TEXT, TEXT)

    assert await talk(TEXT) == TEXT
    assert spent(talk.cost) == billed(vendor.last)
    assert await talk("Again", streamed=True) == TEXT
    assert spent(talk.cost) == billed(vendor.last)

    assert all(TEXT.startswith(event.partial_content) for event in talk.events)
    question, answer, _ = vendor.last.turns
    assert vendor.last.is_streamed and vendor.last.system.endswith(PROMPT)
    assert question.texts[0].endswith(TEXT) and answer.texts == [TEXT]
    assert not {"temperature", "top_p", "stop", "tools", "tool_choice"} & vendor.last.body.keys()


@both_ways
async def test_parallel_calls_with_no_arguments_and_with_an_error(server, vendor, streamed):
    talk = Talk(server, vendor)
    calls = (*lookups(7), Call("ping"), *lookups(-1))
    vendor.will(Say("Let me look.", calls), Say(calls=lookups(8)), "Done.")

    assert await talk("Where is it?", streamed=streamed) == "Done."

    first, second, last = vendor.requests
    assert last.every("calls") == [*calls, *lookups(8)] and last.turns[1].texts == ["Let me look."]
    assert [call.id for call in last.turns[1].calls] == [call.id for call in first.reply.calls]
    found, empty, failed, later = last.every("results")
    assert (found.text, later.text) == ("Order 7 has shipped.", "Order 8 has shipped.")
    assert empty.text.strip() and "no such order" in failed.text
    assert (found.is_error, failed.is_error) == (False, vendor.flags_errors)
    assert spent(talk.cost) == billed(first, second, last)


async def test_an_awkward_schema_keeps_its_meaning(server, vendor):
    def ship(seen):
        (code,) = [name for name in seen.tools["ship"]["properties"] if "code" in name]
        return Call("ship", {"to": {"street": "Café Row"}, "via": None, "tags": [1], code: "N1"})

    vendor.otherwise = lambda seen: "Sent." if results(seen) else ship(seen)

    assert await Talk(server, vendor)("Ship it") == "Sent."

    schema = vendor.last.tools["ship"]
    to, via, tags = (schema["properties"][name] for name in ("to", "via", "tags"))
    for address in (to, via["anyOf"][0]):
        assert followed(schema, address)["required"] == ["street"]
    assert tags["type"] == "array" and results(vendor.last) == ["Sent to Café Row N1."]


async def test_a_turn_follows_one_that_was_cancelled_during_a_tool(server, vendor):
    talk = Talk(server, vendor)
    vendor.will(Say(calls=(Call("hang"), *lookups(1)), thought="This may take long."), "Hello.")
    turn = await talk.start("Go")
    await read_until(watch(server, turn), "tool_started")

    await cancel(server, turn)

    assert await talk("Still there?") == "Hello."
    assert results(vendor.last)[0].startswith("Error: cancelled")
    assert vendor.last.turns[-1].texts[-1].endswith("Still there?")


async def test_the_wrap_up_offers_no_tools_but_shows_their_results(server, vendor):
    talk = Talk(server, vendor)
    vendor.will(Say(calls=lookups(1, 2), thought="Two at once."), Say("So far.", thought="Sum up."))
    vendor.will("Welcome.")

    assert await talk("Go", max_rounds=1) == "So far."
    assert not (vendor.last.tools and vendor.last.may_call)
    assert "Order 2 has shipped." in vendor.last.text
    assert await talk("Thanks") == "Welcome." and "lookup" in vendor.last.tools


async def test_an_image_is_shown_or_said_to_be_missing(server, vendor):
    talk = Talk(server, vendor, "plain")
    vendor.will("A cat.", "Grey.")

    events = await events_of(server, await talk.start("What is this?", images=[PNG]))

    assert story(events)[-1] == ("completed", "A cat.") and await talk("Its colour?") == "Grey."
    assert vendor.last.every("images") == [PNG] * vendor.takes_images
    assert vendor.takes_images or "image" in vendor.last.text


@both_ways
@pytest.mark.parametrize("effort", [None, pytest.param("high", marks=slow)])
async def test_reasoning_is_kept_and_echoed_but_is_no_answer(server, vendor, effort, streamed):
    talk = Talk(server, vendor)
    if effort and vendor.reasons_with_tools:
        talk = Talk(
            server, vendor, await add_agent(server, vendor, {"reasoning_effort": effort}, {})
        )
    thoughts = ["Ponder the first.", "Ponder the second.", "Ponder the end."]
    vendor.will(Say("Looking.", lookups(1, 2), thoughts[0]), Say("", lookups(3), thoughts[1]))
    vendor.will(Say("All shipped.", thought=thoughts[2]), "Bye.")

    assert await talk("Go", streamed=streamed) == "All shipped."
    assert not streamed or not any("Ponder" in event.partial_content for event in talk.events)
    assert await talk("Thanks") == "Bye."

    kept = [entry.get("reasoning", "").strip() for entry in await talk.entries("reply")][:3]
    is_shown = vendor.reasons_with_tools and (effort or vendor.last.shows_thoughts)
    assert kept == (thoughts if is_shown else [""] * 3)
    assert "Ponder" not in str(await history(server, talk.session)) + vendor.last.text
    assert not vendor.echoes or vendor.requests[2].every("thoughts") == thoughts[:2]


async def test_each_request_reads_the_one_before_from_the_cache(server, vendor):
    talk = Talk(server, vendor)
    # So many that a marker at the end cannot look back to the last one.
    vendor.will("Hello.", Say(calls=lookups(*range(10)), thought="Ten of them."), "Done.")
    await talk("Hi")

    await talk("Go", streamed=True)

    first, second, third = vendor.requests
    assert spent(talk.cost) == billed(second, third)
    assert third.blocks[: len(second.blocks)] == second.blocks
    assert bool(first.markers) == (vendor.caching == "marked")
    if vendor.caching:
        assert (second.usage.read, third.usage.read) == (first.usage.input, second.usage.input)


@slow
async def test_an_output_schema_reaches_the_model(server, vendor):
    vendor.will('{"city": "Oslo"}')
    kind = await add_agent(server, vendor, {"output_schema": ANSWER_SCHEMA})

    assert json.loads(await Talk(server, vendor, kind)("Where?")) == {"city": "Oslo"}

    if vendor.has_schemas:
        assert vendor.last.schema["properties"].keys() == ANSWER_SCHEMA["properties"].keys()
    else:
        assert '"city"' in vendor.last.text


@slow
async def test_the_effort_is_sent_only_if_set(server, vendor):
    vendor.will("Quick.", "Careful.")

    await Talk(server, vendor, "plain")("Go")
    await Talk(server, vendor, await add_agent(server, vendor, {"reasoning_effort": "high"}))("Go")

    unset, high = (request.effort for request in vendor.requests)
    assert unset is None and (high in ("high", True) or high >= 1024)


@slow
@both_ways
async def test_a_reply_that_hits_the_limit_runs_no_tool(server, vendor, streamed):
    talk = Talk(
        server, vendor, await add_agent(server, vendor, {"max_tokens": 777, "cache": "off"}, {})
    )
    vendor.will(Say("Half a", lookups(1), is_short=True), "Shorter.")

    await talk("Go", streamed=streamed)

    assert ": 777" in json.dumps(vendor.requests[0].body) and vendor.last.markers == []
    assert (await talk.entries("reply"))[0]["stop"] == "length"
    assert await talk.entries("tool_started") == []


@pytest.mark.parametrize(
    ("fail", "code", "cause", "tries"),
    [
        pytest.param(Fail("auth"), "FAILED_PRECONDITION", "auth", 1, id="auth"),
        pytest.param(Fail("quota"), "RESOURCE_EXHAUSTED", "quota", 1, id="quota", marks=slow),
        pytest.param(Fail("rate_limit"), "RESOURCE_EXHAUSTED", "rate_limit", TRIES, id="rate", marks=slow),
        pytest.param(Fail("rate_limit", 900), "RESOURCE_EXHAUSTED", "rate_limit", 1, id="wait", marks=slow),
        pytest.param(Fail("bad_request"), "FAILED_PRECONDITION", "bad_request", 1, id="bad", marks=slow),
        pytest.param(Fail("no_model"), "FAILED_PRECONDITION", "setup bad_request", 1, id="model", marks=slow),
        pytest.param(Fail("passing"), "UNAVAILABLE", "passing", TRIES, id="passing", marks=slow),
    ],
)  # fmt: skip
async def test_an_error_has_its_class_and_not_the_key(server, vendor, fail, code, cause, tries):
    if fail.trouble == "quota" and not vendor.has_quota:
        pytest.skip("this vendor has no such error")
    talk = Talk(server, vendor, "plain")
    vendor.otherwise = lambda seen: fail

    error = (await events_of(server, await talk.start("Go")))[-1].ended.error
    assert (error.code, len(vendor.requests)) == (code, tries), error
    assert error.cause.removeprefix("model_") in cause.split()
    with refused(code, "Scripted trouble") as caught:
        await talk("Again")

    stored = json.dumps(await journal(server, talk.session))
    assert vendor.key not in f"{error}{caught.value}{stored}{server.log}"
    vendor.will("Back.")
    assert await talk("Once more") == "Back."


@pytest.mark.parametrize(
    "cut", ["closed", pytest.param("dropped", marks=slow), pytest.param("error", marks=slow)]
)
async def test_a_stream_that_is_cut_halfway_starts_again(server, vendor, cut):
    talk = Talk(server, vendor)
    vendor.will(Say(LONG, cut=cut), Say(calls=lookups(1, 2, 3), cut=cut), "Whole.")

    assert await talk("Go", streamed=True) == "Whole."

    assert [request.body for request in vendor.requests] == [vendor.last.body] * 3
    assert [text for _, text in await history(server, talk.session)] == ["Go", "Whole."]


@slow
async def test_an_overflow_is_relieved_and_nothing_is_dropped_unseen(server, vendor):
    talk = Talk(server, vendor, "plain")
    vendor.window, vendor.otherwise = 2500, summarising(Say("OK.", thought="Nothing to do."))

    for number in range(12):
        assert await talk(f"turn{number} " + "word " * 250) == "OK."

    assert vendor.overflows and await talk.entries("folded")
    assert "The gist (msg:1)." in vendor.last.text and "turn11" in vendor.last.text
    with refused("RESOURCE_EXHAUSTED"):
        await talk("word " * 3000)
    assert await talk("Sorry") == "OK."


def foreign_thoughts(seen, name):
    """Thoughts are signed "by NAME." in these tests."""
    sent = json.dumps(seen.body)
    return [other for other in VENDORS if other != name and f"by {other}." in sent]


@slow
async def test_a_fallback_takes_over_in_the_middle_of_a_tool_turn(server, vendor):
    spare = server.vendors[spare_for(vendor.name)]
    talk = Talk(server, vendor, await add_agent(server, vendor, {"fallback": [spare.name]}, {}))
    own = f"Thought by {vendor.name}."
    vendor.will(Say(calls=lookups(1, 2), thought=own), *[Fail("passing")] * TRIES)
    spare.will(Say(calls=lookups(3), thought=f"Thought by {spare.name}."))
    vendor.otherwise = spare.otherwise = lambda seen: "Done."

    assert await talk("Go", streamed=True) == "Done."
    assert await talk("Thanks") == "Done."

    assert results(spare.requests[0]) == ["Order 1 has shipped.", "Order 2 has shipped."]
    assert vendor.last.every("calls") == list(lookups(1, 2, 3)) and "Thanks" in vendor.last.text
    assert foreign_thoughts(spare.requests[0], spare.name) == []
    assert foreign_thoughts(vendor.last, vendor.name) == []


async def test_one_session_moves_through_every_vendor_and_then_again(server):
    talk, orders = Talk(server, server.vendors["anthropic"]), count(1)
    server.vendors["anthropic"].will("Hello.")
    await events_of(server, await talk.start("Hi", images=[PNG]))

    for stop, name in enumerate([*VENDORS, *VENDORS]):
        vendor, thought = server.vendors[name], f"Thought {stop} by {name}."
        calls = lookups(next(orders), next(orders))
        vendor.will(Say("", (*calls, Call("ping")), thought), Say(f"Stop {stop}.", thought=thought))
        vendor.otherwise = summarising(None)
        await talk.switch(name)

        assert await talk(f"Go {stop}", streamed=stop % 2 == 0) == f"Stop {stop}.", vendor.refusals

        seen = vendor.last
        assert seen.every("calls")[-3:-1] == list(calls) and talk.cost.model == vendor.model
        assert foreign_thoughts(seen, name) == []
        assert not vendor.echoes or seen.every("thoughts")[-1] == thought
        assert ("The gist (msg:1)." in seen.text) == (stop > 8)
        assert stop in (0, 9) or f"Stop {stop - 1}." in seen.text
        if stop == 8:
            await talk.fold()

    assert len(await talk.entries("folded")) == 1
    assert len(await talk.entries("tool_result")) == 3 * 2 * len(VENDORS)


@slow
async def test_a_fold_leaves_no_reasoning_that_the_vendor_refuses(server, vendor):
    talk = Talk(server, vendor)
    vendor.otherwise = summarising(None)

    for number in range(8):
        vendor.will(Say(calls=lookups(number), thought="First."), Say("OK.", thought="Then."))
        assert await talk(f"Go {number}") == "OK."
        assert not vendor.echoes or vendor.last.every("thoughts")[-1] == "First."
        if number == 5:
            await talk.fold()

    assert "The gist (msg:1)." in vendor.last.text and "Go 0" not in vendor.last.text


@slow
async def test_after_a_restart_every_vendor_gets_the_same_prefix(server):
    talks = {vendor: Talk(server, vendor) for vendor in server.vendors.values()}
    for vendor, talk in talks.items():
        vendor.will(Say("Hm.", lookups(1, 2), "First."), Say("OK.", thought="Then."), "A.", "B.")
        await talk("Go", streamed=True)
        await talk("More")

    await server.restart()

    for vendor, talk in talks.items():
        assert await talk("Again") == "B."
        before, after = (request.blocks for request in vendor.requests[-2:])
        assert after[: len(before)] == before, vendor.name


async def test_a_models_window_and_room_to_answer_follow_the_catalogue(server):
    vendor = server.vendors["anthropic"]
    vendor.will("Hello.")
    reply = await weave(server, "Hi", agent_id="anthropic-plain")

    assert reply.context_state.context_tokens_max == 1_000_000
    assert vendor.last.body["max_tokens"] == 16_384
