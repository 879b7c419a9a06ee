"""A revision goes live only after its checks have passed."""

import asyncio
import itertools
import signal

import pytest
from deploy_support import (
    PRICED,
    TOOLS,
    answer,
    case,
    deploying,
    events,
    new_name,
    ran,
    reaching,
    saved,
    saying,
    sent,
    settled,
    state,
)
from sharing_support import module_fixture, shares_server
from support import open_store, refused, weave
from workflow_support import line, workflows

from treadle._proto.loom.v1 import agent_pb2, session_pb2, weave_pb2
from treadle._proto.treadle.v1 import deployments_pb2 as pb
from treadle._proto.treadle.v1 import status_pb2, usage_pb2
from treadle.testing import eventually


@module_fixture
async def server(tmp_path_factory):
    async with deploying(tmp_path_factory.mktemp("checks"), env={"WORD": "hush"}) as server:
        yield server


def asked_of(server, prompt):
    return [each for each in server.model.requests if each.system.strip() == prompt]


@shares_server
async def test_under_load_an_edit_that_breaks_a_check_serves_no_turn(server):
    name, answers = new_name(), []
    await settled(server, name, "good one", case())

    async def keep_asking():
        while True:
            answers.append(await answer(server, name))

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(keep_asking()) for _ in range(6)]
        failed = await settled(server, name, "bad", case())
        error = (await server.agents())[name].error
        await settled(server, name, "good two", case())
        await eventually(lambda: "good two" in answers)
        for caller in callers:
            caller.cancel()

    assert set(answers) == {"good one", "good two"}
    assert error == failed.note == 'The check "greets" failed: the answer does not contain "good".'
    assert [(each.passed, each.answer) for each in failed.checks] == [(False, "bad")]
    assert await events(server, name) == [
        "checking",
        "live",
        "checking",
        "failed",
        "checking",
        "live",
    ]
    assert (await server.agents())[name].error == ""


@shares_server
async def test_calls_wait_for_the_first_revision_up_to_their_deadline(server):
    name, held = new_name(), server.parrot.hold("good first")
    await saved(server, name, "good first", case())
    waiting = asyncio.gather(
        answer(server, name),
        server.client.loom.CreateSession(session_pb2.CreateSessionRequest(agent_id=name)),
    )

    with refused("DEADLINE_EXCEEDED"):
        await server.client.loom.Weave(
            weave_pb2.WeaveRequest(query="x", agent_id=name), timeout=0.3
        )
    assert [each.texts for each in asked_of(server, "good first")] == [["check"]]
    held.set()
    assert (await waiting)[0] == "good first"


@shares_server
async def test_calls_that_waited_are_told_if_the_first_revision_fails(server):
    name, held = new_name(), server.parrot.hold("bad first")
    await saved(server, name, "bad first", case())
    waiting = weave(server, "hello", agent_id=name)
    held.set()

    with refused("FAILED_PRECONDITION", 'The check "greets" failed'):
        await waiting
    assert (await server.agents())[name].status == "error"


@shares_server
async def test_a_superseded_candidate_never_goes_live(server):
    name, held = new_name(), server.parrot.hold("good but late")
    await settled(server, name, "good old", case())
    await saved(server, name, "good but late", case())
    await eventually(lambda: asked_of(server, "good but late"))
    await settled(server, name, "bad and newer", case())
    held.set()

    assert await answer(server, name) == "good old"
    assert (await events(server, name))[2:] == ["checking", "superseded", "checking", "failed"]


@shares_server
async def test_a_candidate_waits_while_its_file_is_broken(server):
    name, held = new_name(), server.parrot.hold("good held")
    await settled(server, name, "good old", case())
    await saved(server, name, "good held", case())
    await server.save(f"agents/{name}.yaml", f"metadata:\n  name: {name}\nspec: [")
    held.set()
    await reaching(server, name, lambda found: found.checks)

    assert await answer(server, name) == "good old"
    await settled(server, name, "good held", case())
    assert await answer(server, name) == "good held"


@shares_server
@pytest.mark.parametrize("status", [503, 429, 401])
async def test_an_outage_is_no_verdict(server, status):
    name, prompt = new_name(), f"good {status}"
    await settled(server, name, "good old", case())
    server.parrot.failing[prompt] = status
    await saved(server, name, prompt, case())
    waiting = await reaching(server, name, lambda found: found.note)

    assert (waiting.stage, list(waiting.checks)) == ("checking", [])
    assert "The checks wait" in waiting.note and not (await server.agents())[name].error
    del server.parrot.failing[prompt]
    await reaching(server, name, lambda found: found.live == waiting.candidate)


@shares_server
async def test_no_tool_with_side_effects_runs_and_nobody_is_asked(server):
    name, tools = new_name(), TOOLS | {"builtin": ["contact_human"]}
    stubs = [
        {"tool": "refund", "result": "first"},
        {"tool": "refund", "arguments": {"order": 9}, "error": "too old"},
        {"tool": "refund", "result": {"paid": True}},
    ]
    checks = [
        case("read-only runs", "call lookup 1", expect={"contains": "real order 1"}),
        case("unstubbed", "call refund 2", expect={"contains": "not_run", "calls": "refund"}),
        case("needs approval", "call audit", expect={"contains": "not_run"}),
        case("first", "call refund 3", tool_results=stubs, expect={"contains": "first"}),
        case("by arguments", "call refund 9", tool_results=stubs, expect={"contains": "too old"}),
        case(
            "the last repeats",
            ["call refund 3", "call refund 4", "call refund 5"],
            tool_results=stubs,
            expect={
                "contains": '{"paid": true}',
                "calls": [{"tool": "refund", "arguments": {"order": 4}}],
                "never_calls": ["lookup", {"tool": "refund", "arguments": {"order": 9}}],
            },
        ),
    ]
    done = await settled(server, name, "shop", *checks, tools=tools)

    assert (done.note, done.stage, len(done.checks)) == ("", "", 6)
    assert ran(server) == []
    assert await server.client.list_approvals() == []


@shares_server
async def test_each_expectation_can_fail_and_says_why(server):
    shape = {"type": "object", "required": ["city"]}
    unmet = {
        'the answer does not contain "${WORD}"': {"contains": ["TOWN", "${WORD}"]},
        'an answer contains "OSLO"': {"not_contains": "OSLO"},
        'the answer does not match "^Oslo"': {"matches": "^Oslo"},
        "the answer does not fit json_schema: at $, 'city' is a required property": {
            "json_schema": shape
        },
        "it did not call lookup": {"calls": "lookup"},
        "and max_cost is $1e-06": {"max_cost": 0.000001},
        "the judge says: As I read it.": {"judge": "Bergen is named."},
    }
    met = {
        "matches": "O.lo",
        "json_schema": {"type": "object"},
        "max_cost": 9,
        "judge": "Oslo is named.",
    }
    checks = [case(str(n), expect=each) for n, each in enumerate([*unmet.values(), met])]
    name = new_name()
    done = await settled(server, name, '{"town": "Oslo"}', *checks, tools=TOOLS, llm=PRICED)

    assert [each.passed for each in done.checks] == [False] * len(unmet) + [True]
    for result, why in zip(done.checks, unmet, strict=False):
        assert len(result.failures) == 1 and result.failures[0].endswith(why)
    assert "hush" not in str(done) + server.log


@shares_server
async def test_a_call_that_policy_denies_still_counts_as_tried(server):
    tools = TOOLS | {"permissions": {"disabled_tools": ["refund"]}}
    check = case(text="call refund 1", expect={"never_calls": "refund"})
    done = await settled(server, new_name(), "shop", check, tools=tools)

    assert done.checks[0].failures == ["it called refund"]


@shares_server
async def test_repeats_pass_by_their_rate_and_a_reload_tries_again(server):
    name, turns = new_name(), itertools.cycle(["good", "good", "bad", "good"])
    server.model.will(*[lambda _: next(turns)] * 8)
    done = await settled(server, name, "x", case("lenient", repeat=4, pass_rate=0.75))
    assert (done.stage, done.checks[0].passed_runs) == ("", 3)

    done = await settled(server, name, "good", case("strict", repeat=4))
    assert done.note.startswith('The check "strict" failed in 1 of 4 runs')
    request = agent_pb2.ReloadAgentRequest(agent_id=name, reload_from_file=True)
    await server.client.loom.ReloadAgent(request)
    await reaching(server, name, lambda found: found.live == done.candidate)


@shares_server
async def test_a_workflow_has_checks_and_its_members_run_no_tool(server):
    member, name = new_name(), new_name()
    await settled(server, member, "shop", tools=TOOLS)
    check = case(text="call refund 6", tool_results=[{"tool": "refund", "result": "good"}])
    check["expect"]["calls"] = "refund"
    ((path, text),) = workflows(**{name: line(member) | {"checks": [check]}}).items()
    await server.save(path, text)

    done = await reaching(server, name, lambda found: found.stage != "checking")
    assert (done.note, bool(done.live), ran(server)) == ("", True, [])


@shares_server
async def test_a_workflow_waits_for_its_member_and_is_checked_again_when_that_changes(server):
    member, name = new_name(), new_name()
    ((path, text),) = workflows(**{name: line(member) | {"checks": [case()]}}).items()
    server.write(path, text)
    await eventually(lambda: f"agent={name}" in server.log.partition("checks wait")[2])

    await settled(server, member, "bad")
    await reaching(server, name, lambda found: found.stage == "failed")
    await settled(server, member, "good")
    await reaching(server, name, lambda found: found.live)
    await settled(server, member, "bad again")
    assert "serves, but fails now" in (await reaching(server, name, lambda found: found.note)).note


@shares_server
async def test_a_judge_that_talks_nonsense_fails_the_check_for_good(server):
    name = new_name()
    failed = await settled(server, name, "good", case(expect={"judge": "Garble it."}))
    await settled(server, new_name(), "good neighbour", case())

    assert "the judge gave no verdict" in failed.note and await state(server, name) == failed
    assert sum("Garble" in each.system for each in server.model.requests) == 3


@shares_server
async def test_a_model_that_hangs_holds_up_no_other_agents_checks(server):
    held = server.parrot.hold("good but stuck")
    await saved(server, new_name(), "good but stuck", case(repeat=100))

    assert (await settled(server, new_name(), "good", case())).live
    server.parrot.failing["good but stuck"] = 400
    held.set()


@shares_server
async def test_calls_do_not_wait_for_checks_that_lack_a_key(server):
    name = new_name()
    await saved(server, name, "good", case(), llm={"provider": "anthropic"})

    with refused("FAILED_PRECONDITION", "cannot run its checks", "ANTHROPIC_API_KEY"):
        await weave(server, "hello", agent_id=name)


@shares_server
async def test_checks_leave_their_cost_and_no_session(server):
    await settled(server, new_name(), "good", case(), llm=PRICED)

    def sessions():
        with open_store(server) as store:
            return store.execute(
                "SELECT 1 FROM sessions WHERE owner IN ('', '(trials)')"
            ).fetchall()

    await eventually(lambda: not sessions())
    request = usage_pb2.GetUsageRequest(all_users=True, by=["user"])
    assert "(trials)" in str(await server.client.usage.GetUsage(request))
    with refused("INVALID_ARGUMENT"):
        await weave(server, "hello", user="(trials)")


@shares_server
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"checks": [case(expect={})]}, '"checks.expect" is empty. Give one of: contains'),
        ({"checks": [case(expect={"contians": "x"})]}, 'Did you mean "contains"?'),
        ({"checks": [case(expect={"contains": ["a", " "]})]}, "has an empty item"),
        ({"checks": [case(expect={"matches": "("})]}, "has no regular expression as item 1"),
        ({"checks": [case(expect={"json_schema": {"type": "thing"}})]}, "is no JSON Schema"),
        ({"checks": [case(), case()]}, 'two checks are called "greets"'),
        ({"checks": [case(input=[])]}, 'has no message in "input"'),
        ({"checks": [case(pass_rate=0.5)]}, 'needs a "repeat"'),
        (
            {"checks": [case(expect={"never_calls": "refnd"})], "tools": TOOLS},
            'Did you mean "refund"',
        ),
        ({"rollout": {"share": 10}}, "less than or equal to 1"),
        ({"rollout": {"share": 1, "max_cost_ratio": 2}}, 'needs a "share" below 1'),
    ],
)
async def test_a_bad_key_is_named_with_its_line(server, spec, message):
    checks = spec.get("checks", ())
    text = saying("x", "good", *checks, **{k: v for k, v in spec.items() if k != "checks"})
    plan = await server.client.deployments.PlanAgent(pb.PlanAgentRequest(files=sent("x", text)))

    problem = " ".join([*plan.errors, *plan.warnings])
    assert problem.startswith("agents/x.yaml:") and message in problem


@pytest.mark.slow
async def test_a_restart_pays_again_only_for_another_model(tmp_path):
    async with deploying(tmp_path) as server:
        await settled(server, "sound", "good", case())
        await settled(server, "broken", "good", case())
        await settled(server, "broken", "bad", case())
        held = server.parrot.hold("good sent")
        files = sent("remote", saying("remote", "good sent", case()))
        await server.client.deployments.ApplyAgent(pb.ApplyAgentRequest(files=files))
        await eventually(lambda: asked_of(server, "good sent"))
        await server.restart(signal.SIGKILL)
        server.model.requests[:] = asked_of(server, "good sent")
        held.set()

        assert await answer(server, "remote") == "good sent"
        assert (await state(server, "broken")).stage == "failed"
        assert len(asked_of(server, "good sent")) == len(server.model.requests)

        server.env["TREADLE_LLM_OPENAI_MODEL"] = "another"
        server.model.otherwise = "worse"
        await server.restart()
        doubted = await reaching(server, "sound", lambda found: found.note)
        status = await server.client.status.GetStatus(status_pb2.GetStatusRequest())
        assert "serves, but fails now" in doubted.note and doubted.live
        assert any(
            each.kind == "deployment" and each.subject == "sound" for each in status.problems
        )
