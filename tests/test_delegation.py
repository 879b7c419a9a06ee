import asyncio
import json

import pytest
from cli_support import Treadle
from delegation_support import (
    PRICED,
    SHOP,
    TOOLS,
    agent,
    costing,
    manage,
    outcome,
    results,
    role,
    task,
)
from sharing_support import module_fixture, serving, shares_server
from support import agent_file, journal, refused, weave
from workflow_support import Cast, line, workflows

from treadle._proto.loom.v1 import agent_pb2, trace_pb2
from treadle._proto.treadle.v1 import usage_pb2
from treadle.client import CallError
from treadle.testing import Failure, Reply, call, eventually

SKILL = """
apiVersion: loom/v1
kind: Skill
metadata: {name: filing}
prompt: {instructions: File it.}
tools: {required_tools: [file_write]}
"""
ALLOWED = ["lookup", "task", "manage_skills", "tool_search"]
FILES = {
    "tools/shop.py": SHOP,
    "skills/filing.yaml": SKILL,
    **agent("lead", delegates=["clerk", "middle", "flow", "ghost"]),
    **agent(
        "clerk",
        description="Knows the orders.",
        tools=TOOLS,
        llm=PRICED | {"provider": "openai", "model": "small"},
    ),
    **agent(
        "middle",
        delegates=["clerk", "flow"],
        tools=TOOLS | {"builtin": ["tool_search"]},
        skills={"bindings": [{"name": "filing"}]},
    ),
    **agent(
        "strict",
        delegates=[
            {"agent": "middle", "tools": ALLOWED},
            {"agent": "clerk", "max_turns": 1, "timeout_seconds": 1},
        ],
        tools={"contracts": {"*": {"timeout": 0.01}}},
    ),
    **agent(
        "sloppy",
        delegates=[{"agent": "clerk", "tools": ["lookpu"]}, {"agent": "flow", "max_turns": 2}],
    ),
    **agent("deep", delegates=["deep"]),
    **agent("thrifty", delegates=["clerk"], budget={"turn": {"dollars": 3}}),
    **agent(
        "chair",
        delegates=["clerk"],
        tools=TOOLS,
        ephemeral_agents=[
            role(
                "judge",
                trigger={"type": "CONSENSUS_NOT_REACHED", "threshold": 0.67},
                template={
                    "tools": ["refund"],
                    "llm": PRICED | {"provider": "openai", "model": "wise"},
                },
                max_spawns=2,
            ),
            role("expert", template={"tools": ["lookup"]}, cost_limit_usd=3),
            role("scribe", trigger={"type": "always"}, template={"config": {"max_turns": 1}}),
        ],
    ),
    **workflows(flow=line("clerk")),
}
pytestmark = shares_server


@module_fixture
async def shared(tmp_path_factory):
    async with serving(tmp_path_factory.mktemp("delegation"), FILES) as both:
        yield both


@pytest.fixture
def server(shared):
    server, model = shared
    server.cast = Cast(model)
    return server


def requests(server, name):
    return [request for who, request in server.cast.asked if who == name]


def description(request, tool):
    described = {each["function"]["name"]: each["function"] for each in request.body["tools"]}
    return described[tool]["description"]


async def approval_on(server, turn):
    async def shown():
        return (await server.client.get_turn(turn.id)).approvals

    return (await eventually(shown))[0]


async def test_tasks_run_at_once_each_in_a_fresh_context_on_its_own_model(server):
    both = asyncio.Barrier(2)

    async def together(request):
        await both.wait()
        return f"did {request.texts}"

    server.cast.will("clerk", together, together)
    told = await outcome(server, "lead", task("clerk", "A"), task("clerk", "B"))

    assert sorted(told.splitlines()) == ["did ['A']", "did ['B']"]
    assert {each.body["model"] for each in requests(server, "clerk")} == {"small"}
    first = requests(server, "lead")[0]
    assert "- clerk: Knows the orders.\n- middle" in description(first, "task")
    assert "manage_ephemeral_agents" not in first.tools
    assert "task" not in requests(server, "clerk")[0].tools


async def test_only_delegates_can_be_reached_and_a_missing_one_shows_until_it_is_saved(server):
    assert "clerk(Do it.)" in await outcome(server, "lead", task("flow"))
    assert 'cannot reach "deep"' in await outcome(server, "lead", task("deep"))
    assert "invalid_arguments" in await outcome(server, "lead", task("clerk", " "))
    assert 'There is no agent "ghost"' in await outcome(server, "lead", task("ghost"))
    assert 'The delegate "ghost"' in (await server.agents())["lead"].metadata["degraded"]

    await server.save(
        "agents/ghost.yaml", agent_file("ghost", "ghost", rom="none", description="Haunts.")
    )

    assert await outcome(server, "lead", task("ghost")) == "ghost(Do it.)"
    assert "- ghost: Haunts." in description(requests(server, "lead")[-1], "task")
    assert "ghost" not in str((await server.agents())["lead"])


async def test_terms_that_cannot_apply_show_in_the_status(server):
    agents = await server.agents()

    assert agents["sloppy"].metadata["degraded"].splitlines() == [
        'The delegate "clerk" has no tool "lookpu". Did you mean "lookup"?',
        '"max_turns" has no effect on the workflow "flow". Set it in its members.',
    ]
    assert "degraded" not in agents["strict"].metadata


async def test_a_tool_list_holds_against_calls_skills_search_and_handing_on(server):
    load = call("manage_skills", {"action": "load", "name": "filing"})
    tries = call("refund"), call("file_write"), call("tool_search", {"query": "refund pay back"})
    handing_on = Reply(calls=[task("clerk"), task("flow")])
    server.cast.will("middle", load, handing_on, Reply(calls=tries), results)

    told = await outcome(server, "strict", task("middle"))

    assert 'no "refund"' in told and 'no "file_write"' in told and "Pay back" not in told
    assert "File it." in str(requests(server, "middle")[-1].texts)
    offered = [set(each.tools) - {"recall", "query_tool_result"} for _, each in server.cast.asked]
    assert offered[1:-1] == [set(ALLOWED)] * 2 + [{"lookup"}] * 2 + [set(ALLOWED)] * 2


async def test_a_cap_and_a_failure_are_errors(server):
    server.cast.will("clerk", call("lookup"), "Half done.", Failure(400), Reply(calls=[]), " ")
    capped = await outcome(server, "strict", task("clerk"), session="capped")

    assert capped.startswith("Error: task_unfinished") and capped.endswith("Half done.")
    stored = [each for each in await journal(server, "capped") if each["kind"] == "tool_result"]
    assert [each["outcome"] for each in stored] == ["error"]
    assert (await outcome(server, "lead", task("clerk"))).startswith("Error: task_failed")
    assert "was empty" in await outcome(server, "lead", task("clerk"))


@pytest.mark.slow
async def test_a_timeout_ends_a_child_that_works_and_not_one_that_waits_for_a_person(server):
    server.cast.will("strict", task("clerk"))
    server.cast.will("clerk", call("refund"), Reply("Slow.", hold=asyncio.Event()), "Paid.")
    waiting = await server.client.start("Go.", agent="strict")
    approval = await approval_on(server, waiting)

    assert "the step's timeout_seconds of 1" in await outcome(server, "strict", task("clerk"))

    await server.client.decide(approval.id, "approved")
    assert "Paid." in (await server.client.wait(waiting.id)).text


async def test_depth_is_limited(server):
    server.cast.will("deep", *[task("deep")] * 5, *[results] * 5)

    assert "4 deep already" in (await server.client.ask("Go.", agent="deep")).text


async def test_a_cancel_reaches_the_grandchild_and_its_cost_comes_up(server):
    server.cast.will("lead", costing(1, task("middle")))
    server.cast.will("middle", costing(2, task("clerk")))
    server.cast.will("clerk", costing(4, call("refund")))
    turn = await server.client.start("Go.", agent="lead")
    approval = await approval_on(server, turn)

    ended = await server.client.cancel(turn.id)

    assert (ended.state, ended.cost_usd) == ("cancelled", pytest.approx(7))
    assert (await server.client.get_turn(approval.turn_id)).state == "cancelled"
    with pytest.raises(CallError, match="is closed"):
        await server.client.decide(approval.id, "approved")


async def test_cost_counts_once_and_the_trace_shows_the_step_under_its_call(server):
    server.cast.will("lead", costing(1, task("clerk")), costing(2))
    server.cast.will("clerk", costing(4, text="Shipped."))
    metadata = [("x-user-id", "payer")]
    await weave(server, "Go.", agent_id="lead", session_id="paid", user="payer")

    async def trace(name):
        request = trace_pb2.GetTraceRequest(trace_id=name)
        return await server.client.loom.GetTrace(request, metadata=metadata)

    parent = await trace("paid")
    usage = await server.client.usage.GetUsage(usage_pb2.GetUsageRequest(), metadata=metadata)
    assert parent.total_cost.total_cost_usd == usage.total.cost_usd == pytest.approx(7)
    (tool,) = (span for span in parent.spans if span.name == "execute_tool task")
    (step,) = (span for span in parent.spans if span.parent_id == tool.id)
    assert step.attributes["treadle.answer"] == "Shipped."
    assert "treadle.cost_usd" not in tool.attributes
    child = await trace(step.attributes["treadle.step.turn"])
    assert child.root_span.attributes["treadle.traceparent"] == f"00-{parent.id}-{step.id}-01"
    with refused("NOT_FOUND"):
        await server.client.loom.GetTrace(trace_pb2.GetTraceRequest(trace_id=child.id))


async def test_the_parents_turn_budget_stops_the_child(server):
    server.cast.will("thrifty", costing(1, task("clerk")))
    server.cast.will("clerk", costing(2, call("lookup")))

    with pytest.raises(CallError, match="budget of \\$3"):
        await server.client.ask("Go.", agent="thrifty")
    assert server.cast.order == ["thrifty", "clerk"]


async def test_a_spawned_agent_remembers_until_it_is_despawned(server):
    def chair(*calls, session="board"):
        return outcome(server, "chair", *calls, session=session)

    spawned = json.loads(await chair(manage("spawn", agent_id="clerk", initial_message="One")))
    assert spawned == {"sub_agent_id": "clerk#1", "agent_id": "clerk", "answer": "clerk(One)"}
    await chair(task("clerk#1", "Two"))
    assert requests(server, "clerk")[-1].texts == ["One", "clerk(One)", "Two"]
    assert "clerk#1" in await chair(manage("list"))
    assert "unknown_agent" in await chair(task("clerk#1"), session="other")

    await chair(manage("despawn", sub_agent_id="clerk#1", reason="Done."))

    assert (await chair(task("clerk#1"))).startswith("Error: despawned")
    for arguments, phrase in [
        ({"agent_id": "lead"}, "cannot reach"),
        ({"agent_id": "clerk", "preset": "x"}, "no presets"),
        ({"agent_id": "clerk", "auto_subscribe": ["news"]}, "hears no topics"),
    ]:
        assert phrase in await chair(manage("spawn", **arguments))
    assert json.loads(await chair(manage("list"))) == {"spawned": []}


async def test_a_role_has_its_template_under_its_parents_rules(server):
    server.cast.will("chair", manage("spawn", agent_id="judge", initial_message="Rule."), results)
    server.cast.will("judge", call("lookup"), call("refund"), results)
    turn = await server.client.start("Go.", agent="chair")

    await server.client.decide((await approval_on(server, turn)).id, "denied")

    assert "a person refused" in (await server.client.wait(turn.id)).text
    last = requests(server, "judge")[-1]
    assert last.body["model"] == "wise" and "chair" not in last.system
    assert 'no "lookup"' in str(last.texts) and "task" not in last.tools
    told = description(requests(server, "chair")[0], "manage_ephemeral_agents")
    assert "do not agree (agreement below 67%). At most 2" in told
    assert "is a role" in await outcome(server, "chair", task("judge"))


async def test_a_role_that_is_always_there_is_spawned_by_its_first_task(server):
    await outcome(server, "chair", task("scribe", "A"), task("scribe", "B"))

    assert len(requests(server, "scribe")[-1].texts) == 3
    server.cast.will("scribe", call("lookup"))
    assert "task_unfinished" in await outcome(server, "chair", task("scribe"))


async def test_racing_spawns_keep_to_the_limit_of_their_session(server):
    spawns = [manage("spawn", agent_id="judge", reason=str(n)) for n in range(5)]

    told = await outcome(server, "chair", *spawns, session="race")

    assert told.count("spawn_limit") == 3 and told.count("sub_agent_id") == 2
    await outcome(server, "chair", manage("despawn", sub_agent_id="judge#1"), session="race")
    assert "task to: judge#2." in await outcome(server, "chair", spawns[0], session="race")
    assert "judge#1" in await outcome(server, "chair", spawns[0])


async def test_a_roles_cost_limit_stops_those_who_run_and_is_shared(server):
    server.cast.will("expert", costing(2), costing(1, call("lookup")))
    spawns = [manage("spawn", agent_id="expert", initial_message=each) for each in "ABC"]

    told = await outcome(server, "chair", *spawns, session="dear")

    assert told.count("cost_limit:") == 2 and told.count('"answer"') == 1
    assert "may spend $3" in await outcome(server, "chair", task("expert#1"), session="dear")
    assert len(requests(server, "expert")) == 2


async def test_templates_are_checked_at_load_and_come_back_as_they_were_sent(server):
    def create(*policies):
        config = agent_pb2.AgentConfig(
            name="sent", tools={"builtin": ["contact_human"]}, ephemeral_agents=policies
        )
        request = agent_pb2.CreateAgentRequest(config=config)
        return config, server.client.loom.CreateAgentFromConfig(request)

    for template, phrase in [
        ({"tools": {"builtin": ["http_request"]}}, 'has no "http_request"'),
        ({"tools": {"builtin": ["manage_ephemeral_agents"]}}, "cannot spawn"),
        ({"llm": {"provider": "nobody"}}, "unknown provider"),
    ]:
        with refused("INVALID_ARGUMENT", phrase):
            await create({"role": "r", "template": template})[1]
    with refused("INVALID_ARGUMENT", "a role already"):
        await create({"role": "r"}, {"role": "r"})[1]
    template = {
        "name": "j",
        "system_prompt": "Judge.",
        "llm": {"provider": "openai", "model": "m", "temperature": 0.3},
        "tools": {"builtin": ["contact_human"]},
        "behavior": {"max_turns": 2, "allow_code_execution": True},
        "memory": {"max_history": 3},
    }
    trigger = {"type": "CONFIDENCE_BELOW", "threshold": 0.67, "condition": "it matters"}
    config, creating = create(
        {"role": "r", "trigger": trigger, "template": template, "cost_limit_usd": 0.1}
    )
    made = await creating

    got = await server.client.loom.GetAgent(agent_pb2.GetAgentRequest(agent_id=made.id))
    assert got.config == config


@pytest.mark.slow
async def test_the_command_line_shows_steps_and_a_runs_answer(server):
    server.cast.will("clerk", "Shipped.")
    turn = await server.client.ask("Go.", agent="flow")
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address})

    waterfall = (await treadle("trace", turn.id)).out
    markdown = (await treadle("sessions", "export", turn.session_id, "--format", "markdown")).out

    assert "completed, by clerk" in waterfall and "out       Shipped." in waterfall
    assert "by `clerk`: completed" in markdown and markdown.endswith("UTC\n\nShipped.\n")
