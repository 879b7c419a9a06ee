"""Workflow files, the examples, the commands, and runs that outlive their server."""

import asyncio
import shutil
import signal
from collections import Counter

import pytest
import yaml
from cli_support import Treadle
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, outside_folder, weave
from workflow_support import Cast, line, members, run_now, start, workflow_file, workflows

from treadle._proto.loom.v1 import workflow_pattern_pb2 as patterns
from treadle._proto.loom.v1 import workflow_pb2
from treadle._proto.treadle.v1 import runs_pb2
from treadle.spec.limits import Limits
from treadle.spec.problems import Report, SpecError
from treadle.spec.workflow import TYPES, read_inline
from treadle.teams.flows.conditional import label_in
from treadle.teams.mermaid import mermaid
from treadle.testing import Failure, Reply, call, eventually
from treadle.validation import validate

ANY_ANSWER = """{"score": 1, "problems": [], "choice": 1, "valid": true,
"added": [], "fixed": [], "breaking": []}
POSITION: yes
VOTE: yes
CONFIDENCE: 0.9"""


def problems_of(folder, files):
    for path, text in (members("a", "b") | files).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    return [str(each).removeprefix(f"{folder}/") for each in sorted(validate([folder]).problems)]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"type": "fork-joyn"}, 'w.yaml:6: unknown type "fork-joyn". Did you mean "fork_join"?'),
        ({"stages": []}, '"type" is missing'),
        ({"type": "pipeline", "initial_prompt": "x", "stages": []}, '"stages" is empty'),
        (line({"agent_id": "a", "promt_template": "x"}), 'Did you mean "prompt_template"?'),
        (line("a", "nobody"), 'w.yaml:10: warning: no file defines a valid agent "nobody"'),
        (line({"agent_id": "a", "prompt_template": "{{previuos}}"}), 'Did you mean "previous"?'),
        (line({"agent_id": "a", "output_schema": "{oops"}), "no valid JSON Schema: it is not JSON"),
        (line({"agent_id": "a", "output_schema": {"type": "objekt"}}), "no valid JSON Schema"),
        (
            line({"agent_id": "a", "hitl_gate": {"revise_target_stage_id": "b"}}, "b"),
            "no stage up to here",
        ),
        (
            {"type": "fork_join", "prompt": "x", "agent_ids": ["a"], "merge_strategy": "votng"},
            'Did you mean "voting"?',
        ),
        (
            {"type": "conditional", "condition_agent_id": "a", "condition_prompt": "x"},
            '"branches" must',
        ),
        (line("a", "w"), "w.yaml:10: the workflow runs itself: w -> w."),
    ],
)
def test_a_mistake_is_reported_as_the_file_loads(tmp_path, spec, expected):
    (problem,) = [each for each in problems_of(tmp_path, workflows(w=spec)) if "workflows/" in each]
    assert expected in problem


def test_every_workflow_of_a_cycle_is_rejected_and_one_that_only_leads_to_it_is_not(tmp_path):
    found = problems_of(tmp_path, workflows(x=line("y"), y=line("a", "x"), z=line("x")))
    assert [each.partition(": ")[2] for each in found if "itself" in each] == [
        f"the workflow runs itself: {way}. Name another agent."
        for way in ("x -> y -> x", "y -> x -> y")
    ]


KEYS = st.sampled_from(
    sorted(
        {"branches", "default_branch", "variables", "agent_id", "hitl_gate"}.union(
            *(each.model_fields for each in TYPES.values())
        )
    )
)
TREES = st.recursive(
    st.sampled_from([None, "", "a", "{{x}}", 1, True]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
VALID = [line("a"), {"type": "fork_join", "prompt": "x", "agent_ids": ["a"]}]
VALID += [
    {
        "type": "conditional",
        "condition_agent_id": "a",
        "condition_prompt": "x",
        "branches": {"x": line("a")},
    }
]


@settings(max_examples=60)
@given(st.sampled_from(VALID), st.dictionaries(KEYS, TREES, max_size=2))
def test_any_workflow_is_read_or_rejected(valid, changes):
    try:
        workflow = read_inline(yaml.safe_dump(valid | changes), Limits(), Report())
    except SpecError as error:
        assert error.problems
    else:
        assert workflow.members and mermaid(workflow).startswith("flowchart")


@given(
    st.lists(st.from_regex(r"[a-z]{1,3}( [a-z]{1,3})?", fullmatch=True), min_size=1, unique=True),
    st.data(),
)
def test_a_label_is_found_however_it_is_dressed(labels, data):
    label = data.draw(st.sampled_from(labels))
    assert label_in(f"**{label.upper()}.**\nBecause of {' '.join(labels)}", labels) == label


def test_a_graph_shows_branches_gates_and_names_as_text():
    gated = line("a", {"agent_id": "b", "hitl_gate": {"revise_target_stage_id": "a"}})
    spec = {
        "type": "conditional",
        "condition_agent_id": "c",
        "condition_prompt": "?",
        "branches": {'"]x|': gated},
    }

    assert mermaid(read_inline(yaml.safe_dump(spec), Limits(), Report())).splitlines() == [
        "flowchart TD",
        '    n1(["start"])',
        '    n2{"c"}',
        '    n3["a"]',
        '    n4["b"]',
        '    n5{"a person approves"}',
        '    n5 -.->|"revise"| n3',
        "    n3 --> n4",
        "    n4 --> n5",
        '    n2 -->|"#34;#93;x#124;"| n3',
        "    n1 --> n2",
        '    n6(["result"])',
        "    n5 --> n6",
    ]


async def run_to_the_end(server, name):
    run = await start(server, name)

    async def has_ended():
        turn = await server.client.get_turn(run.turn.id)
        for approval in turn.approvals:
            await server.client.decide(approval.id, "approved")
        return turn.state not in ("running", "waiting") and turn

    ended = await eventually(has_ended)
    assert ended.state == "completed" and ended.text, (name, ended.error)
    return await run_now(server, run)


@pytest.mark.slow
async def test_the_examples_cover_every_type_and_run_to_the_end(serve, model, tmp_path):
    for folder in ("agents", "workflows", "tools", "prompts", "data"):
        shutil.copytree(ROOT / folder, tmp_path / "project" / folder)
    server, model.otherwise = await serve({}), ANY_ANSWER
    specs = [next(yaml.safe_load_all(file.read_text())) for file in ROOT.glob("workflows/*.yaml")]

    runs = [
        await run_to_the_end(server, s["metadata"]["name"]) for s in specs if "type" in s["spec"]
    ]
    assert {run.type for run in runs} == TYPES.keys()


@pytest.mark.slow
async def test_every_sample_of_looms_loads_and_runs_to_the_end(serve, model):
    files = {
        f"workflows/{f.name}": f.read_text()
        for f in outside_folder("loom", "samples", "workflows").iterdir()
    }
    specs = [yaml.safe_dump(yaml.safe_load(text)["spec"]) for text in files.values()]
    named = {str(name) for spec in specs for name in read_inline(spec, Limits(), Report()).members}
    server = await serve(files | members(*named), env={"TREADLE_SCHEDULER_ENABLED": "false"})
    model.otherwise = ANY_ANSWER

    for path in files:
        run = await run_to_the_end(server, path.removeprefix("workflows/").removesuffix(".yaml"))
        assert {step.state for step in run.steps} == {"completed"}


GRADE = '{"score": 0.5, "problems": ["More"]}'
BACK = call("publish_restart_request", {"target_stage_id": "a", "reason": "Again"})
FORK = {"type": "fork-join", "prompt": "{{input}}", "agent_ids": ["a", "b", "slow"]}
# Each stops at the agent `slow`, when what is beside its name has been said.
CUT_SHORT = {
    "pipeline": (
        line({"agent_id": "a", "validation_prompt": "Fine?"}, "slow", "b"),
        {"You": ["Yes"]},
    ),
    "fork": (FORK | {"merge_strategy": "summary"}, {}),
    "parallel": (
        {"type": "parallel", "tasks": [{"agent_id": n, "prompt": n} for n in ("a", "slow")]},
        {},
    ),
    "race": (line("quickest", "slow"), {}),
    "conditional": (
        {
            "type": "conditional",
            "condition_agent_id": "a",
            "condition_prompt": "?",
            "branches": {"x": line("b", "slow")},
        },
        {"a": ["x"]},
    ),
    "iterative": (
        {
            "type": "iterative",
            "pipeline": line("a", "b", "slow"),
            "restart_policy": {"enabled": True},
        },
        {"b": [BACK]},
    ),
    "pair": (
        {
            "type": "pair_programming",
            "task": "t",
            "driver_agent_id": "a",
            "navigator_agent_id": "slow",
            "review_cycles": 1,
        },
        {},
    ),
    "teaching": (
        {
            "type": "teacher_student",
            "objective": "o",
            "teacher_agent_id": "a",
            "student_agent_id": "slow",
            "iterations_per_step": 1,
        },
        {},
    ),
    "inline": (None, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_each_type_goes_on_after_a_restart_and_repeats_no_finished_step(serve, model, how):
    saved = {name: spec for name, (spec, _) in CUT_SHORT.items() if spec}
    quickest = FORK | {"agent_ids": ["a", "b"], "merge_strategy": "first"}
    files = members("a", "b", "slow") | workflows(**saved, quickest=quickest)
    server, runs = await serve(files, env={"TREADLE_SERVER_DRAIN_SECONDS": "0"}), {}
    cast = Cast(model)
    for name, (spec, lines) in CUT_SHORT.items():
        for who, steps in (lines | {"slow": [Reply("Late", hold=asyncio.Event())]}).items():
            cast.lines[who].extendleft(reversed(steps))
        runs[name] = await (start(server, name) if spec else start_inline(server))

        async def is_at_slow(run=runs[name]):
            steps = (await run_now(server, run)).steps
            return [step.agent for step in steps if step.state == "running"] == ["slow"]

        await eventually(lambda: cast.order.count("slow") == len(runs))
        await eventually(is_at_slow)
    before = {
        name: [s for s in (await run_now(server, run)).steps if s.state != "running"]
        for name, run in runs.items()
    }
    cast = Cast(model)
    cast.lines["slow"].extend([GRADE] * 20)
    cast.lines["a"].extend([GRADE] * 20)
    await server.restart(how)

    for name, run in runs.items():
        ended = await server.client.wait(run.turn.id)
        assert (ended.state, ended.crashes) == ("completed", 0), (name, ended.error)
        assert list((await run_now(server, run)).steps)[: len(before[name])] == before[name]
    # The steps that were cut short or came later: a grade and a last word, a stage, and a merge.
    assert Counter(cast.order) == {"slow": len(runs) + 1, "a": 2, "b": 1, "You": 1}


async def start_inline(server):
    stages = [patterns.PipelineStage(agent_id=name) for name in ("a", "slow")]
    pattern = patterns.WorkflowPattern(
        pipeline=patterns.PipelinePattern(initial_prompt="x", stages=stages)
    )
    events = server.client.loom.StreamWorkflow(workflow_pb2.ExecuteWorkflowRequest(pattern=pattern))
    run = runs_pb2.Run(id=(await events.read()).execution_id)
    events.cancel()  # which leaves the run to the server
    return await run_now(server, run)


@pytest.mark.slow
async def test_a_gate_outlives_a_crash_and_a_run_without_a_key_does_not(serve, model):
    gated = line({"agent_id": "a", "hitl_gate": {"request_type": "review"}}, "b")
    server, cast = (
        await serve(members("a", "b") | workflows(gated=gated, plain=line("b"))),
        Cast(model),
    )
    run = await start(server, "gated")
    (asked,) = await eventually(server.client.list_approvals)
    cast.will("b", Reply("Late", hold=asyncio.Event()))
    unkeyed = asyncio.ensure_future(weave(server, "Hi", agent_id="plain", session_id="s"))
    await eventually(lambda: "b" in cast.order)
    await server.restart(signal.SIGKILL)
    await asyncio.gather(unkeyed, return_exceptions=True)
    await server.client.decide(asked.id, "approved")

    assert (await server.client.wait(run.turn.id)).text == "b(a(go))"
    assert (await server.client.get_turn("s/1")).state == "interrupted"
    assert cast.order == ["a", "b", "b"] and not await server.client.list_turns(only_open=True)


@pytest.mark.slow
async def test_the_commands(serve, model):
    spec = line(
        "a", {"agent_id": "b", "prompt_template": "{{previous}} {{tone}}"}, variables=["tone"]
    )
    server, cast = (
        await serve(members("a", "b") | {"workflows/w.yaml": workflow_file("w", spec)}),
        Cast(model),
    )
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address})

    assert "needs a value for: tone" in (await treadle("workflows", "run", "w", "hi", status=1)).err
    cast.will("b", Failure(400))
    failed = await treadle("workflows", "run", "w", "hi", "--var", "tone=a=b", status=1)
    first = failed.err.split()[1]
    done = await treadle("workflows", "retry", first)
    assert 'The step "stage-2" failed' in failed.err and "stage-2: b has answered" in done.err
    assert (done.out, cast.order) == ("b(a(hi) a=b)\n", ["a", "b", "b"])

    cast.will("a", Reply("Late", hold=asyncio.Event()))
    async with treadle.started("workflows", "run", "w", "hi", "--var", "tone=x") as running:
        await eventually(lambda: len(cast.order) == 4)
        await running.stderr.readline()
        running.send_signal(signal.SIGINT)
        assert await running.wait() != 0
    listed, runs, shown, graph, cancelled = await asyncio.gather(
        *(
            treadle("workflows", *words)
            for words in (
                [],
                ["runs", "--json"],
                ["show", first],
                ["graph", "w"],
                ["cancel", first],
            )
        )
    )
    states = [run["turn"]["state"].rpartition("_")[2].lower() for run in runs.json]
    assert states == ["cancelled", "completed", "failed"] and "pipeline" in listed.out
    assert "stage-1" in shown.out and "n2 --> n3" in graph.out and "already ended" in cancelled.out
