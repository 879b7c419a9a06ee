"""Workflow files, and a model that plays all of their members."""

import inspect
from collections import defaultdict, deque

import yaml
from support import agent_file, caller

from treadle._proto.loom.v1 import workflow_pb2
from treadle._proto.treadle.v1 import runs_pb2


def workflow_file(name, spec, **top):
    document = {"apiVersion": "loom/v1", "kind": "Workflow", "metadata": {"name": name}}
    return yaml.safe_dump(document | {"spec": spec, **top}, sort_keys=False)


def workflows(**specs):
    return {f"workflows/{name}.yaml": workflow_file(name, spec) for name, spec in specs.items()}


def members(*names, **spec):
    """Agents whose system prompts start with their names."""
    return {f"agents/{name}.yaml": agent_file(name, name, rom="none", **spec) for name in names}


def line(*stages, **keys):
    """A pipeline. A stage is an agent's name, or its keys."""
    listed = [{"agent_id": each} if isinstance(each, str) else each for each in stages]
    return {"type": "pipeline", "initial_prompt": "{{input}}", "stages": listed, **keys}


class Cast:
    """Answers by who is asked. The orchestrator's name is You, as its instructions start so."""

    def __init__(self, model):
        self.lines, self.asked = defaultdict(deque), []
        model.otherwise = self

    def will(self, name, *steps):
        self.lines[name].extend(steps)

    def prompts(self, name):
        return [request.texts[-1] for who, request in self.asked if who == name]

    @property
    def order(self):
        return [who for who, _ in self.asked]

    async def __call__(self, request):
        self.asked.append((name := request.system.split()[0], request))
        step = self.lines[name].popleft() if self.lines[name] else f"{name}({request.texts[-1]})"
        answer = step(request) if callable(step) else step
        return await answer if inspect.isawaitable(answer) else answer


async def execute(server, reference="", *, user="", key="", pattern=None, **variables):
    request = workflow_pb2.ExecuteWorkflowRequest(
        workflow_ref=reference, pattern=pattern, variables={"input": "go", **variables}
    )
    return (await server.client.loom.ExecuteWorkflow(request, metadata=caller(user, key))).result


async def start(server, workflow, **variables):
    request = runs_pb2.StartRunRequest(workflow=workflow, variables={"input": "go", **variables})
    return (await server.client.runs.StartRun(request)).run


async def run_now(server, run):
    return (await server.client.runs.GetRun(runs_pb2.GetRunRequest(id=run.id))).run
