"""Retries, pacing, fallbacks, the pool, and switching and comparing models."""

import asyncio
import json
import random
import signal
from pathlib import Path

import pytest
from cli_support import SHOP, client_of
from hypothesis import given
from hypothesis import strategies as st
from routing_support import agents, calls, fresh, pooled, reset, switch, usage
from sharing_support import module_fixture, shares_server
from support import agent_file, ask, caller, history, journal, refused, stream

from treadle._proto.loom.v1 import model_pb2 as pb
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.core.rates import Bucket
from treadle.providers.selection import Providers, UnknownProvider
from treadle.spec.llm import LlmSpec
from treadle.spec.problems import Report, SpecError
from treadle.spec.server_reader import load_server_spec
from treadle.testing import Failure, Reply, call, eventually

LOOKUP = {"custom": [{"implementation": "tools/shop.py:lookup"}]}
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
}


TINY = {"name": "tiny", "provider": "openai", "max_context_tokens": 2000, "max_tokens": 200}


def backed(model, fallback="second", **limits):
    """With a model of its own, as breakers and quotas go by account and model."""
    llm = {"provider": "first", "model": model, "fallback": [fallback]}
    return {"llm": llm | {"rate_limit": {"max_retries": 0, **limits}}, "tools": LOOKUP}


FILES = {"tools/shop.py": SHOP} | agents(
    default={},
    shop={"tools": LOOKUP},
    patient={"llm": {"rate_limit": {"max_retries": 4, "max_wait_seconds": 2}}},
    backed=backed("a", breaker_failures=1000),
    broken=backed("b", breaker_failures=2, breaker_seconds=3600),
    healing=backed("c", breaker_failures=1, breaker_seconds=0.05),
    flaky=backed("d", max_retries=1, breaker_seconds=0.05),
    narrow=backed("e", {"provider": "second", "max_context_tokens": 2000}, breaker_failures=1000),
    paced={"llm": {"rate_limit": {"requests_per_second": 0.001, "burst_capacity": 2}}},
    twin={"llm": {"rate_limit": {"requests_per_second": 0.001, "burst_capacity": 2}}},
    queued={"llm": {"rate_limit": {"min_delay_ms": 20_000}}},
    wordy={"llm": {"rate_limit": {"tokens_per_minute": 1000}}},
    picky={"active_provider": "second", "allowed_providers": ["second", "third"]},
    judged={"judge_llm": {"provider": "third"}, "system_prompt": "Rhymes score best."},
    typed={"llm": {"output_schema": VERDICT, "fallback": ["second"]}},
    desk={"llm": {"provider": "human"}},
    escalated={"llm": {"provider": "human", "fallback": ["human/boss", "second"]}},
    dear={"llm": {"price": {"input": 500, "output": 500}, "temperature": 0.25}},
    capped={"llm": {"max_tokens": 50}, "compressor_llm": {"provider": "tiny"}},
    growing={},
    hurried={"llm": {"provider": "human", "timeout_seconds": 1, "fallback": ["second"]}},
)


@module_fixture
async def running(tmp_path_factory):
    async with pooled(tmp_path_factory.mktemp("routing"), FILES, providers=[TINY]) as server:
        yield server


@pytest.fixture
def server(running):
    return reset(running)


def compare(server, *names, **fields):
    return server.client.loom.ABTest(
        pb.ABTestRequest(prompt="Which?", provider_names=names, **fields)
    )


async def open_question(server, turn):
    async def asked():
        return (await server.client.get_turn(turn.id)).approvals

    return (await eventually(asked))[0]


@shares_server
async def test_an_agent_sets_its_own_retries_and_the_stream_shows_each_wait(server):
    server.first.will(*[Failure(503)] * 3, Failure(429, headers={"retry-after-ms": "30"}))
    session = fresh()

    events = [each async for each in stream(server, "Hi", agent_id="patient", session_id=session)]

    assert events[-1].partial_content == "From first."
    assert sum("Trying again in" in each.message for each in events) == 4
    assert await calls(server, session) == [
        *[("failed_call", "first-model", "model_passing")] * 3,
        ("failed_call", "first-model", "model_rate_limit"),
        ("reply", "first-model"),
    ]


@shares_server
@pytest.mark.parametrize(
    "failure",
    [Failure(429, headers={"retry-after": "3"}), Failure(429, "insufficient_quota")],
    ids=["long wait", "spent quota"],
)
async def test_what_waiting_will_not_cure_soon_fails_at_once(server, failure):
    server.first.will(failure)
    with refused("RESOURCE_EXHAUSTED"):
        await ask(server, "Hi", agent="patient")
    assert len(server.first.requests) == 1


@shares_server
async def test_agents_with_the_same_limits_share_a_quota_and_others_keep_their_own(server):
    await ask(server, "Hi", agent="paced")
    await ask(server, "Hi", agent="twin")
    with refused("RESOURCE_EXHAUSTED", "queue_timeout_seconds"):
        await ask(server, "Hi", agent="paced")
    assert (await ask(server, "Hi")).text == "From first."
    assert len(server.first.requests) == 3


@shares_server
async def test_a_paced_call_says_that_it_waits_and_costs_nothing_if_it_is_cancelled(server):
    await ask(server, "Hi", agent="queued")
    turn = await server.client.start("Hi", agent="queued")
    async for event in server.client.watch(turn.id):
        if "rate limit" in getattr(event, "text", ""):
            await server.client.cancel(turn.id)
    assert await calls(server, turn.session_id) == []
    assert len(server.first.requests) == 1


@shares_server
async def test_a_token_limit_counts_what_the_provider_reports(server):
    server.first.will(Reply("Long.", usage={"prompt_tokens": 10, "completion_tokens": 5000}))
    await ask(server, "Hi", agent="wordy")
    with refused("RESOURCE_EXHAUSTED", "llm.rate_limit"):
        await ask(server, "Hi", agent="wordy")


@given(st.lists(st.floats(0, 3), max_size=40), st.floats(0.5, 20), st.integers(1, 5))
def test_no_span_of_time_lets_more_through_than_its_rate_and_one_burst(gaps, rate, burst):
    bucket, now, starts = Bucket(rate, burst), 1000.0, []
    for gap in gaps:
        now += gap
        starts.append(now + bucket.take(1, now))
    for first, began in enumerate(starts):
        for last in range(first, len(starts)):
            assert last - first + 1 <= burst + (starts[last] - began) * rate + 1e-6


@shares_server
@pytest.mark.parametrize("failure", [Failure(503), Failure(401), Failure(402), Failure(404)])
async def test_a_fallback_takes_over_in_the_middle_of_a_turn(server, failure):
    server.first.will(call("lookup", {"order": 7}), failure)
    session = fresh()

    events = [each async for each in stream(server, "Hi", agent_id="backed", session_id=session)]

    assert events[-1].partial_content == "From second."
    assert events[-1].cost.llm_cost.model == "second-model"
    assert any("Trying openai/second-model" in each.message for each in events)
    assert "shipped" in server.second.requests[0].texts[-1]
    last = [each for each in await journal(server, session) if each["kind"] == "reply"][-1]
    seen = server.client.sessions.GetContext(
        sessions_pb2.GetContextRequest(session_id=session, at=last["seq"])
    )
    assert (await seen.read()).report.model == "openai/second-model"


@shares_server
async def test_a_refused_request_goes_to_no_fallback_and_a_total_failure_names_each(server):
    server.first.will(Failure(400, "No."), Failure(401))
    with refused("FAILED_PRECONDITION", "No."):
        await ask(server, "Hi", agent="backed")
    assert not server.second.requests

    server.second.will(*[Failure(503)] * 3)
    with refused("UNAVAILABLE", "Every model failed", "HTTP 401", "HTTP 503"):
        await ask(server, "Hi", agent="backed")


@shares_server
async def test_a_breaker_skips_a_failing_model_unless_nothing_else_works(server):
    server.first.will(Failure(503), Failure(503))
    for _ in range(4):
        assert (await ask(server, "Hi", agent="broken")).text == "From second."
    assert len(server.first.requests) == 2

    server.second.will(Failure(401))
    assert (await ask(server, "Hi", agent="broken")).text == "From first."
    assert (await ask(server, "Hi", agent="broken")).text == "From first."


@shares_server
async def test_a_model_comes_back_after_its_rest(server):
    server.first.will(Failure(503))
    assert (await ask(server, "Hi", agent="healing")).text == "From second."

    async def is_back():
        return (await ask(server, "Hi", agent="healing")).text == "From first."

    await eventually(is_back)


@shares_server
async def test_a_fallback_with_a_smaller_window_gets_a_history_that_fits(server):
    session = fresh()
    for number in range(12):
        await ask(server, f"Note {number}: " + "word " * 300, agent="narrow", session=session)
    server.first.otherwise = Failure(503)

    assert (await ask(server, "And now?", session=session)).text == "From second."

    assert all(len(json.dumps(each.body)) < 2000 * 5 for each in server.second.requests)
    assert "Summary 1" in server.second.requests[-1].system
    assert ("side_call", "second-model") in await calls(server, session)


@pytest.mark.slow
@shares_server
async def test_a_thousand_turns_succeed_while_the_first_provider_fails_half_its_calls(server):
    dice = random.Random(6)
    faults = Failure(500), Failure(503), Failure(429), Failure(529)
    server.first.otherwise = lambda _: dice.choice(faults) if dice.random() < 0.5 else "From first."

    async def talk():
        session = fresh()
        return [(await ask(server, "Hi", agent="flaky", session=session)).text for _ in range(50)]

    answers = [
        text for texts in await asyncio.gather(*(talk() for _ in range(20))) for text in texts
    ]

    assert len(answers) == 1000 and set(answers) == {"From first.", "From second."}
    total = (await usage(server, agent="flaky")).total
    assert total.calls == len(server.first.requests) + len(server.second.requests)
    assert total.calls - total.failed_calls == 1000


@shares_server
async def test_a_switch_is_for_one_session_and_its_forks_and_can_be_undone(server):
    session, other = fresh(), fresh()
    server.first.will(call("lookup", {"order": 7}))
    await ask(server, "Where is 7?", agent="shop", session=session)

    done = await switch(server, session, provider_name="second")

    assert (done.success, done.previous_model.id, done.new_model.id) == (
        True,
        "first-model",
        "second-model",
    )
    assert (await ask(server, "And?", session=session)).text == "From second."
    assert server.second.requests[0].texts[0] == "Where is 7?"
    assert (await ask(server, "Hi", agent="shop", session=other)).text == "From first."
    listed = await server.client.loom.ListProviders(pb.ListProvidersRequest(session_id=session))
    assert listed.active_provider == "second"
    fork = await server.client.sessions.ForkSession(
        sessions_pb2.ForkSessionRequest(session_id=session)
    )
    assert (await ask(server, "Hi", session=fork.session_id)).text == "From second."

    await switch(server, session, provider="first")
    assert (await ask(server, "And?", session=session)).text == "From first."


@shares_server
async def test_a_switch_during_a_turn_waits_for_the_next_and_can_be_of_one_role(server):
    hold = asyncio.Event()
    server.first.will(Reply(calls=[call("lookup", {"order": 1})], hold=hold))
    turn = await server.client.start("word " * 200, agent="shop")
    await eventually(lambda: server.first.requests)
    await switch(server, turn.session_id, provider="second")
    await switch(server, turn.session_id, provider="third", role=pb.LLM_ROLE_COMPRESSOR)
    hold.set()
    assert (await server.client.wait(turn.id)).text == "From first."

    await ask(server, "Hi", session=turn.session_id)
    await server.client.sessions.CompactSession(
        sessions_pb2.CompactSessionRequest(session_id=turn.session_id)
    )
    assert (await calls(server, turn.session_id))[-2:] == [
        ("reply", "second-model"),
        ("side_call", "third-model"),
    ]


@shares_server
@pytest.mark.parametrize(
    ("agent", "fields", "code", "phrase"),
    [
        (
            "picky",
            {"provider_name": "first"},
            "FAILED_PRECONDITION",
            "only these providers: second, third",
        ),
        ("picky", {"provider": "openai", "model": "x"}, "FAILED_PRECONDITION", "allows only"),
        ("shop", {"provider_name": "fourth"}, "INVALID_ARGUMENT", "first, second, third"),
        ("shop", {"provider": "opnai"}, "INVALID_ARGUMENT", 'Did you mean "openai"'),
        ("shop", {"provider": "opnai", "model": "x"}, "INVALID_ARGUMENT", "unknown provider"),
        ("shop", {"provider": "bedrock"}, "FAILED_PRECONDITION", 'no key for "bedrock"'),
        ("shop", {"provider": "anthropic"}, "FAILED_PRECONDITION", "anthropic"),
        (
            "shop",
            {"provider": "local", "model": "/some/folder"},
            "INVALID_ARGUMENT",
            "Add others to the pool",
        ),
        ("shop", {"provider": "second", "model": "dearer"}, "INVALID_ARGUMENT", "second-model"),
        ("shop", {"provider": "openai", "model": "a\nb"}, "INVALID_ARGUMENT", "one line"),
        ("shop", {"provider": "human"}, "FAILED_PRECONDITION", "all but human"),
        ("shop", {}, "INVALID_ARGUMENT", "Set provider"),
    ],
)
async def test_a_refused_switch_says_why_and_changes_nothing(server, agent, fields, code, phrase):
    before = await ask(server, "Hi", agent=agent)
    with refused(code, phrase):
        await switch(server, before.session_id, **fields)
    assert (await ask(server, "Hi", session=before.session_id)).text == before.text


@shares_server
async def test_another_users_session_cannot_be_switched(server):
    request = pb.SwitchModelRequest(
        session_id=(await ask(server, "Hi")).session_id, provider="second"
    )
    with refused("NOT_FOUND"):
        await server.client.loom.SwitchModel(request, metadata=caller("eve"))


@shares_server
async def test_the_pool_and_the_catalogue_are_listed_without_credentials(server):
    loom = server.client.loom
    pool = await loom.ListProviders(pb.ListProvidersRequest())
    assert [(each.name, each.config.model) for each in pool.providers][1] == (
        "second",
        "second-model",
    )
    assert pool.active_provider == "first" and "127.0.0.1" not in str(pool)
    picky = await loom.ListProviders(pb.ListProvidersRequest(agent_id="picky"))
    assert ([each.name for each in picky.providers], picky.active_provider) == (
        ["second", "third"],
        "second",
    )

    listed = await loom.ListAvailableModels(pb.ListAvailableModelsRequest())
    models = {f"{each.provider}/{each.id}": each for each in listed.models}
    haiku = models["anthropic/claude-haiku-4-5"]
    assert (haiku.cost_per_1m_input_usd, haiku.context_window, haiku.available) == (
        1,
        200_000,
        False,
    )
    assert not any(each.available for each in listed.models if each.provider == "bedrock")
    assert models["openai/second-model"].cost_per_1m_output_usd == 2
    assert "priced" not in models["openai/third-model"].capabilities
    some = await loom.ListAvailableModels(
        pb.ListAvailableModelsRequest(provider_filter="anthropic")
    )
    assert {each.provider for each in some.models} == {"anthropic"}
    assert some.total_count == len(some.models) < listed.total_count


@shares_server
async def test_a_comparison_sees_the_session_and_leaves_it_as_it_was(server):
    session = (await ask(server, "My name is Ada.")).session_id
    before = await history(server, session)
    server.second.will(Failure(401))

    test = compare(server, "first", "second", "third", session_id=session)
    events = [each async for each in test]

    def text(name):
        return "".join(each.content_chunk for each in events if each.provider_name == name)

    assert (text("first"), text("third")) == ("From first.", "From third.")
    assert text("second").startswith("error: ")
    assert sorted(each.provider_name for each in events if each.finished) == [
        "first",
        "second",
        "third",
    ]
    assert (await test.trailing_metadata()).get_all("unpriced") == ["third"]
    assert server.third.requests[0].texts == ["My name is Ada.", "From first.", "Which?"]
    assert await history(server, session) == before
    assert ("side_call", "third-model") in await calls(server, session)


@shares_server
async def test_a_shadow_is_measured_and_not_shown(server):
    events = [e async for e in compare(server, "first", "second", mode=pb.AB_TEST_MODE_SHADOW)]
    assert {each.provider_name for each in events if each.content_chunk} == {"first"}
    assert all(each.cost_usd > 0 for each in events if each.finished)
    assert sum(each.finished for each in events) == 2


@shares_server
async def test_the_command_line_lists_switches_and_compares(server):
    treadle, session = client_of(server), (await ask(server, "Hi")).session_id
    server.third.will('```json\n{"score": 3}\n```', '{"score": 8.5}')

    compared = await treadle(
        "models", "compare", "first", "second", "-m", "Poem?", "--judge", "judged"
    )
    switched = await treadle("models", "switch", session, "openai/gpt-5.4")
    listed = await treadle("models", "--provider", "openai")

    assert "score 8.5)\nFrom second." in compared.out and "Winner: second" in compared.out
    assert "Rhymes score best." in server.third.requests[0].system
    assert json.loads(server.third.requests[1].texts[0]) == {
        "prompt": "Poem?",
        "answer": "From second.",
    }
    assert "is openai/gpt-5.4." in switched.out
    assert ["openai/third-model", "32,768", "unknown", "unknown", "yes"] in [
        line.split() for line in listed.out.splitlines()
    ]


@shares_server
async def test_an_answer_has_to_meet_the_output_schema_whichever_model_gives_it(server):
    server.first.will("Yes!", '{"ok": "very"}', '```json\n{"ok": true}\n```')
    assert (await ask(server, "Well?", agent="typed")).text == '{"ok": true}'
    assert "at $.ok" in server.first.requests[-1].texts[-1]

    server.first.will(*[Failure(401)] * 3)
    with refused("FAILED_PRECONDITION", "llm.output_schema"):
        await ask(server, "Well?", agent="typed")


@shares_server
async def test_a_person_answers_in_the_models_place(server):
    turn = await server.client.start("Is it raining?", agent="desk")
    question = await open_question(server, turn)
    assert (question.question, question.tool) == ("Is it raining?", "human")
    assert "Be brief" not in question.arguments_json

    await server.client.decide(question.id, "answered", "Pouring.")

    done = await server.client.wait(turn.id)
    assert (done.text, done.cost_usd, server.first.requests) == ("Pouring.", 0, [])


@shares_server
async def test_when_nobody_answers_in_time_the_fallback_does(server):
    turn = await server.client.ask("Anyone?", agent="hurried")
    assert turn.text == "From second."
    assert (await calls(server, turn.session_id))[0] == ("failed_call", "person", "model_passing")


@shares_server
async def test_each_person_of_a_chain_is_asked_however_often_they_decline(server):
    for _ in range(4):
        turn = await server.client.start("Anyone?", agent="escalated")
        await server.client.decide((await open_question(server, turn)).id, "denied")
        question = await open_question(server, turn)
        await server.client.sessions.PinMessage(
            sessions_pb2.PinMessageRequest(session_id=turn.session_id, message=1)
        )
        await server.client.decide(question.id, "denied")
        assert (await server.client.wait(turn.id)).text == "From second."


@shares_server
async def test_a_switch_ends_when_the_prompt_outgrows_its_window(server):
    session = (await ask(server, "Hi", agent="growing")).session_id
    await switch(server, session, provider="tiny")
    await server.save("agents/growing.yaml", agent_file("growing", "word " * 3000))

    await ask(server, "Hi", session=session)

    assert server.first.requests[-1].body["model"] == "first-model"
    with refused("FAILED_PRECONDITION", "leaves no room"):
        await switch(server, session, provider="tiny")
    await switch(server, session, provider="first")


@shares_server
async def test_the_agents_own_model_is_compared_on_the_agents_terms(server):
    session = (await ask(server, "Hi", agent="dear")).session_id
    events = [each async for each in compare(server, "first", "second", session_id=session)]
    costs = {each.provider_name: each.cost_usd for each in events if each.finished}
    assert costs["first"] > 100 * costs["second"]
    assert server.first.requests[-1].body["temperature"] == 0.25


@shares_server
async def test_a_summary_keeps_to_its_entrys_length_and_not_the_answers(server):
    session = (await ask(server, "word " * 200, agent="capped")).session_id
    await server.client.sessions.CompactSession(
        sessions_pb2.CompactSessionRequest(session_id=session)
    )
    assert [each.body["max_tokens"] for each in server.first.requests] == [50, 200]


@pytest.mark.slow
async def test_a_switch_and_a_question_to_a_person_outlive_a_crash(tmp_path):
    async with pooled(tmp_path, agents(default={}, desk={"llm": {"provider": "human"}})) as server:
        session = (await ask(reset(server), "word " * 200)).session_id
        await switch(server, session, provider="second")
        await ask(server, "Hi", session=session)
        await server.client.sessions.CompactSession(
            sessions_pb2.CompactSessionRequest(session_id=session)
        )
        turn = await server.client.start("Anyone?", agent="desk")
        question = await open_question(server, turn)

        await server.restart(signal.SIGKILL)

        assert (await ask(server, "Hi", session=session)).text == "From second."
        await server.client.decide(question.id, "answered", "Here.")
        assert (await server.client.wait(turn.id)).text == "Here."
        await server.save(
            "agents/default.yaml",
            agents(default={"allowed_providers": ["third"]})["agents/default.yaml"],
        )
        assert (await ask(server, "Hi", session=session)).text == "From first."
        assert "a switch has lapsed" in server.log


def providers_of(tmp_path, text, **environ):
    (tmp_path / "treadle.yaml").write_text(text)
    spec = load_server_spec(tmp_path / "treadle.yaml", environ, {}, Report())
    return Providers(spec, environ, Path())


def test_a_model_inherits_only_what_was_meant_for_it(tmp_path):
    providers = providers_of(
        tmp_path,
        """
        llm: {provider: openai, model: big, max_context_tokens: 9000, temperature: 0.3, rate_limit: {max_retries: 7}}
        providers:
          - {Name: Cheap, Provider: openai, model: small, price: {input: 1, output: 1}, rate_limit: {min_delay_ms: 5}}
        """,
        OPENAI_API_KEY="k",
    )

    def terms(**llm):
        model = providers.select(LlmSpec(**llm))
        limits = model.spec.rate_limit
        assert (model.settings.temperature, limits.max_retries) == (0.3, 7)
        return model.label, model.window, bool(model.price), limits.min_delay_ms

    assert terms() == terms(provider="openai") == ("openai/big", 9000, False, None)
    assert terms(provider="openai", model="other") == ("openai/other", 32_768, False, None)
    assert terms(provider="cheap") == ("openai/small", 32_768, True, 5)
    assert terms(provider="cheap", model="other") == ("openai/other", 32_768, False, 5)


@pytest.mark.parametrize(
    ("environ", "label", "is_usable"),
    [
        ({}, "local/HuggingFaceTB/SmolLM2-360M-Instruct", None),
        ({"OLLAMA_HOST": "box", "OPENAI_API_KEY": "k"}, "openai/gpt-5.4-mini", True),
        ({"OLLAMA_HOST": "box"}, "ollama/llama3.1:8b", True),
        ({"OLLAMA_HOST": "box", "TREADLE_LLM_MODEL": "m"}, "ollama/m", True),
        ({"TREADLE_LLM_PROVIDER": "vllm", "VLLM_BASE_URL": "http://box/v1"}, "vllm/", False),
    ],
)
def test_the_default_model_follows_the_environment(tmp_path, environ, label, is_usable):
    model = providers_of(tmp_path, "", **environ).check()
    assert model.label == label and is_usable in (None, not model.problem)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("providers: [{name: a}, {name: A}]", 'two entries of the pool are named "a"'),
        ("providers: [{name: fast}]\nactive_provider: fats", 'Did you mean "fast"'),
        ("providers: [{name: a, provider: opnai}]", 'providers "a": unknown provider "opnai"'),
        ("llm: {fallback: [nobody/x]}", 'llm.fallback 1: unknown provider "nobody"'),
        ("llm: {api_key: k}", 'needs "llm.provider"'),
        ("llm: {output_schema: {type: array}}", "type: object"),
    ],
)
def test_a_wrong_pool_stops_the_start(tmp_path, text, phrase):
    with pytest.raises((SpecError, UnknownProvider), match=phrase):
        providers_of(tmp_path, text).check()
