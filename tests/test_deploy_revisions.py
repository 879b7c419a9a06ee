"""History, diffs, rollbacks, applying and canaries."""

import asyncio
import signal

import pytest
from deploy_support import (
    PRICED,
    SHOP,
    TOOLS,
    answer,
    case,
    deploying,
    events,
    new_name,
    reaching,
    saying,
    sent,
    settled,
    state,
)
from hypothesis import given
from hypothesis import strategies as st
from sharing_support import module_fixture, shares_server
from support import refused

from treadle import CallError
from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle._proto.treadle.v1 import status_pb2
from treadle.core.agents import RevisionEvent
from treadle.registry.history import previous
from treadle.runtime.releasing.traffic import Traffic, decide
from treadle.spec.rollout import RolloutSpec
from treadle.testing import eventually


@module_fixture
async def server(tmp_path_factory):
    async with deploying(tmp_path_factory.mktemp("revisions"), env={"WORD": "hush"}) as server:
        yield server


async def roll_back(server, name, revision=""):
    request = pb.RollBackAgentRequest(agent=name, revision=revision)
    return (await server.client.deployments.RollBackAgent(request)).deployment


async def diff(server, name, **fields):
    request = pb.DiffRevisionsRequest(agent=name, **fields)
    return (await server.client.deployments.DiffRevisions(request)).diff


async def status_of(server, name):
    status = await server.client.status.GetStatus(status_pb2.GetStatusRequest())
    return " ".join(each.message for each in status.problems if each.subject == name)


async def answers(server, name, sessions):
    return await asyncio.gather(*(answer(server, name, session=f"{name}-{n}") for n in sessions))


@shares_server
async def test_rollbacks_walk_back_and_hold_until_the_file_changes(server):
    name = new_name()
    one, _, three = [await settled(server, name, words) for words in ("one", "two", "three")]

    await roll_back(server, name)
    assert await answer(server, name) == "two"
    assert (await roll_back(server, name)).live == one.live
    with refused("FAILED_PRECONDITION", "has no earlier revision"):
        await roll_back(server, name)
    await settled(server, new_name(), "a neighbour")
    assert await answer(server, name) == "one"
    assert "Disk and live differ" in await status_of(server, name)

    await roll_back(server, name, three.live[:8])
    assert (await answer(server, name), await status_of(server, name)) == ("three", "")
    await roll_back(server, name)
    await settled(server, name, "four")
    assert await answer(server, name) == "four"


@shares_server
async def test_a_rollback_leads_only_to_what_was_live(server):
    name = new_name()
    await settled(server, name, "good", case())
    failed = await settled(server, name, "bad", case())

    with refused("FAILED_PRECONDITION", "was never live"):
        await roll_back(server, name, failed.candidate)
    with refused("NOT_FOUND", "has no revision"):
        await roll_back(server, name, "0123456789")
    with refused("INVALID_ARGUMENT", "at least 6 digits"):
        await roll_back(server, name, failed.live[:3])


@shares_server
async def test_a_diff_shows_lines_and_new_tools_and_expands_nothing(server):
    name = new_name()
    first = await settled(server, name, "one")
    await settled(server, name, "two ${WORD}", tools=TOOLS)

    found = await diff(server, name)
    assert [(each.path, each.change) for each in found.files] == [
        (f"agents/{name}.yaml", "changed"),
        ("tools/shop.py", "added"),
    ]
    assert "-  system_prompt: one\n+  system_prompt: two ${WORD}" in found.files[0].diff
    assert any("refund" in each for each in found.widenings) and "hush" not in str(found)
    assert not (await diff(server, name, to_revision=first.live)).widenings


@shares_server
async def test_applied_files_go_through_checks_and_bring_no_code(server):
    name, apply = new_name(), server.client.deployments.ApplyAgent
    text = saying(name, "", case(), system_prompt_file="prompts/p.md", tools=TOOLS)
    files = {"prompts/p.md": "good sent", "tools/shop.py": SHOP}
    await apply(pb.ApplyAgentRequest(files=sent(name, text, **files)))
    assert await answer(server, name) == "good sent"

    await apply(pb.ApplyAgentRequest(files=sent(name, text, **{"prompts/p.md": "bad"})))
    await reaching(server, name, lambda found: found.stage == "failed")
    assert await answer(server, name) == "good sent"
    with refused("INVALID_ARGUMENT", "tools/shop.py", "takes no code by RPC"):
        await apply(pb.ApplyAgentRequest(files=sent(name, text, **files | {"tools/shop.py": "#"})))
    for path in ("../x.md", "/etc/x", ".env", "a//b", "tools/./shop.py"):
        with refused("INVALID_ARGUMENT", "is no path in a project"):
            await apply(pb.ApplyAgentRequest(files=sent(name, text, **{path: "x"})))


@shares_server
async def test_a_canary_takes_its_share_of_sessions_and_keeps_them(server):
    name = new_name()
    await settled(server, name, "old")
    await settled(server, name, "new", rollout={"share": 0.5, "min_turns": 1000})

    first = await answers(server, name, range(40))
    assert 6 <= first.count("new") <= 34 and await answers(server, name, range(40)) == first
    canary = await reaching(
        server, name, lambda s: s.canary.live.turns + s.canary.candidate.turns == 80
    )
    assert canary.canary.candidate.turns == 2 * first.count("new")
    assert (await roll_back(server, name)).stage == "withdrawn"
    assert set(await answers(server, name, range(40))) == {"old"}


@shares_server
async def test_a_sound_canary_is_promoted_after_its_checks_and_its_turns(server):
    name, rollout = new_name(), {"share": 1, "min_turns": 3}
    await settled(server, name, "good old", case(), rollout=rollout)
    canary = await settled(server, name, "good new", case(), rollout=rollout)
    await answers(server, name, range(2))
    await reaching(server, name, lambda found: found.canary.candidate.turns == 2)

    await answer(server, name)
    await reaching(server, name, lambda found: found.live == canary.candidate)
    assert await events(server, name) == ["checking", "live", "checking", "canary", "live"]


@shares_server
async def test_under_load_a_canary_whose_model_starts_failing_is_rolled_back(server):
    name, seen = new_name(), []
    await settled(server, name, "old")
    await settled(
        server, name, "frail", rollout={"share": 0.5, "min_turns": 10, "min_seconds": 600}
    )

    async def keep_asking():
        while True:
            try:
                seen.append(await answer(server, name))
            except CallError as error:
                seen.append(error.cause)

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(keep_asking()) for _ in range(6)]
        await reaching(server, name, lambda found: found.canary.candidate.turns > 10)
        server.parrot.failing["frail"] = 500
        ended = await reaching(server, name, lambda found: found.stage == "withdrawn")
        for caller in callers:
            caller.cancel()

    assert set(seen) == {"old", "frail", "model_passing"}
    assert "turns failed, and max_error_rate is 0.05" in ended.note
    assert ended.note == (await server.agents())[name].error
    assert set(await answers(server, name, range(20))) == {"old"}


@shares_server
@pytest.mark.parametrize("limit", [{"max_cost": 0.0001}, {"max_latency_seconds": 0.0001}])
async def test_a_canary_that_is_dear_or_slow_is_rolled_back(server, limit):
    name = new_name()
    await settled(server, name, "old")
    await settled(server, name, "new", llm=PRICED, rollout={"share": 1, "min_turns": 2, **limit})
    await answers(server, name, range(2))

    ended = await reaching(server, name, lambda found: found.stage != "canary")
    assert ended.stage == "withdrawn" and next(iter(limit)) in ended.note


@shares_server
async def test_an_operator_can_promote_a_canary_and_nothing_else(server):
    name, promote = new_name(), server.client.deployments.PromoteAgent
    await settled(server, name, "good", case())
    await settled(server, name, "bad", case(), rollout={"share": 0.001})
    with refused("FAILED_PRECONDITION", "has no canary"):
        await promote(pb.PromoteAgentRequest(agent=name))

    await settled(server, name, "good new", case(), rollout={"share": 0.001})
    await promote(pb.PromoteAgentRequest(agent=name))
    assert await answer(server, name) == "good new"


@shares_server
async def test_a_rollback_drops_a_failed_candidate_and_no_more(server):
    name = new_name()
    for words in ("good one", "good two", "bad"):
        await settled(server, name, words, case())

    assert (await roll_back(server, name)).candidate == ""
    assert (await answer(server, name), (await server.agents())[name].error) == ("good two", "")


@pytest.mark.slow
@shares_server
@pytest.mark.parametrize("spec", [{}, {"rollout": {"share": 0.5}}])
async def test_a_file_that_was_away_undoes_no_rollback(server, spec):
    name = new_name()
    await settled(server, name, "old")
    await settled(server, name, "new", **spec)
    await roll_back(server, name)
    file = server.root / f"agents/{name}.yaml"
    away = file.rename(server.root / name)

    async def is_listed():
        return [name in await server.agents()]

    await eventually(lambda: is_equal(is_listed(), [False]))
    away.rename(file)
    await eventually(lambda: is_equal(is_listed(), [True]))
    assert set(await answers(server, name, range(10))) == {"old"}


async def is_equal(found, wanted):
    return await found == wanted


@shares_server
@pytest.mark.parametrize(
    "spec",
    [
        {"budget": {"agent_per_day": {"tokens": 1}}},
        {"llm": {"provider": "openai", "model": "dead", "fallback": ["openai/alive"]}},
    ],
)
async def test_neither_a_budget_nor_a_fallback_hides_that_a_canary_fails(server, spec):
    name = new_name()
    await settled(server, name, "old")
    await settled(server, name, "new", rollout={"share": 1, "min_turns": 2}, **spec)
    await asyncio.gather(answer(server, name), answer(server, name), return_exceptions=True)

    ended = await reaching(server, name, lambda found: found.stage != "canary")
    assert "2 of its 2 turns failed" in ended.note


@shares_server
async def test_applying_the_servers_own_file_changes_nothing(server):
    name = new_name()
    before = await settled(server, name, "good", case())
    files = sent(name, saying(name, "good", case()))

    assert (
        await server.client.deployments.ApplyAgent(pb.ApplyAgentRequest(files=files))
    ).deployment == before


@pytest.mark.slow
async def test_rollbacks_and_canaries_outlast_a_crash(tmp_path):
    async with deploying(tmp_path) as server:
        for name in ("back", "canary", "withdrawn"):
            await settled(server, name, "old")
            rollout = {} if name == "back" else {"rollout": {"share": 0.5, "min_turns": 1000}}
            await settled(server, name, "new", **rollout)
        await roll_back(server, "back")
        await roll_back(server, "withdrawn")
        before = await answers(server, "canary", range(20))
        await reaching(
            server, "canary", lambda s: s.canary.live.turns + s.canary.candidate.turns == 20
        )
        await server.restart(signal.SIGKILL)

        assert (await state(server, "canary")).canary.candidate.turns == before.count("new")
        assert await answers(server, "canary", range(20)) == before
        for name in ("back", "withdrawn"):
            assert set(await answers(server, name, range(10))) == {"old"}


@pytest.mark.parametrize(
    ("keys", "new", "live", "action"),
    [
        ({}, Traffic(19, 19, 0, 0, 1), Traffic(99, 0, 0, 0, 1), "wait"),
        ({}, Traffic(20, 1, 0, 0, 1), Traffic(0, 0, 0, 0, 0), "promote"),
        ({}, Traffic(20, 2, 0, 0, 1), Traffic(0, 0, 0, 0, 0), "withdraw"),
        ({}, Traffic(0, 0, 20, 0, 0), Traffic(99, 0, 3, 0, 1), "withdraw"),
        ({}, Traffic(20, 0, 30, 0, 1), Traffic(20, 0, 30, 0, 1), "promote"),
        ({"min_seconds": 61}, Traffic(20, 0, 0, 0, 1), Traffic(0, 0, 0, 0, 0), "wait"),
        ({"max_cost": 1}, Traffic(20, 0, 0, None, 1), Traffic(0, 0, 0, 0, 0), "withdraw"),
        ({"max_cost_ratio": 2}, Traffic(20, 0, 0, 9, 1), Traffic(19, 0, 0, 1, 1), "wait"),
        ({"max_cost_ratio": 2}, Traffic(20, 0, 0, 2, 1), Traffic(20, 0, 0, 1, 1), "promote"),
        ({"max_cost_ratio": 2}, Traffic(20, 0, 0, 3, 1), Traffic(20, 0, 0, 1, 1), "withdraw"),
        ({"max_cost_ratio": 2}, Traffic(20, 0, 0, 3, 1), Traffic(20, 20, 0, 0, 0), "promote"),
        ({"max_latency_ratio": 2}, Traffic(20, 0, 0, 0, 3), Traffic(20, 0, 0, 0, 1), "withdraw"),
    ],
)
def test_what_traffic_decides(keys, new, live, action):
    assert decide(RolloutSpec(**keys), new, live, 60).action == action


@given(st.lists(st.sampled_from("abcde"), min_size=1, max_size=12))
def test_rolling_back_again_and_again_visits_each_revision_once(deployed):
    log, visited = [RevisionEvent("", each, "live", 0) for each in deployed], [deployed[-1]]
    while earlier := previous(log, visited[-1]):
        visited.append(earlier)
        log.append(RevisionEvent("", earlier, "restored", 0))
    assert visited == list(dict.fromkeys(reversed(deployed)))
