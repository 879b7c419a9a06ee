import asyncio
import json

import pytest
from sharing_support import module_fixture, serving, shares_server
from support import caller, history, refused, stream, weave
from workflow_support import Cast, execute, line, members, run_now, start, workflow_file, workflows

from treadle._proto.loom.v1 import session_pb2, workflow_pb2
from treadle._proto.loom.v1 import workflow_pattern_pb2 as patterns
from treadle._proto.treadle.v1 import runs_pb2, usage_pb2
from treadle.testing import Failure, Reply, call, eventually

MERGES = ("concatenate", "first", "voting", "best", "consensus", "summary")
SCHEMA = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
GATE = {
    "agent_id": "b",
    "hitl_gate": {
        "prompt_template": "Ship {{output}}?",
        "revise_target_stage_id": "a",
        "max_revisions": 1,
    },
}
BRANCHES = {"urgent": line("a"), "not urgent": line("b")}
CONDITION = {
    "type": "conditional",
    "condition_agent_id": "c",
    "condition_prompt": "Sort {{input}}",
    "branches": BRANCHES,
}
FILES = {
    **members("a", "b", "c", llm={"price": {"input": 1, "output": 1}}),
    **members("default", tools=["contact_human"]),
    "workflows/stem.yaml": workflow_file(
        "named",
        line(
            "a",
            {"agent_id": "b", "prompt_template": "{{ previous }}|{{tone}}|{{history}}|{{other}}"},
            variables={"tone": "dry"},
        ),
    ),
    **workflows(
        plain=line("a", "b", "c"),
        outer=line("plain", "a"),
        asking=line("default"),
        strict=line({"agent_id": "a", "output_schema": SCHEMA}, "b"),
        lenient=line(
            {
                "agent_id": "a",
                "output_schema": json.dumps(SCHEMA),
                "retry_policy": {"max_retries": 1},
            },
            "b",
        ),
        checked=line(
            {
                "agent_id": "a",
                "validation_prompt": "Is {{output}} fine?",
                "retry_policy": {"max_retries": 2, "on_exhausted": "fail"},
            }
        ),
        gated=line("a", GATE, "c"),
        hasty=line({"agent_id": "a", "hitl_gate": {"timeout_seconds": 1, "on_timeout": "approve"}}),
        looping={
            "type": "iterative",
            "max_iterations": 2,
            "pipeline": line("a", "b"),
            "restart_policy": {"enabled": True},
        },
        sorting=CONDITION | {"retry_policy": {"max_retries": 1}},
        otherwise=CONDITION | {"default_branch": line("default")},
        tasks={
            "type": "parallel",
            "tasks": [
                {"agent_id": each, "prompt": f"{each} {{{{input}}}}", "metadata": {"k": each}}
                for each in "ab"
            ],
        },
        pair={
            "type": "pair-programming",
            "task": "{{input}}",
            "driver_agent_id": "a",
            "navigator_agent_id": "b",
            "swap_roles": True,
        },
        lesson={
            "type": "teacher_student",
            "objective": "{{input}}",
            "teacher_agent_id": "a",
            "student_agent_id": "b",
            "steps": [{"name": "One", "concepts": ["x"]}, {"name": "Two", "concepts": ["y"]}],
        },
        thrifty=line("a", "b", "c", budget={"turn": {"tokens": 1500}}),
        **{
            merge: {
                "type": "fork-join",
                "prompt": "{{input}}",
                "agent_ids": ["a", "b", "c"],
                "merge_strategy": merge,
            }
            for merge in MERGES
        },
    ),
}
pytestmark = shares_server


@module_fixture
async def shared(tmp_path_factory):
    async with serving(tmp_path_factory.mktemp("workflows"), FILES) as both:
        yield both


@pytest.fixture
def server(shared):
    server, model = shared
    server.cast = Cast(model)
    return server


def held(text="Late."):
    return Reply(text, hold=asyncio.Event())


async def question_of(server, run):
    async def asked():
        return (await run_now(server, run)).turn.approvals

    return (await eventually(asked))[0]


async def test_a_pipeline_passes_outputs_on_and_never_expands_them(server):
    server.cast.will("a", "{{tone}} ${HOME} {{input}}")
    result = await execute(server, "stem", input="{{tone}}")

    said = "{{tone}} ${HOME} {{input}}"
    assert server.cast.prompts("a") == ["{{tone}}"]
    assert server.cast.prompts("b") == [f"{said}|dry|Stage 1 output:\n{said}|{{{{other}}}}"]
    assert (
        result.merged_output
        == result.agent_results[1].output
        == f"b({server.cast.prompts('b')[0]})"
    )
    assert (result.pattern_type, dict(result.metadata)) == (
        "pipeline",
        {"stage_count": "2", "pass_full_history": "false"},
    )
    costs = [each.cost.cost_usd for each in result.agent_results]
    assert (
        result.cost.total_cost_usd == pytest.approx(sum(costs))
        and all(costs)
        and result.cost.llm_calls == 2
    )
    assert "|wet|" in (await execute(server, "named", tone="wet")).merged_output


async def test_weave_runs_a_workflow_which_may_hold_another_and_its_cost_counts_once(server):
    reply = await weave(server, "hi", agent_id="outer", user="weaver")
    events = [each async for each in stream(server, "hi", agent_id="plain", user="streamer")]

    assert reply.text == "a(c(b(a(hi))))" and events[-1].partial_content == "c(b(a(hi)))"
    assert "stage-2: b has answered" in [each.message for each in events]
    used = await server.client.usage.GetUsage(
        usage_pb2.GetUsageRequest(), metadata=caller("weaver")
    )
    assert (reply.metadata.llm_calls, reply.cost.total_cost_usd) == (
        4,
        pytest.approx(used.rows[0].cost_usd),
    )
    listed = await server.client.loom.ListSessions(
        session_pb2.ListSessionsRequest(), metadata=caller("weaver")
    )
    assert [each.id for each in listed.sessions] == [reply.session_id]


async def test_deleting_a_run_takes_the_sessions_of_its_steps(server):
    run = await start(server, "outer")
    await server.client.wait(run.turn.id)
    step = (await run_now(server, run)).steps[1].turn_id.partition("/")[0]
    assert await history(server, run.id) == [("user", "go"), ("assistant", "a(c(b(a(go))))")]
    assert (await history(server, step))[0] == ("user", "c(b(a(go)))")

    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id=run.id))
    for gone in (history(server, step), run_now(server, run)):
        with refused("NOT_FOUND"):
            await gone


async def test_a_failing_stage_is_named_and_a_retry_pays_only_for_the_rest(server):
    server.cast.will("b", Failure(400))
    run = await start(server, "plain")
    failed = await server.client.wait(run.turn.id)
    again = (await server.client.runs.RetryRun(runs_pb2.RetryRunRequest(id=run.id))).run
    done = await server.client.wait(again.turn.id)

    assert failed.error.message.startswith('The step "stage-2" failed: b: ')
    assert (done.text, done.model_calls, server.cast.order) == (
        "c(b(a(go)))",
        2,
        ["a", "b", "b", "c"],
    )
    with refused("FAILED_PRECONDITION", "has completed"):
        await server.client.runs.RetryRun(runs_pb2.RetryRunRequest(id=again.id))


async def test_an_answer_must_meet_its_schema(server):
    server.cast.will(
        "a", 'Here:\n```json\n{"n": 1}\n```', '{"n": "x"}', "No JSON", 'So {"n": 2}.', "No", "Never"
    )

    assert (await execute(server, "strict")).merged_output == 'b({"n": 1})'
    with refused("FAILED_PRECONDITION", '"stage-1"', "$.n"):
        await execute(server, "strict")
    assert (await execute(server, "lenient")).merged_output == 'b({"n": 2})'
    assert (
        "holds no whole JSON" in server.cast.prompts("a")[-1]
        and '"required"' in server.cast.prompts("a")[-1]
    )
    worn = await execute(server, "lenient")
    assert (worn.merged_output, worn.metadata["validation_warnings"]) == (
        "b(Never)",
        "stage-1: it holds no whole JSON.",
    )


async def test_a_model_validates_and_invalid_is_not_taken_for_valid(server):
    server.cast.will("a", "One", "Two", "Three")
    server.cast.will("You", "Invalid: too short", '{"valid": false, "reason": "Rude."}', "Yes.")

    assert (await execute(server, "checked")).merged_output == "Three"
    assert (
        server.cast.prompts("You")[0] == "Is One fine?" and "Rude." in server.cast.prompts("a")[2]
    )
    with refused("FAILED_PRECONDITION", "failed its check"):
        await execute(server, "checked")


@pytest.mark.parametrize(
    ("verdicts", "order", "outcome"),
    [
        (["approved"], "abc", "c(b(a(go)))"),
        (["answered", "approved"], "ababc", "Shorter"),
        (["answered", "answered"], "abab", "max_revisions is 1"),
        (["Yes."], "abc", "c(b(a(go)))"),
        (["denied"], "ab", 'The step "stage-2/gate" failed: default-user rejected it. Shorter'),
    ],
)
async def test_a_person_passes_rejects_or_sends_back_a_stage(server, verdicts, order, outcome):
    run = await start(server, "gated")
    for verdict in verdicts:
        asked = await question_of(server, run)
        assert asked.question.startswith("Ship b(a(go") and "c" not in server.cast.order
        decision = (verdict, "Shorter") if verdict.islower() else ("answered", verdict)
        await server.client.decide(asked.id, *decision)
    ended = await server.client.wait(run.turn.id)

    assert "".join(server.cast.order) == order and outcome in (ended.text or ended.error.message)


@pytest.mark.slow
async def test_a_gate_that_nobody_answers_does_as_its_file_says(server):
    assert (await execute(server, "hasty")).merged_output == "a(go)"


async def test_a_members_question_reaches_whoever_watches_the_run(server):
    server.cast.will("default", call("contact_human", {"question": "Which?"}))
    async for event in stream(server, "go", agent_id="asking"):
        if event.hitl_request.question == "Which?":
            await server.client.decide(event.hitl_request.request_id, "answered", "That one")

    assert event.partial_content == "default(That one)"


async def test_a_later_stage_sends_the_run_back_up_to_a_limit(server):
    back = call("publish_restart_request", {"target_stage_id": "a", "reason": "Too vague"})
    server.cast.will("b", back, "Sent back.", "Good.", back, "Again.", back, "And again.")

    result = await execute(server, "looping")
    assert (result.merged_output, result.pattern_type, result.metadata["iterations"]) == (
        "Good.",
        "iterative_pipeline",
        "2",
    )
    assert "b sends this back: Too vague" in server.cast.prompts("a")[1]
    assert {who: "publish_restart_request" in each.tools for who, each in server.cast.asked} == {
        "a": False,
        "b": True,
    }
    with refused("RESOURCE_EXHAUSTED", "max_iterations is 2"):
        await execute(server, "looping")


@pytest.mark.parametrize(
    ("workflow", "replies", "branch"),
    [
        ("sorting", ["URGENT"], "urgent"),
        ("sorting", ["I think it is **not urgent**."], "not urgent"),
        ("sorting", ["Urgent or not urgent?", "urgent."], "urgent"),
        ("otherwise", ["An insurgent"], "default"),
    ],
)
async def test_a_reply_chooses_one_branch(server, workflow, replies, branch):
    server.cast.will("c", *replies)
    result = await execute(server, workflow)

    agent = {"urgent": "a", "not urgent": "b"}.get(branch, branch)
    assert (result.metadata["selected_branch"], result.merged_output) == (branch, f"{agent}(go)")
    assert result.cost.llm_calls == len(replies) + 1


async def test_results_come_in_the_declared_order_and_one_failure_only_degrades(server):
    async def after_b(request):
        await eventually(lambda: "b" in server.cast.order)
        return "Slow."

    server.cast.will("a", after_b, Failure(400))
    server.cast.will("b", Failure(400), Failure(400))
    result = await execute(server, "tasks")

    assert result.merged_output.startswith(
        "=== Task 0 (Agent a) ===\nSlow.\n\n=== Task 1 (Agent b) ===\nError: "
    )
    assert [(each.metadata["k"], each.confidence_score) for each in result.agent_results] == [
        ("a", 1),
        ("b", 0),
    ]
    assert result.metadata["failed_steps"] == "task-2"
    with refused("FAILED_PRECONDITION", '"task-1"'):
        await execute(server, "tasks")


@pytest.mark.parametrize(
    ("merge", "answers", "said", "expected"),
    [
        (
            "concatenate",
            "xyz",
            None,
            "=== Agent a ===\nx\n\n=== Agent b ===\ny\n\n=== Agent c ===\nz",
        ),
        ("voting", ["No", "Yes", "yes."], None, "Yes"),
        ("voting", "xyz", '{"groups": [[1], [3, 2, 9]]}', "y"),
        ("best", "xyz", '{"choice": 3}', "z"),
        ("consensus", "xyz", "Agreed.", "Agreed."),
        ("summary", ["x", Failure(400), "z"], "In short.", "In short."),
    ],
)
async def test_answers_are_merged(server, merge, answers, said, expected):
    for name, answer in zip("abc", answers, strict=True):
        server.cast.will(name, answer)
    server.cast.will("You", said)
    result = await execute(server, merge)

    assert result.merged_output == expected and len(server.cast.prompts("You")) == bool(said)
    assert "Error" not in "".join(server.cast.prompts("You"))


async def test_the_first_that_succeeds_wins_and_the_others_are_cancelled(server):
    async def last(request):
        await eventually(lambda: len(server.cast.order) == 3)
        return "Mine."

    for name, step in zip("abc", (Failure(400), held(), last), strict=True):
        server.cast.will(name, step)
    run = await start(server, "first")

    assert (await server.client.wait(run.turn.id)).text == "Mine."
    states = {step.agent: step.state for step in (await run_now(server, run)).steps}
    assert (states["b"], states["c"]) == ("cancelled", "completed")


async def test_a_cancel_reaches_the_innermost_step(server):
    server.cast.will("b", held())
    run = await start(server, "outer")
    await eventually(lambda: "b" in server.cast.order)

    assert (await server.client.cancel(run.turn.id)).state == "cancelled"
    assert not await server.client.list_turns(only_open=True) and server.cast.order == ["a", "b"]
    assert (await run_now(server, run)).turn.model_calls == 1


async def test_a_runs_budget_binds_its_steps(server):
    server.cast.will("a", Reply("x", usage={"prompt_tokens": 1000, "completion_tokens": 499}))

    with refused("RESOURCE_EXHAUSTED", '"stage-2"', "thrifty's budget.turn"):
        await execute(server, "thrifty")
    assert server.cast.order == ["a"]


async def test_a_run_keeps_the_revisions_that_it_began_with(server):
    await server.save("agents/edited.yaml", members("edited")["agents/edited.yaml"])
    await server.save("workflows/edit.yaml", workflow_file("edit", line("a", "edited")))
    server.cast.will("a", first := held("x"))
    run = await start(server, "edit")
    await eventually(lambda: server.cast.order)
    await server.save(
        "agents/edited.yaml",
        members("edited")["agents/edited.yaml"].replace("prompt: edited", "prompt: newer"),
    )
    await server.save("workflows/edit.yaml", workflow_file("edit", line("edited", "c")))
    first.hold.set()

    assert (await server.client.wait(run.turn.id)).text == "edited(x)"
    assert (await execute(server, "edit")).merged_output == "c(newer(go))"


async def test_a_pair_takes_turns_until_the_review_finds_nothing(server):
    server.cast.will("a", "v1", "Looks good!", '{"score": 0.9, "problems": []}')
    server.cast.will("b", '{"score": 0.4, "problems": ["No test"]}', "v2")
    result = await execute(server, "pair")

    pair = result.pair_programming_result
    assert (result.merged_output, list(pair.resolved_issues), pair.quality_score) == (
        "v2",
        ["No test"],
        pytest.approx(0.9),
    )
    assert [each.driver_agent_id for each in pair.cycles] == [
        "a",
        "b",
    ] and "-v1\n+v2" in pair.cycles[1].code_diff
    assert "v1\n\nTo mend:\n- No test" in server.cast.prompts("b")[1]


async def test_a_step_is_taught_again_until_it_is_mastered_or_its_tries_are_up(server):
    def grade(score):
        return json.dumps({"score": score, "problems": ["Signs"]})

    server.cast.will("a", "L1", grade(0.9), "L2", grade(0.2), "L3", grade(0.5), "Fair.")
    result = await execute(server, "lesson")

    taught = result.teacher_student_result
    assert [(each.step_name, each.iterations) for each in taught.steps] == [("One", 1), ("Two", 2)]
    assert (list(taught.concepts_mastered), list(taught.improvement_areas)) == (["x"], ["y"])
    assert (result.merged_output, taught.achievement_score) == ("Fair.", pytest.approx(0.7))
    assert "- Signs" in server.cast.prompts("a")[4]


def inline(*agents, prompt="😀 {{input}}\u2028no", **fields):
    stages = [patterns.PipelineStage(agent_id=each) for each in agents]
    return patterns.WorkflowPattern(
        pipeline=patterns.PipelinePattern(initial_prompt=prompt, stages=stages), **fields
    )


async def test_an_inline_pattern_runs_is_streamed_and_can_be_read_back(server):
    fork = patterns.ForkJoinPattern(prompt="p", agent_ids=["b"], merge_strategy=patterns.FIRST)
    branches = {"x": inline("a"), "y": patterns.WorkflowPattern(fork_join=fork)}
    pattern = patterns.WorkflowPattern(
        conditional=patterns.ConditionalPattern(
            condition_agent_id="c", condition_prompt="?", branches=branches
        )
    )
    request, ada = (
        workflow_pb2.ExecuteWorkflowRequest(pattern=pattern, variables={"input": "go"}),
        caller("ada"),
    )
    server.cast.will("c", "x")
    events = [each async for each in server.client.loom.StreamWorkflow(request, metadata=ada)]
    wanted = workflow_pb2.GetWorkflowExecutionRequest(execution_id=events[0].execution_id)
    execution = await server.client.loom.GetWorkflowExecution(wanted, metadata=ada)

    assert (events[0].progress, events[-1].progress) == (0, 100)
    assert (
        events[-1].partial_results[-1].output
        == execution.result.merged_output
        == "a(😀 go\u2028no)"
    )
    assert (execution.status, execution.pattern) == (
        "completed",
        pattern,
    ) and execution.completed_at >= execution.started_at > 0
    with refused("NOT_FOUND"):
        await server.client.loom.GetWorkflowExecution(wanted, metadata=caller("bob"))
    with refused("FAILED_PRECONDITION", "Name an agent"):
        await weave(server, "Hi", session_id=execution.id, user="ada")


async def test_a_workflow_id_carries_memory_and_a_key_joins_a_run(server):
    for text, key in (("one", "k1"), ("one", "k1"), ("two", "k2")):
        await execute(
            server,
            pattern=inline("a", prompt="{{input}}", workflow_id="same"),
            input=text,
            key=key,
            user="keeper",
        )

    assert [each.texts for _, each in server.cast.asked] == [["one"], ["one", "a(one)", "two"]]


async def test_executions_are_listed_by_page_status_and_type(server):
    async def listed(**fields):
        request = workflow_pb2.ListWorkflowExecutionsRequest(**fields)
        reply = await server.client.loom.ListWorkflowExecutions(request, metadata=caller("lister"))
        return (
            [each.result.pattern_type for each in reply.executions],
            reply.next_page_token,
            reply.total_count,
        )

    for name in ("plain", "tasks", "looping"):
        await execute(server, name, user="lister")

    assert await listed(page_size=2) == (["iterative_pipeline", "parallel"], "2", 3)
    assert await listed(page_token="2") == (["pipeline"], "", 3)
    assert await listed(pattern_type_filter="iterative_pipeline", status_filter="completed") == (
        ["iterative_pipeline"],
        "",
        1,
    )
    assert await listed(status_filter="canceled") == ([], "", 0)
    saved = await server.client.loom.ListWorkflows(workflow_pb2.ListWorkflowsRequest())
    assert {("named", "pipeline"), ("first", "fork-join")} <= {
        (each.name, each.type) for each in saved.workflows
    }


@pytest.mark.parametrize(
    ("fields", "code", "phrase"),
    [
        ({}, "INVALID_ARGUMENT", "Name a workflow"),
        ({"workflow_ref": "plian"}, "NOT_FOUND", 'Did you mean "plain"?'),
        ({"workflow_ref": "../agents/a"}, "NOT_FOUND", "no workflow"),
        ({"workflow_ref": "a"}, "FAILED_PRECONDITION", "no typed workflow"),
        ({"workflow_ref": "plain"}, "INVALID_ARGUMENT", "a value for: input"),
        ({"pattern": inline("a", "nobody", prompt="x")}, "NOT_FOUND", '"nobody"'),
        ({"pattern": inline(prompt="x")}, "INVALID_ARGUMENT", '"stages" is missing'),
    ],
)
async def test_a_run_that_cannot_work_is_refused_before_any_step(server, fields, code, phrase):
    with refused(code, phrase):
        await server.client.loom.ExecuteWorkflow(workflow_pb2.ExecuteWorkflowRequest(**fields))
    assert not server.cast.asked
