"""Reading a workflow: which type it is, whom it names, and what its prompts leave open."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from msgspec import Struct

from treadle.spec import council, flows
from treadle.spec.conform import conform
from treadle.spec.fields import Spec
from treadle.spec.limits import Limits
from treadle.spec.problems import Place, Report, did_you_mean, rejected
from treadle.spec.schedule import ScheduleSpec
from treadle.spec.tree import Items, Map, Node, Text, as_values, describe, locate
from treadle.spec.yaml_file import parse_yaml

TYPES: dict[str, type[Spec]] = {
    "pipeline": flows.PipelineSpec,
    "parallel": flows.ParallelSpec,
    "fork_join": flows.ForkJoinSpec,
    "conditional": flows.ConditionalSpec,
    "iterative": flows.IterativeSpec,
    "pair_programming": flows.PairSpec,
    "teacher_student": flows.TeachingSpec,
    "council": council.CouncilSpec,
    "debate": council.DebateSpec,
    "swarm": council.SwarmSpec,
}
PLACEHOLDER = re.compile(r"\{\{ ?([A-Za-z_][\w.-]{0,99}) ?\}\}", re.ASCII)
EVERYWHERE = ("input", "date")
INLINE_FILE = "(inline)"
_OF_A_STAGE = ("previous", "history", "structured_context", "revision_feedback")
_FILLED_IN: dict[tuple[str, ...], tuple[str, ...]] = {  # by the last keys on the way to a text
    ("stages", "prompt_template"): _OF_A_STAGE,
    ("hitl_gate", "prompt_template"): ("output", *_OF_A_STAGE),
    ("stages", "validation_prompt"): ("output",),
    ("output_policy", "acceptance_criteria"): ("output",),
    ("agent_output_policy", "acceptance_criteria"): ("output",),
    ("retry_policy", "feedback_template"): ("error", "output"),
}
_NESTED = ("branches", "default_branch")


@dataclass(frozen=True)
class Flow:
    type: str
    keys: Spec
    tree: Map
    branches: Mapping[str, "Flow"] = field(default_factory=dict)
    default_branch: "Flow | None" = None


class Workflow(Struct, frozen=True):
    flow: Flow
    variables: Mapping[str, str | None]  # that it declares, with their defaults
    schedule: ScheduleSpec | None = None

    @property
    def members(self) -> list[Text]:
        """The agents that it names, each once, in the order of the file."""
        texts = _texts(self.flow.tree, ())
        named = (text for path, text in texts if path[-1].endswith(("agent_id", "agent_ids")))
        return list(dict.fromkeys(filter(None, named)))

    @property
    def required_variables(self) -> list[str]:
        takes_input = any(name == "input" for name, _, _ in self.placeholders())
        declared = {"input": None} | dict(self.variables) if takes_input else self.variables
        return [name for name, default in declared.items() if default is None]

    def placeholders(self) -> Iterator[tuple[str, Text, tuple[str, ...]]]:
        """Each that a run's variables have to fill, its text, and what else could stand there."""
        for path, text in _texts(self.flow.tree, ()):
            own = _FILLED_IN.get(path[-2:], ())
            if path[-1] != "output_schema":
                yield from ((n, text, own) for n in PLACEHOLDER.findall(text) if n not in own)


def read_workflow(spec: Map, schedule: Node, report: Report) -> Workflow:
    """No variable of the server expands in it. Raises SpecError."""
    if schedule is not None and not isinstance(schedule, Map):
        raise rejected(schedule.place, f'"schedule" is a block of keys, not {describe(schedule)}.')
    workflow = Workflow(
        _flow(spec.without("variables"), report),
        _variables(spec.get("variables")),
        conform(schedule, ScheduleSpec, None, report) if schedule else None,
    )
    given = workflow.schedule.variables if workflow.schedule else {}
    known = dict.fromkeys([*EVERYWHERE, *workflow.variables, *given])
    for name, text, own in workflow.placeholders():
        if name not in known and spec.place.file != INLINE_FILE:
            hint = did_you_mean(name, chain(own, known)) or ' Declare it under "variables".'
            message = f"{{{{{name}}}}} stays as it is written, unless a run gives it a value."
            report.warn(text.place, message + hint)
    return workflow


def read_inline(text: str, limits: Limits, report: Report) -> Workflow:
    """From the text of a `spec`. Raises SpecError."""
    (spec,) = parse_yaml(INLINE_FILE, text, limits, report)
    assert isinstance(spec, Map)
    return read_workflow(spec, None, report)


def type_named(written: str) -> str:
    name = written.strip().lower().replace("-", "_")
    return "iterative" if name == "iterative_pipeline" else name


def _flow(tree: Node, report: Report, place: Place | None = None) -> Flow:
    if not isinstance(tree, Map):
        assert place is not None
        raise rejected(place, f"a branch is a workflow, with its own type, not {describe(tree)}.")
    written = tree.get("type")
    if (kind := type_named(str(written))) not in TYPES:
        hint = did_you_mean(str(written), TYPES) or f" Use one of: {', '.join(TYPES)}."
        problem = f"unknown type {describe(written)}." if written else '"type" is missing.'
        raise rejected(tree.places.get("type", tree.place), problem + hint)
    own = tree.without("type", *(_NESTED if kind == "conditional" else ()))
    flow = Flow(kind, conform(_with_schemas_as_text(own), TYPES[kind], None, report), tree)
    _check_stages(flow, report)
    if kind != "conditional":
        return flow
    branches, where = locate(tree, ["branches"])
    if not (branches and isinstance(branches, Map)):
        raise rejected(where, '"branches" must give a workflow for each label.')
    labels = {
        label: _flow(each, report, branches.places[label]) for label, each in branches.items()
    }
    default, where = locate(tree, ["default_branch"])
    return Flow(kind, flow.keys, tree, labels, _flow(default, report, where) if default else None)


def _check_stages(flow: Flow, report: Report) -> None:
    keys, under = flow.keys, ["pipeline"] * (flow.type == "iterative")
    pipeline = keys.pipeline if isinstance(keys, flows.IterativeSpec) else keys
    if not isinstance(pipeline, flows.PipelineSpec):
        return
    agents = [stage.agent_id for stage in pipeline.stages]
    named: list[tuple[str, list[str], tuple[str | int, ...]]] = [
        (gate.revise_target_stage_id, agents[: at + 1], (*under, "stages", at, "hitl_gate"))
        for at, stage in enumerate(pipeline.stages)
        if (gate := stage.hitl_gate)
    ]
    if isinstance(keys, flows.IterativeSpec):
        named += [(each, agents, ("restart_triggers",)) for each in keys.restart_triggers]
        named += [(e, agents, ("restart_policy",)) for e in keys.restart_policy.restartable_stages]
    for name, known, path in named:
        if name and name not in known:
            problem = f'no stage up to here has the agent "{name}".{did_you_mean(name, known)}'
            report.error(locate(flow.tree, path)[1], problem)
    report.raise_errors()


def _with_schemas_as_text(node: Node) -> Map:
    """Loom takes a schema as JSON text. One that is written as YAML becomes that."""

    def changed(node: Node, key: str) -> Node:
        if key == "output_schema" and isinstance(node, Map):
            return Text(json.dumps(as_values(node)), node.place)
        if isinstance(node, Items):
            return Items(node.place, (changed(item, "") for item in node))
        return _with_schemas_as_text(node) if isinstance(node, Map) else node

    assert isinstance(node, Map)
    copy = Map(node.place)
    for key, value in node.items():
        copy.put(key, changed(value, key), node.places[key])
    return copy


def schemas_in(workflow: Workflow) -> Iterator[Text]:
    tree = _with_schemas_as_text(workflow.flow.tree)
    return (text for path, text in _texts(tree, ()) if path[-1] == "output_schema" and text)


def _variables(node: Node) -> dict[str, str | None]:
    if isinstance(node, Items) and all(isinstance(each, Text) for each in node):
        return dict.fromkeys(map(str, node))
    if isinstance(node, Map) and not any(isinstance(v, Map | Items) for v in node.values()):
        return {name: None if value is None else str(value) for name, value in node.items()}
    if node is not None:
        raise rejected(node.place, '"variables" must be names, each with a default or with none.')
    return {}


def _texts(node: Node, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Text]]:
    if isinstance(node, Text):
        yield path, node
    elif isinstance(node, Items):
        for item in node:
            yield from _texts(item, path)
    elif isinstance(node, Map):
        is_data = path[-1:] in (("metadata",), ("output_schema",)) and path[-2:-1] != ("branches",)
        for key, value in () if is_data else node.items():
            yield from _texts(value, (*path, key))
