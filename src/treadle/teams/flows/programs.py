"""Which program a workflow has."""

from collections.abc import Awaitable, Callable
from typing import Any

from treadle.spec.flows import ConditionalSpec
from treadle.spec.workflow import Flow
from treadle.teams.council.programs import council, debate
from treadle.teams.council.swarm import swarm
from treadle.teams.flows.conditional import choose_branch
from treadle.teams.flows.fan_out import fork_join, parallel
from treadle.teams.flows.pairing import pair_programming
from treadle.teams.flows.pipeline import iterative, pipeline
from treadle.teams.flows.teaching import teacher_student
from treadle.teams.run import Outcome, Run

_PROGRAMS: dict[str, Callable[[Run, Any], Awaitable[Outcome]]] = {
    program.__name__: program
    for program in (
        *(pipeline, iterative, parallel, fork_join),
        *(pair_programming, teacher_student, council, debate, swarm),
    )
}


async def perform(run: Run, flow: Flow) -> Outcome:
    if not isinstance(flow.keys, ConditionalSpec):
        return await _PROGRAMS[flow.type](run, flow.keys)
    label, said = await choose_branch(
        run, flow.keys, list(flow.branches), flow.default_branch is not None
    )
    branch = flow.default_branch if label is None else flow.branches[label]
    assert branch is not None
    selected = "default" if label is None else label
    outcome = await perform(run.within(selected), branch)
    outcome.metadata.update(
        condition_result=said.text.strip()[:200],
        condition_agent=said.agent,
        selected_branch=selected,
        branch_pattern=branch.type,
    )
    return outcome
