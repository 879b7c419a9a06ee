import asyncio
import json
import os
import signal
from collections import Counter

import pytest
from cli_support import Treadle
from sharing_support import module_fixture, serving, shares_server
from support import ROOT, caller, outside_folder, refused
from workflow_support import Cast, execute, members, run_now, start, workflows

from treadle._proto.loom.v1 import workflow_pattern_pb2 as patterns
from treadle._proto.loom.v1 import workflow_pb2
from treadle._proto.treadle.v1 import councils_pb2, runs_pb2
from treadle.spec.limits import Limits
from treadle.spec.problems import Report, SpecError
from treadle.spec.workflow import read_inline
from treadle.testing import Failure, Reply, eventually

TRIO = ["ann", "bob", "cyd"]
PLUGIN = """
from treadle.plugins import RoundPlan

def backwards(number, rounds, members):
    return RoundPlan(f"Backwards {number}.", speakers=members[::-1])

def stranger(number, rounds, members):
    return RoundPlan("Speak.", speakers=("zed",))
"""


def council(*seats, **keys):
    listed = [{"agent_id": each} if isinstance(each, str) else each for each in seats or TRIO]
    return {"type": "council", "topic": "{{input}}", "members": listed, "rounds": 2, **keys}


FILES = {
    **members(*TRIO, "chair", llm={"price": {"input": 1, "output": 1}}),
    **workflows(
        plain=council({"agent_id": "ann", "role": "Doubt {{input}}."}, "bob", "cyd"),
        chaired=council(facilitator_agent_id="chair", synthesis_prompt="Be brief."),
        blinkered=council(
            "ann", {"agent_id": "bob", "sees": "nobody"}, {"agent_id": "cyd", "sees": ["bob"]}
        ),
        formal=council("ann", "bob", protocol="structured-debate", rounds=3),
        delphi=council(protocol="delphi", facilitator_agent_id="chair"),
        stable=council("ann", "bob", rounds=5, convergence={"method": "position_stability"}),
        judged=council("ann", "bob", rounds=4, convergence={"method": "judge"}),
        refereed=council(
            "ann", "bob", rounds=4, convergence={"method": "judge", "judge_agent_id": "chair"}
        ),
        mixed=council({"name": "Pat", "person": True}, "ann"),
        hasty=council({"name": "Pat", "person": True, "timeout_seconds": 1}, "ann", rounds=1),
        backwards=council(protocol="backwards", rounds=1),
        stranger=council(protocol="stranger"),
        branching={
            "type": "conditional",
            "condition_agent_id": "chair",
            "condition_prompt": "Which?",
            "branches": {"talk": council("ann", "bob", rounds=1)},
        },
        debate={
            "type": "debate",
            "topic": "{{input}}",
            "agent_ids": ["ann", "bob"],
            "rounds": 3,
            "moderator_agent_id": "chair",
        },
        strict={
            "type": "swarm",
            "question": "Which?",
            "agent_ids": ["ann"],
            "retry_policy": {"on_exhausted": "fail"},
        },
        swarm={"type": "swarm", "question": "{{input}}", "agent_ids": TRIO, "share_votes": True},
    ),
}


def plugged_in(site):
    (site / "orders.py").write_text(PLUGIN)
    (info := site / "orders-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: orders\nVersion: 1.0\n")
    points = "backwards = orders:backwards\nstranger = orders:stranger\n"
    (info / "entry_points.txt").write_text(f"[treadle.council_protocols]\n{points}")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


pytestmark = shares_server


@module_fixture
async def shared(tmp_path_factory):
    env = plugged_in(tmp_path_factory.mktemp("site"))
    async with serving(tmp_path_factory.mktemp("councils"), FILES, env) as both:
        yield both


def casting(server, model):
    """Unless told otherwise, a member's second statement is "ann-2"."""

    async def speak(request):
        name = request.system.split()[0]
        if not cast.lines[name]:
            cast.will(name, f"{name}-{len(cast.prompts(name)) + 1}")
        return await cast(request)

    cast = server.cast = Cast(model)
    model.otherwise = speak
    return server


@pytest.fixture
def server(shared):
    return casting(*shared)


def held(text="Late."):
    return Reply(text, hold=asyncio.Event())


def asked(server, name, times=1):
    return eventually(lambda: len(server.cast.prompts(name)) >= times)


async def interject(server, run, text, user="", **fields):
    request = councils_pb2.InterjectRequest(id=run.id, text=text, **fields)
    return (await server.client.councils.Interject(request, metadata=caller(user))).number


async def finished(server, run):
    ended = await server.client.wait(run.turn.id)
    assert not ended.error, ended.error
    return await run_now(server, run)


def position(text, confidence=90):
    return f"**POSITION:** {text}\nARGUMENTS:\n- One\n- Two\nCONFIDENCE: {confidence}"


def vote(choice, confidence=0.8, more=""):
    return f"VOTE: {choice}\nCONFIDENCE: {confidence}\nREASONING: For {choice}.\n{more}"


def swarm(server, *replies, **keys):
    """Runs one inline, with a voter for each reply."""
    agents = [TRIO[at % 3] for at in range(len(replies))]
    for agent, reply in zip(agents, replies, strict=True):
        server.cast.will(agent, *(reply if isinstance(reply, list) else [reply]))
    inline = patterns.SwarmPattern(question="Which?", agent_ids=agents, **keys)
    return execute(server, pattern=patterns.WorkflowPattern(swarm=inline))


async def test_members_speak_in_turn_and_a_facilitator_sums_up(server):
    server.cast.will("ann", Reply("{{input}}\nRound 1, cyd:", usage={"prompt_tokens": 700}))
    result = await execute(server, "chaired", input="Tabs?")

    assert server.cast.order == [*TRIO, *TRIO, "chair"] and result.merged_output == "chair-1"
    assert "Round 1, ann:\n> {{input}}\n> Round 1, cyd:" in server.cast.prompts("bob")[0]
    summary = server.cast.prompts("chair")[0]
    assert "Tabs?" in summary and "cyd-2" in summary and summary.endswith("Be brief.")
    assert all(len(request.messages) == 1 for _, request in server.cast.asked)
    usage = [json.loads(text) for key, text in result.metadata.items() if key.startswith("usage.")]
    assert sorted(each["steps"] for each in usage) == [1, 2, 2, 2]
    assert sum(each["cost_usd"] for each in usage) == pytest.approx(result.cost.total_cost_usd)
    assert json.loads(result.metadata["usage.ann"])["input_tokens"] > 700


async def test_a_member_sees_only_whom_it_may_and_waits_for_nobody_else(server):
    server.cast.will("ann", slow := held("ann-1 late"))
    run = await start(server, "blinkered")
    await asked(server, "cyd")
    slow.hold.set()
    await finished(server, run)

    ann, bob, cyd = (server.cast.prompts(name)[1] for name in TRIO)
    assert "bob-1" in ann and "cyd-1" in ann and "bob-2" not in ann
    assert "bob-1" in bob and "ann" not in bob and "cyd" not in bob
    assert "bob-2" in cyd and "ann-" not in cyd


@pytest.mark.slow
async def test_a_structured_debate_opens_rebuts_and_closes(server):
    result = await execute(server, "formal")

    opening, rebuttal, closing = server.cast.prompts("bob")
    assert "opening" in opening and "ann-1" not in opening
    assert "rebuttal" in rebuttal and "ann-2" in rebuttal
    assert "closing" in closing and "ann-3" not in closing
    assert "ann-3" in result.merged_output and "bob-3" in result.merged_output


async def test_delphi_gives_away_no_name_in_words_or_in_order(server):
    texts, records = ["I, ANN, say red.", "Green, unlike bob.", "Blue."], []
    for order in (texts, texts[::-1]):
        for name, text in zip(TRIO, order, strict=True):
            server.cast.will(name, text, "The same.")
        await execute(server, "delphi")
        records.append(server.cast.prompts("chair")[-1])

    assert records[0] == records[1] and "I, [a member], say red." in records[0]
    prompts = " ".join(request.texts[-1] for _, request in server.cast.asked).lower()
    assert not any(name in prompts for name in TRIO)


async def test_stable_positions_end_a_council_without_being_called_a_consensus(server):
    server.cast.will("ann", *map(position, ["Ship it", "Do not ship it", "do not ship it."]))
    server.cast.will("bob", *map(position, ["Wait"] * 3))
    about = (await execute(server, "stable")).metadata

    assert (about["rounds"], about["converged"]) == ("3", "true")
    assert about["consensus_achieved"] == "false"


@pytest.mark.parametrize(("workflow", "judge"), [("judged", "You"), ("refereed", "chair")])
@pytest.mark.slow
async def test_a_judge_that_fails_or_rambles_has_not_ended_it(server, workflow, judge):
    server.cast.will(judge, "Yes, no, converged?", Failure(400), '```json\n{"converged": true}```')
    about = (await execute(server, workflow)).metadata

    assert (about["rounds"], about["converged"]) == ("3", "true")
    assert sorted(about["failed_steps"].split(", ")) == ["round-1/(judge)", "round-2/(judge)"]


async def test_a_failing_member_degrades_a_council_while_a_quorum_remains(server):
    server.cast.will("bob", Failure(400))
    result = await execute(server, "plain", input="it")

    about = result.metadata
    assert (about["failed_members"], about["failed_steps"]) == ("bob", "round-1/bob")
    assert "bob-2" in result.merged_output
    assert ["Doubt it." in server.cast.prompts(name)[1] for name in TRIO] == [True, False, False]
    server.cast.will("ann", Failure(400))
    server.cast.will("cyd", Failure(400))
    run = await start(server, "plain")
    error = (await server.client.wait(run.turn.id)).error.message
    assert '"round-1/ann"' in error and "1 of 3, and the quorum is 2" in error


async def test_an_interjection_reaches_those_who_speak_next(server):
    server.cast.will("ann", first := held())
    server.cast.will("cyd", "Early.", last := held())
    run = await start(server, "plain")
    await asked(server, "ann")
    for _ in range(2):
        assert await interject(server, run, "Cost?", speaker="Ada", idempotency_key="k") == 1
    with refused("INVALID_ARGUMENT", "another interjection"):
        await interject(server, run, "Time?", idempotency_key="k")
    with refused("NOT_FOUND"):
        await interject(server, run, "Mine?", user="eve")
    for text in (" ", "x" * 1001):
        with refused("INVALID_ARGUMENT", "1,000"):
            await interject(server, run, text)
    first.hold.set()
    await asked(server, "cyd", 2)
    with refused("FAILED_PRECONDITION", "last speaker"):
        await interject(server, run, "Late?")
    last.hold.set()

    assert (await finished(server, run)).metadata["interjections"] == "1"
    shown = [request.texts[-1].count("> Ada: Cost?") for _, request in server.cast.asked]
    assert shown == [0, 1, 1, 1, 1, 1]
    with refused("FAILED_PRECONDITION", "has ended"):
        await interject(server, run, "Later?")
    assert await interject(server, run, "Cost?", speaker="Ada", idempotency_key="k") == 1


@pytest.mark.slow
async def test_a_council_does_not_end_early_on_interjections_that_nobody_saw(server):
    server.cast.will("chair", verdict := held('{"converged": true}'), '{"converged": true}')
    run = await start(server, "refereed")
    await asked(server, "chair")
    numbers = await asyncio.gather(*(interject(server, run, f"Why {n}?") for n in range(20)))
    with refused("RESOURCE_EXHAUSTED", "20"):
        await interject(server, run, "More?")
    verdict.hold.set()

    assert (await finished(server, run)).metadata["rounds"] == "2"
    assert sorted(numbers) == [*range(1, 21)] and server.cast.prompts("ann")[1].count("Why") == 20


@pytest.mark.slow
async def test_only_a_council_that_is_sitting_has_an_audience(server):
    server.cast.will("chair", choice := held("talk"))
    server.cast.will("ann", first := held())
    run = await start(server, "branching")
    with refused("FAILED_PRECONDITION", "none is sitting"):
        await interject(server, run, "Early?")
    choice.hold.set()
    await asked(server, "ann")
    await interject(server, run, "Now?")
    first.hold.set()
    await finished(server, run)

    assert "Now?" in server.cast.prompts("bob")[0]


@pytest.mark.slow
async def test_a_retry_keeps_the_interjections_and_the_finished_statements(server):
    server.cast.will("ann", first := held())
    server.cast.will("chair", Failure(400))
    run = await start(server, "chaired")
    await interject(server, run, "At once?")
    await asked(server, "ann")
    await interject(server, run, "Cost?")
    first.hold.set()
    assert '"synthesis"' in (await server.client.wait(run.turn.id)).error.message
    again = await server.client.runs.RetryRun(runs_pb2.RetryRunRequest(id=run.id))
    await finished(server, again.run)

    assert server.cast.order == [*TRIO, *TRIO, "chair", "chair"]
    assert all(each in server.cast.prompts("chair")[1] for each in ("At once?", "Cost?"))


async def test_a_person_speaks_or_passes(server):
    async def question(number):
        waiting = (await run_now(server, run)).turn.approvals
        return next((each for each in waiting if f"round {number} " in each.question), None)

    run = await start(server, "mixed")
    await server.client.decide((await eventually(lambda: question(1))).id, "answered", "Cheap!")
    second = await eventually(lambda: question(2))
    await server.client.decide(second.id, "denied", "")

    assert (await finished(server, run)).metadata["passed_members"] == "Pat"
    assert "Pat:\n> Cheap!" in server.cast.prompts("ann")[0] and "ann-1" in second.question


@pytest.mark.slow
async def test_a_person_who_does_not_answer_in_time_passes(server):
    assert (await execute(server, "hasty")).metadata["passed_members"] == "Pat"


async def test_a_package_adds_a_protocol(server):
    await execute(server, "backwards")

    assert server.cast.order == TRIO[::-1] and "Backwards 1." in server.cast.prompts("ann")[0]
    with refused("FAILED_PRECONDITION", '"stranger"', "no member"):
        await execute(server, "stranger")


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        (council(protocol="senate"), '"senate", which is not installed. Use one of: round_robin'),
        (council("ann", {"agent_id": "bob", "sees": ["anne"]}), 'Did you mean "ann"'),
        (council("ann", {"agent_id": "bob", "sees": ["ann", "nobody"]}), "not a mix"),
        (council("ann", "ann"), '"ann" twice'),
        (council("ann"), "from 2 to 50"),
        (council("ann", {"name": "Pat"}), '"person: true"'),
        (council("ann", {"person": True}), '"name"'),
        (council(quorum=4), "more than the 3 members"),
        (council(convergence={"threshold": 0.5}), "method: position_stability"),
        (council(synthesis_prompt="Sum up."), "facilitator_agent_id"),
        ({"type": "debate", "topic": "x", "agent_ids": ["ann"]}, "from 2 to 50"),
        ({"type": "swarm", "question": "x", "agent_ids": TRIO, "strategy": "most"}, "majority"),
    ],
)
async def test_a_mistake_is_reported_at_load(spec, problem):
    with pytest.raises(SpecError) as caught:
        read_inline(json.dumps(spec), Limits(), Report())
    assert problem in caught.value.problems[0].message


async def test_a_graph_shows_who_sees_whom_and_who_presides(server):
    async def graph(name):
        request = runs_pb2.GetWorkflowRequest(workflow=name)
        return (await server.client.runs.GetWorkflow(request)).mermaid

    assert 'n3 -.->|"seen by"| n4' in await graph("blinkered")
    assert '{"Pat"}' in await graph("mixed") and "judge: chair" in await graph("refereed")
    assert "moderator: chair" in await graph("debate") and "majority" in await graph("swarm")


async def test_a_debate_stops_early_only_if_they_agree_and_is_always_summed_up(server):
    server.cast.will("ann", position("Monolith", 99), position("Monolith"))
    reply = "RESPONSE TO ann: You win.\n" + position("monolith.", 70)
    server.cast.will("bob", position("Services", 99), reply)
    server.cast.will("You", '{"converged": false}')
    result = await execute(server, "debate", input="Shape?")

    debate, about = result.debate_result, result.metadata
    assert [each.consensus_reached for each in debate.rounds] == [False, True]
    assert result.merged_output == debate.moderator_synthesis == "chair-1"
    assert debate.consensus == debate.winning_position == "Monolith" and debate.consensus_achieved
    bob = debate.rounds[1].positions[1]
    assert (bob.agent_id, list(bob.arguments)) == ("bob", ["One", "Two"])
    assert dict(bob.responses) == {"ann": "You win."} and bob.confidence == pytest.approx(0.7)
    wanted = {"topic": "Shape?", "rounds": "2", "agent_count": "2", "consensus_achieved": "true"}
    assert wanted.items() <= dict(about).items()
    assert (result.metrics.agreement_level, result.metrics.interaction_count) == (1, 4)
    assert "Monolith" not in server.cast.prompts("bob")[0]


async def test_an_inline_debate_with_no_moderator_ends_with_the_last_positions(server):
    server.cast.will("ann", position("Tabs", 50), position("Spaces", 50))
    inline = patterns.DebatePattern(topic="Indent?", agent_ids=["ann", "ann"])
    result = await execute(server, pattern=patterns.WorkflowPattern(debate=inline))

    assert "Tabs" in result.merged_output and "Spaces" in result.merged_output
    assert [each.agent_id for each in result.debate_result.rounds[0].positions] == ["ann", "ann 2"]
    assert result.metadata["consensus_achieved"] == "false" and server.cast.order == ["ann"] * 2
    assert not result.debate_result.winning_position


@pytest.mark.slow
async def test_a_debate_that_waits_its_turn_keeps_an_interjection_for_itself(server):
    inline = patterns.DebatePattern(topic="Indent?", agent_ids=["ann", "bob"])
    pattern = patterns.WorkflowPattern(debate=inline, workflow_id="queued")
    request = workflow_pb2.ExecuteWorkflowRequest(pattern=pattern)
    server.cast.will("ann", first := held())
    await server.client.loom.StreamWorkflow(request).read()
    await asked(server, "ann")
    begun = await server.client.loom.StreamWorkflow(request).read()
    run = await run_now(server, runs_pb2.Run(id=begun.execution_id))
    await interject(server, run, "Cost?")
    first.hold.set()
    await finished(server, run)

    assert ["Cost?" in each for each in server.cast.prompts("bob")] == [False, True]


async def test_a_swarm_counts_votes_however_they_are_written(server):
    result = await swarm(server, vote("Rust"), "**Vote:** rust.\nConfidence: 60%", vote("Go", 0.4))

    counted = result.swarm_result
    assert result.merged_output == counted.decision == "Rust" and counted.threshold_met
    assert dict(counted.vote_distribution) == {"Rust": 2, "Go": 1}
    assert [each.agent_id for each in counted.votes] == TRIO
    assert dict(result.metadata) == {
        "threshold_met": "true",
        "average_confidence": "0.60",
        "voting_strategy": "majority",
        "agent_count": "3",
        "leading_choice": "Rust",
    }
    assert result.metrics.agreement_level == pytest.approx(2 / 3)
    assert "For Rust" not in server.cast.prompts("cyd")[0]


@pytest.mark.parametrize(
    ("keys", "replies", "output"),
    [
        ({"strategy": "SUPERMAJORITY"}, [*map(vote, "xxyz")], "2 of 4 votes, and supermajority"),
        ({"strategy": "UNANIMOUS"}, [vote("x"), "Hm."], "Votes: x 1, abstain 1"),
        ({"strategy": "WEIGHTED"}, [vote("x", 0.3), vote("x", 0.3), vote("y", 0.9)], "y"),
        ({"strategy": "WEIGHTED"}, [vote("x", 0.3)], "confidence of 0.3, and 0.5 is needed"),
        ({"confidence_threshold": 0.7}, [vote("x", 0.7)], "x"),
        ({"confidence_threshold": 0.7}, [vote("x", 0.6)], "0.7 is needed"),
        ({"strategy": "RANKED_CHOICE"}, [*map(vote, "xxyy"), vote("z", 1, "ALTERNATIVES: Y")], "y"),
        ({}, [vote("x", 0.5), vote("y", 0.6)], 'The tie goes to "y"'),
        ({}, ["Hm."], "Nobody voted"),
    ],
)
@pytest.mark.slow
async def test_a_missed_threshold_is_no_quiet_win(server, keys, replies, output):
    result = await swarm(server, *replies, **keys)

    if len(output) == 1:
        assert result.merged_output.lower() == output and result.swarm_result.threshold_met
    else:
        assert result.merged_output.startswith("Threshold not met.")
        assert output in result.merged_output and not result.swarm_result.decision
        assert result.metadata["threshold_met"] == "false"


@pytest.mark.parametrize(
    ("said", "by", "leader"), [("I pick Go.", "judge", "Go"), ("VOTE: Zig", "rule", "Rust")]
)
@pytest.mark.slow
async def test_a_judge_breaks_a_tie_among_the_tied(server, said, by, leader):
    server.cast.will("chair", said)
    result = await swarm(server, vote("Rust"), vote("Go"), judge_agent_id="chair")

    assert (result.metadata["tie_broken_by"], result.metadata["leading_choice"]) == (by, leader)
    assert result.swarm_result.decision == ("Go" if by == "judge" else "")


async def test_a_reply_with_no_vote_is_retried_and_a_failure_abstains(server):
    retry = {"max_retries": 1}
    result = await swarm(server, ["Hm.", vote("x")], vote("x"), Failure(400), retry_policy=retry)

    assert result.merged_output == "x" and result.metadata["failed_members"] == "cyd"
    assert "no VOTE line" in server.cast.prompts("ann")[1]
    with refused("FAILED_PRECONDITION", "vote-2", "quorum is 2"):
        await swarm(server, vote("x"), Failure(400))
    server.cast.will("ann", "Hm.")
    with refused("FAILED_PRECONDITION", "ann gave no vote"):
        await execute(server, "strict")


async def test_shared_votes_are_cast_in_turn(server):
    for name, choice in zip(TRIO, "xyx", strict=True):
        server.cast.will(name, vote(choice))

    assert (await execute(server, "swarm")).merged_output == "x" and server.cast.order == TRIO
    assert "(x 1, y 1)" in server.cast.prompts("cyd")[0]
    assert "For y." in server.cast.prompts("cyd")[0]


@pytest.mark.slow
async def test_the_command_interjects(server):
    server.cast.will("ann", first := held())
    run = await start(server, "plain")
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address})
    said = await treadle("workflows", "interject", run.id, "Cost?", "--speaker", "Ada")
    first.hold.set()
    await finished(server, run)

    assert "Interjection 1" in said.out and "Ada: Cost?" in server.cast.prompts("bob")[0]


@pytest.mark.slow
async def test_all_three_finish_after_a_kill_and_ask_no_finished_step_again(tmp_path):
    async with serving(tmp_path, FILES, plugged_in(tmp_path)) as both:
        server = casting(*both)
        for workflow, stuck, before, calls in (
            ("chaired", "bob", ["Early."], {"ann": 2, "bob": 3, "cyd": 2, "chair": 1}),
            ("debate", "bob", ["Early."], {"ann": 3, "bob": 4, "chair": 1}),
            ("swarm", "cyd", [], {"ann": 1, "bob": 1, "cyd": 2}),
        ):
            server.cast.asked.clear()
            server.cast.will(stuck, *before, held())
            run = await start(server, workflow)
            await asked(server, stuck, len(before) + 1)

            async def only_that_is_open(run=run):
                return [s.state for s in (await run_now(server, run)).steps].count("running") == 1

            await asked(server, "ann", len(before) + 1)
            await eventually(only_that_is_open)
            if before:
                await interject(server, run, "Cost?")
            await server.restart(signal.SIGKILL)
            await finished(server, run)

            assert Counter(server.cast.order) == calls
            cut, again = server.cast.prompts(stuck)[len(before) : len(before) + 2]
            assert cut == again and "Cost?" not in again
            assert not before or "Cost?" in server.cast.prompts("chair")[0]


async def run_all(tmp_path, paths):
    files = {f"workflows/{path.name}": path.read_text() for path in paths}
    agents = members(
        *("writer", "critic", "analyst", "architect-advocate", "pragmatist-engineer"),
        *("senior-architect", "database-expert", "performance-engineer"),
        *("devops-specialist", "cost-analyst"),
    )
    async with serving(tmp_path, files | agents) as (server, model):
        model.otherwise = f"{position('Major')}\n{vote('B')}"
        options = "Which?\nA) Druid\nB) ClickHouse"
        return [
            await execute(server, path.stem, input=options if "tech" in path.stem else "A plan.")
            for path in paths
        ]


@pytest.mark.slow
async def test_looms_samples_run(tmp_path):
    folder = outside_folder("loom", "samples", "workflows")
    names = ("architecture-debate", "technology-swarm")
    debate, voted = await run_all(tmp_path, [folder / f"{name}.yaml" for name in names])

    assert debate.debate_result.consensus == "Major" and len(debate.agent_results) == 3
    assert dict(voted.swarm_result.vote_distribution) == {voted.merged_output: 5}
    assert voted.merged_output == "ClickHouse"


@pytest.mark.slow
async def test_the_checkouts_examples_run(tmp_path):
    names = ("council-premortem", "debate-decision", "swarm-triage")
    paths = [ROOT / "workflows" / f"{name}.yaml" for name in names]
    premortem, decision, triage = await run_all(tmp_path, paths)

    assert (premortem.metadata["rounds"], premortem.metadata["converged"]) == ("2", "true")
    assert decision.debate_result.consensus_achieved and triage.merged_output == "Major"
