"""Tasks as a model reads them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.context import tokens
from treadle.core.text import shorten
from treadle.store.tasks.reading import Reading
from treadle.store.tasks.records import Status, Task, Wanted, id_of, ids_of

_SHOWN = 10


class Overview(NamedTuple):
    """A board, as one agent or session sees it."""

    board: str
    lanes: Mapping[Status, Sequence[int]]
    mine: list[Task]
    ready: list[Task]
    others: list[Task]  # in progress

    @property
    def is_empty(self) -> bool:
        return not any(self.lanes.values())

    @property
    def has_work(self) -> bool:
        return any(self.lanes[status] for status in ("open", "in_progress"))

    def text(self, budget: int | None = None) -> str:
        """The first whole lines that fit. With a budget it blocks."""
        counts = (f"{len(each)} {status}" for status, each in self.lanes.items() if each)
        lines = [f'Task board "{self.board}": {", ".join(counts) or "no tasks"}.']
        for task in self.mine:
            gist = task.details.objective or task.details.description
            notes = task.details.notes.rpartition("\n")[2]
            lines.append(f"Yours: {task.id} {shorten(task.details.title, 120)}")
            lines += [f"  {shorten(gist, 200)}"] * bool(gist)
            lines += [f"  Last note: {shorten(notes, 200)}"] * bool(notes)
        lines += [f"Ready: {line(task, with_status=False)}" for task in self.ready]
        lines += [f"Claimed elsewhere: {line(task, with_status=False)}" for task in self.others]
        whole = "\n".join(lines)
        kept = whole if budget is None else tokens.fit(whole, budget)
        return whole if kept == whole else kept.rpartition("\n")[0]


def overview(reading: Reading, board: str, agent: str, session: int = 0) -> Overview:
    """What is "mine" is the session's, or with none the agent's."""
    claimed = Wanted(board, "in_progress")
    own = claimed._replace(session=session) if session else claimed._replace(assignee=agent)
    mine = reading.page(own, _SHOWN)
    ready = reading.page(Wanted(board, "open", free_for=agent), _SHOWN, by_urgency=True)
    others = [
        task
        for task in reading.page(claimed, 2 * _SHOWN)
        if task not in mine and not (session and task.session == session)
    ]
    return Overview(board, reading.lanes(board), mine, ready, others[:_SHOWN])


def line(task: Task, *, with_status: bool = True) -> str:
    marks = [
        task.status if with_status else "",
        "" if task.details.priority == "medium" else task.details.priority,
        task.claimer and f"by {task.claimer}",
        f"under {id_of(task.parent)}" if task.parent else "",
    ]
    shown = ", ".join(filter(None, marks))
    return f"{task.id} {shorten(task.details.title, 120)}{shown and f' ({shown})'}"


def listing(reading: Reading, tasks: Sequence[Task]) -> str:
    """Of tasks on one board."""
    graph = reading.graph(tasks[0].board) if any(task.waits for task in tasks) else None
    return "\n".join(
        f"{line(task)} waits for {ids_of(graph.blockers(task.number))}"
        if graph and task.waits
        else line(task)
        for task in tasks
    )


def in_full(reading: Reading, task: Task) -> str:
    details = task.details
    after = [link.other for link in reading.links_from(task.number) if link.kind == "blocks"]
    before = [link.task for link in reading.links_to(task.number) if link.kind == "blocks"]
    fields = details.texts | {
        "category": details.category,
        "estimated_effort": details.estimated_effort,
        "tags": ", ".join(details.tags),
        "assigned to": details.assignee,
        "depends_on": ids_of(after, 50),
        "needed by": ids_of(before, 50),
        "subtasks": ids_of(task.children, 50),
        "reason": task.reason,
        "output": details.metadata.get("output", ""),
    }
    said = (f"{name}: {text}" for name, text in fields.items() if text)
    return "\n".join((listing(reading, [task]), *said))
