"""Usage rows, prices and budgets."""

import asyncio
import signal
from datetime import UTC, datetime

import pytest
from cli_support import client_of
from routing_support import agents, calls, fresh, pooled, reset, usage
from sharing_support import module_fixture, shares_server
from support import ask, open_store, refused, weave
from tool_support import error_details

from treadle._proto.loom.v1 import model_pb2, session_pb2
from treadle._proto.treadle.v1 import sessions_pb2, store_pb2
from treadle.core.model import Usage
from treadle.providers import catalogue
from treadle.testing import Failure, Reply, call, eventually

TOOLS = """
import treadle

@treadle.tool(cost=0.25)
def paid() -> str:
    "Costs money."
    return "done"
"""
PAID = {"custom": [{"implementation": "tools/paid.py:paid"}]}
FILES = {"tools/paid.py": TOOLS} | agents(
    default={},
    counted={"tools": PAID},
    unpriced={"llm": {"provider": "third"}},
    blind={"llm": {"provider": "third"}, "budget": {"turn": {"dollars": 1}}},
    roundabout={"llm": {"fallback": ["third", "second"]}, "budget": {"turn": {"dollars": 1}}},
    stalled={"llm": {"timeout_seconds": 1, "rate_limit": {"max_retries": 0}}},
    compared={},
    brief={"tools": PAID, "budget": {"turn": {"dollars": 0.4}}},
    short={"budget": {"session": {"tokens": 2000}}},
    daily={"budget": {"agent_per_day": {"tokens": 2000}}},
    fair={"budget": {"user_per_day": {"tokens": 2000}}},
    crowded={"llm": {"max_tokens": 900}, "budget": {"agent_per_day": {"tokens": 3000}}},
)


def costing(tokens, text="Done.", cached=0, **reply):
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    return Reply(
        text, usage={"prompt_tokens": tokens - 100, "completion_tokens": 100, **details}, **reply
    )


@module_fixture
async def running(tmp_path_factory):
    budget = {"user_per_day": {"tokens": 1_000_000}}
    async with pooled(tmp_path_factory.mktemp("budgets"), FILES, budget=budget) as server:
        yield server


@pytest.fixture
def server(running):
    reset(running).first.otherwise = costing(1000)
    return running


@shares_server
async def test_every_call_has_a_row_and_a_fork_or_a_deletion_changes_none(server):
    server.first.will(Failure(503), costing(1100, cached=800, calls=[call("paid")]), costing(2100))
    session = (await ask(server, "word " * 300, agent="counted")).session_id
    await server.client.sessions.CompactSession(
        sessions_pb2.CompactSessionRequest(session_id=session)
    )
    await server.client.sessions.ForkSession(sessions_pb2.ForkSessionRequest(session_id=session))
    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id=session))

    rows = (await usage(server, agent="counted", calls=True)).rows
    assert [
        (r.purpose, r.model, r.failed_calls, r.input_tokens, round(r.cost_usd, 6))
        for r in reversed(rows)
    ] == [
        ("reply", "openai/first-model", 1, 0, 0),
        ("reply", "openai/first-model", 0, 1000, 0.00048),
        ("tool", "tool/paid", 0, 0, 0.25),
        ("reply", "openai/first-model", 0, 2000, 0.0022),
        ("summary", "openai/first-model", 0, 900, 0.0011),
    ]
    [row] = (
        await usage(server, agent="counted", model="openai/first-model", by=["day", "user"])
    ).rows
    assert (row.day, row.user) == (datetime.now(UTC).date().isoformat(), "default-user")
    assert (row.calls, row.cache_hit_rate) == (4, 800 / 3900)


@shares_server
async def test_an_unknown_price_is_never_shown_as_zero(server):
    rpc = weave(server, "Hi", agent_id="unpriced", user="uma")
    await rpc
    assert (await rpc.trailing_metadata()).get_all("unpriced") == ["openai/third-model"]
    assert (await server.client.ask("Hi", agent="unpriced")).cost_usd is None
    await weave(server, "Hi", user="uma")

    shown = await client_of(server)("usage", "--user", "uma", "--by", "user,agent", "--by", "model")

    assert [line.split() for line in shown.out.splitlines()][1] == [
        "uma",
        "default",
        "openai/first-model",
        "1",
        "0",
        "900",
        "100",
        "0%",
        "$0.0011",
    ]
    assert [line.rpartition("%")[2].strip() for line in shown.out.splitlines()[2:]] == [
        "unknown",
        "$0.0011 + unknown",
    ]


@shares_server
async def test_a_budget_in_dollars_refuses_a_model_without_a_price(server):
    with refused("FAILED_PRECONDITION", "llm.price"):
        await ask(server, "Hi", agent="blind")
    assert not server.third.requests
    assert "price of openai/third-model is unknown" in str((await server.agents())["blind"])


@shares_server
async def test_a_turn_stops_at_its_budget_and_the_next_has_its_own(server):
    server.first.will(call("paid"), call("paid"))
    session = fresh()
    with refused("RESOURCE_EXHAUSTED", "$0.4 for this turn", "budget.turn") as caught:
        await ask(server, "Go", agent="brief", session=session)
    assert error_details(caught.value)["cause"] == "budget"
    assert len(server.first.requests) == 2
    assert (await ask(server, "So?", session=session)).text == "Done."


@shares_server
async def test_a_sessions_budget_counts_the_call_that_is_about_to_be_made(server):
    session = (await ask(server, "Hi", agent="short")).session_id
    with refused("RESOURCE_EXHAUSTED", "2,000 tokens for this session", "1,000 spent"):
        await ask(server, "word " * 900, session=session)
    assert len(server.first.requests) == 1
    assert (await ask(server, "Hi", agent="short")).text == "Done."


@shares_server
async def test_a_days_budget_is_the_agents_or_each_users(server):
    for user in ("ada", "bob"):
        await weave(server, "Hi", agent_id="daily", user=user)
        await weave(server, "Hi", agent_id="fair", user="ada")
    with refused("RESOURCE_EXHAUSTED", "this agent today"):
        await weave(server, "Hi", agent_id="daily", user="cy")
    with refused("RESOURCE_EXHAUSTED", "the agent's budget.user_per_day"):
        await weave(server, "Hi", agent_id="fair", user="ada")
    await weave(server, "Hi", agent_id="fair", user="bob")

    server.first.will(costing(1_000_000))
    await weave(server, "Hi", user="bob")
    with refused("RESOURCE_EXHAUSTED", "the server's budget.user_per_day"):
        await weave(server, "Hi", agent_id="short", user="bob")


@shares_server
async def test_calls_under_way_count_against_a_budget(server):
    hold = asyncio.Event()
    server.first.otherwise = costing(1000, hold=hold)
    turns = [asyncio.ensure_future(ask(server, "Hi", agent="crowded")) for _ in range(20)]
    await eventually(lambda: sum(turn.done() for turn in turns) + len(server.first.requests) == 20)
    hold.set()
    outcomes = await asyncio.gather(*turns, return_exceptions=True)
    assert (
        sum(not isinstance(each, Exception) for each in outcomes) == len(server.first.requests) == 4
    )


@shares_server
async def test_a_cancelled_call_and_one_without_usage_are_counted_by_estimate(server):
    server.first.will(
        Reply("A long answer", hold=asyncio.Event()), Reply("Hello there.", usage={"none": 0})
    )
    turn = await server.client.start("word " * 400)
    await eventually(lambda: server.first.requests)
    cancelled = await server.client.cancel(turn.id)
    silent = await server.client.ask("word " * 400)

    assert await calls(server, turn.session_id) == [("failed_call", "first-model", "cancelled")]
    assert 500 < cancelled.input_tokens == silent.input_tokens < 900 and silent.output_tokens == 3


@shares_server
async def test_a_fallback_without_a_price_is_passed_over(server):
    server.first.will(Failure(401))
    assert (await ask(server, "Hi", agent="roundabout")).text == "From second."
    assert not server.third.requests


@shares_server
async def test_reasoning_that_ends_in_a_timeout_is_counted(server):
    server.first.will(Reply(reasoning="Hm. " * 3000, hold=asyncio.Event()))
    turn = await server.client.wait((await server.client.start("Hi", agent="stalled")).id)
    assert turn.state == "failed" and turn.input_tokens and turn.output_tokens == 3000


@shares_server
async def test_deleting_its_session_does_not_make_a_comparison_free(server):
    session, hold = (await ask(server, "Hi", agent="compared")).session_id, asyncio.Event()
    server.first.otherwise = server.second.otherwise = costing(1000, hold=hold)
    test = server.client.loom.ABTest(
        model_pb2.ABTestRequest(session_id=session, prompt="?", provider_names=["first", "second"])
    )
    await eventually(lambda: server.second.requests)
    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id=session))
    hold.set()
    assert sum([each.finished async for each in test]) == 2
    assert (await usage(server, agent="compared")).total.input_tokens == 2700


@shares_server
async def test_erasing_a_user_takes_the_name_off_their_usage(server):
    await weave(server, "Hi", user="forget-me")
    before = (await usage(server, all_users=True)).total
    exported = server.client.store.ExportUser(store_pb2.ExportUserRequest(user="forget-me"))
    assert "usage.json" in [piece.path async for piece in exported]

    await server.client.store.EraseUser(store_pb2.EraseUserRequest(user="forget-me"))

    assert (await usage(server, all_users=True)).total.input_tokens == before.input_tokens
    with open_store(server) as db:
        for table in ("usage_calls", "usage_days"):
            assert "forget-me" not in str(db.execute(f"SELECT * FROM {table}").fetchall())


@shares_server
@pytest.mark.parametrize("fields", [{"by": ["colour"]}, {"since": "yesterday"}, {"limit": -1}])
async def test_a_wrong_query_is_refused(server, fields):
    with refused("INVALID_ARGUMENT", next(iter(fields))):
        await usage(server, **fields)


@pytest.mark.slow
async def test_budgets_outlive_a_crash_and_the_rows_of_single_calls(tmp_path):
    storage = {"retention": {"usage_days": 0, "check_seconds": 0.05}}
    async with pooled(tmp_path, FILES, storage=storage) as server:
        reset(server).first.otherwise = costing(2000)
        session = (await ask(server, "Hi", agent="short")).session_id
        await ask(server, "Hi", agent="daily")

        async def are_dropped():
            return not (await usage(server, calls=True)).rows

        await eventually(are_dropped)
        await server.restart(signal.SIGKILL)

        with refused("RESOURCE_EXHAUSTED", "this session"):
            await ask(server, "Hi", session=session)
        with refused("RESOURCE_EXHAUSTED", "this agent today"):
            await ask(server, "Hi", agent="daily")
        settings = server.root / "treadle.yaml"
        settings.write_text(settings.read_text() + "budget: {turn: {tokens: 0}}\n")
        await eventually(lambda: "settings reloaded" in server.log)
        with refused("RESOURCE_EXHAUSTED", "the server's budget.turn"):
            await ask(server, "Hi")


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("anthropic", "claude-sonnet-4-5"),
        ("openai", "gpt-5.4"),
        ("google", "gemini-3.1-pro-preview"),
    ],
)
@pytest.mark.parametrize("prompt", [3_000, 300_000])
def test_prices_agree_with_the_catalogues_own_calculation(provider, model, prompt):
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=prompt, output_tokens=700, cache_read_tokens=1000, cache_write_tokens=500
    )
    theirs = genai_prices.calc_price(counts, model, provider_id=provider).total_price
    ours = catalogue.look_up(provider, model).price()(Usage(prompt, 700, 1000, 500))
    assert ours == pytest.approx(float(theirs))
