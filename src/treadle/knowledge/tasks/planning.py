"""Having a model break a goal into tasks."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.text import clip_bytes
from treadle.knowledge.scene import Job, NoAnswer, Visit
from treadle.knowledge.tasks.labels import category_of, priority_of
from treadle.spec.tasks import DEEPEST, Strategy
from treadle.store.tasks.editing import Editing
from treadle.store.tasks.graph import Graph
from treadle.store.tasks.reading import Reading
from treadle.store.tasks.records import (
    CATEGORIES,
    FINISHED,
    PRIORITIES,
    TEXT_BYTES,
    Board,
    Details,
    Step,
    Task,
    refusal,
)
from treadle.store.tasks.store import TaskStore

PLANNING_SECONDS = 120
_MOST_STEPS = 50
_STRATEGIES: dict[Strategy, str] = {
    "backward": "Start from the finished goal, and work back through what each result needs.",
    "forward": "Start from what is known now, and go forward one step at a time.",
    "parallel": "Split the work into parts that need nothing of each other, wherever you can.",
}
_INSTRUCTIONS = f"""Break the goal that you are given into tasks. Do not carry them out.
Use as few as will do, and never more than {_MOST_STEPS}. Answer with one JSON object:
{{"reasoning": "one or two sentences", "tasks": [{{"id": 1, "title": "short, imperative", \
"description": "", "acceptance_criteria": "", "priority": "medium", "category": "", \
"estimated_effort": "", "depends_on": []}}]}}
depends_on has the ids of the tasks that must be finished first, and must make no cycle.
Priorities: {", ".join(PRIORITIES)}. Categories: {", ".join(CATEGORIES)}."""


class _Planned(Struct):
    title: str
    id: int | str | None = None
    description: str | None = None
    objective: str | None = None
    acceptance_criteria: str | None = None
    priority: int | str | None = None
    category: str | None = None
    estimated_effort: str | float | None = None
    depends_on: list[int | str] | None = None
    parent: int | str | None = None


class _Answer(Struct):
    tasks: list[_Planned]
    reasoning: str = ""


class Goal(Struct, frozen=True):
    text: str  # may be empty under a parent
    board: str
    strategy: Strategy
    depth: int
    context: str = ""
    parent: int = 0
    may_be_simple: bool = False  # then the model may plan nothing


class Plan(NamedTuple):
    goal: Goal
    steps: list[Step]
    reasoning: str

    def add(self, editing: Editing) -> list[Task]:
        goal = self.goal
        return editing.add(goal.board, self.steps, goal.parent, depth=goal.depth)


async def plan(store: TaskStore, visit: Visit, goal: Goal) -> Plan:
    """Changes nothing. Whatever can be refused without the model is refused before it is paid."""
    if not (goal.text.strip() or goal.parent):
        raise invalid("Give a goal, or a parent task to break up.")
    Board(goal.board).check()
    parent, levels = await store.read(visit.owner, lambda reading: _place(reading, goal))
    parts = {"Goal": goal.text}
    if parent:
        parts |= {"The task to break up": "\n".join((parent.title, *parent.texts.values()))}
    parts |= {"Context": goal.context}
    material = "\n\n".join(f"{name}: {text.strip()}" for name, text in parts.items() if text)
    rules = [_INSTRUCTIONS, _STRATEGIES[goal.strategy]]
    if levels > 1:
        rules.append(
            f'A subtask may name its "parent" by id, in at most {levels} levels in all. A parent '
            "waits for its subtasks, so none of them may depend on it."
        )
    if goal.may_be_simple:
        rules.append('If it takes fewer than three steps, or is no request, give "tasks": [].')
    job = Job("planning", "orchestrator", "\n".join(rules), material, PLANNING_SECONDS)
    answer = await visit.consult(job, _Answer)
    if not (answer.tasks or goal.may_be_simple):
        raise _nonsense("has no tasks")
    steps = _steps(answer.tasks, visit.spec.name)
    _check(steps, levels)
    return Plan(goal, steps, clip_bytes(answer.reasoning, TEXT_BYTES))


def _place(reading: Reading, goal: Goal) -> tuple[Details | None, int]:
    """The parent, and how many levels are left below it."""
    depth = min(goal.depth, DEEPEST)
    if not goal.parent:
        return None, depth
    parent = reading.task(goal.parent)
    if parent.board != goal.board:
        raise refusal(f'{parent.id} is on the board "{parent.board}". Name that board, or none.')
    if parent.status in FINISHED:
        raise refusal(f"{parent.id} is {parent.status}. Set its status to open first.")
    if (left := depth - len(list(reading.graph(parent.board).lineage(parent.number)))) < 1:
        raise refusal(f"Tasks may nest only {depth} deep (max_depth). Do {parent.id} as it is.")
    return parent.details, left


def _steps(planned: Sequence[_Planned], author: str) -> list[Step]:
    if len(planned) > _MOST_STEPS:
        raise _nonsense(f"has more than {_MOST_STEPS} tasks")
    places = {str(n + 1 if each.id is None else each.id): n for n, each in enumerate(planned)}
    if len(places) < len(planned):
        raise _nonsense("uses an id twice")

    def step(each: _Planned) -> Step:
        details = Details(
            each.title,
            description=each.description or "",
            objective=each.objective or "",
            acceptance_criteria=each.acceptance_criteria or "",
            estimated_effort=str(each.estimated_effort or ""),
            priority=priority_of(str(each.priority)),
            category=category_of(each.category or ""),
            author=author,
        )
        is_top = each.parent in (None, "", 0) and str(each.parent) not in places
        after = sorted({places[str(other)] for other in each.depends_on or ()})
        return Step(details, after, None if is_top else places[str(each.parent)])

    try:
        return list(map(step, planned))
    except KeyError:
        raise _nonsense("refers to a task that it does not have") from None


def _check(steps: Sequence[Step], levels: int) -> None:
    """The store checks too, but would blame the caller, and name ids that never came to be."""
    numbered = dict(enumerate(steps, 1))
    graph = Graph(
        {n: 0 if step.under is None else step.under + 1 for n, step in numbered.items()},
        numbered,
        [(n, other + 1) for n, step in numbered.items() for other in step.after],
    )
    flaw = "has a cycle"
    try:
        graph.require_no_cycle()
        flaw = "nests too deeply"
        graph.require_depth(numbered, levels)
        flaw = "has a task with no title, or with too long a text"
        for step in steps:
            step.details.check()
    except TreadleError:
        raise _nonsense(flaw) from None


def _nonsense(flaw: str) -> NoAnswer:
    message = f"The model's plan {flaw}. Nothing was added. Try again, or create the tasks singly."
    return NoAnswer(Code.FAILED_PRECONDITION, message, "model_nonsense")
