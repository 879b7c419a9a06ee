"""The ten actions of the tool `task_board`."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from treadle.core.tool import ToolError
from treadle.knowledge.scene import Scene
from treadle.knowledge.tasks import wording
from treadle.knowledge.tasks.labels import category_of, priority_of
from treadle.knowledge.tasks.planning import Goal, plan
from treadle.spec.tasks import TaskBoardSpec
from treadle.store.tasks.editing import Editing
from treadle.store.tasks.reading import Reading
from treadle.store.tasks.records import (
    FINISHED,
    TEXT_BYTES,
    Details,
    Link,
    Step,
    Task,
    Wanted,
    ids_of,
    number_of,
)
from treadle.store.tasks.store import TaskStore

Action = Literal[
    "decompose", "ready", "claim", "update", "close", "create", "list", "show", "add_dep", "board"
]
_TEXTS = ("title", "description", "objective", "approach", "notes", "estimated_effort")
_DETAILS = (*_TEXTS, "priority", "category", "tags")
_TAKES: dict[Action, tuple[str, ...]] = {
    "decompose": ("goal", "context", "strategy", "parent_id", "task_id"),
    "ready": (),
    "claim": ("task_id",),
    "update": ("task_id", *_DETAILS, "status", "reason", "parent_id"),
    "close": ("task_id", "reason", "notes", "status"),
    "create": (*_DETAILS, "parent_id", "depends_on"),
    "list": ("status", "priority", "category", "parent_id", "query"),
    "show": ("task_id",),
    "add_dep": ("task_id", "depends_on"),
    "board": (),
}
_LISTED = 30


class Actions(Struct, frozen=True):
    """One call. Each change is one transaction, with a receipt under the call's key."""

    store: TaskStore
    spec: TaskBoardSpec
    home: str  # the agent's own board
    scene: Scene
    key: str
    given: dict[str, Any]  # the arguments that are not empty

    async def run(self, action: Action) -> str:
        """Raises ToolError or TreadleError."""
        result: str = await getattr(self, f"_{action}")()
        if unused := sorted(self.given.keys() - {"board_id", *_TAKES[action]}):
            return f"{result}\n[{action} takes no {', '.join(unused)}: ignored.]"
        return result

    async def _decompose(self) -> str:
        owner, given = self.scene.owner, self.given
        tasks = await self.store.read(owner, lambda r: r.receipt(self._session, self.key))
        if tasks is not None:  # so the model is not paid twice
            return await self.store.read(owner, lambda reading: wording.listing(reading, tasks))
        parent = self._optional("parent_id") or self._optional("task_id")
        goal = Goal(
            given.get("goal", ""),
            await self.store.read(owner, lambda reading: self._board_for(reading, parent)),
            given.get("strategy", self.spec.strategy),
            self.spec.max_depth,
            given.get("context", ""),
            parent,
        )
        return await self._change((await plan(self.store, self.scene, goal)).add)

    async def _create(self) -> str:
        self._needed("title")
        step = Step(Details(**self._details(), author=self.scene.spec.name))
        parent, after = self._optional("parent_id"), self._dependencies()

        def create(editing: Editing) -> list[Task]:
            board = self._board_for(editing, parent or next(iter(after), 0))
            return editing.add(board, [step], parent, after, self.spec.max_depth)

        return await self._change(create)

    async def _claim(self) -> str:
        number = self._number()

        def claim(editing: Editing) -> str:  # which needs no receipt: a holder keeps its claim
            return wording.in_full(editing, editing.claim(number, self._session))

        return await self.store.write(self.scene.owner, claim, self.scene.spec.name)

    async def _update(self) -> str:
        number, changes = self._number(), self._details()
        if not self.given.keys() & set(_TAKES["update"]) - {"task_id", "reason"}:
            raise ToolError("Say what to change, such as notes or status.")

        def update(editing: Editing) -> list[Task]:
            self._edit(editing, number, changes)
            if parent := self._optional("parent_id"):
                editing.adopt(number, parent, self.spec.max_depth)
            if status := self.given.get("status"):
                editing.move(number, status, self.given.get("reason", ""), self._session)
            return [editing.task(number)]

        return await self._change(update)

    async def _close(self) -> str:
        number, status = self._number(), self.given.get("status", "done")
        if status not in FINISHED:
            raise ToolError("close sets done or cancelled. For another status, use update.")

        def close(editing: Editing) -> list[Task]:
            task = self._edit(editing, number, self._details(("notes",)))
            waited = editing.lanes(task.board)["blocked"]
            task = editing.move(number, status, self.given.get("reason", ""))
            freed = sorted({*waited} & {*editing.lanes(task.board)["open"]})
            return [task, *editing.those(freed[:_LISTED])]

        def told(reading: Reading, tasks: list[Task]) -> str:
            freed = [each.number for each in tasks if each.number != number]
            closed = wording.line(reading.task(number))
            return f"{closed}\nNow ready: {ids_of(freed)}" if freed else closed

        return await self._change(close, told)

    async def _add_dep(self) -> str:
        number = self._number()
        self._needed("depends_on")

        def link(editing: Editing) -> list[Task]:
            for other in self._dependencies():
                editing.link(Link(number, other))
            return [editing.task(number)]

        return await self._change(link)

    async def _ready(self) -> str:
        def ready(reading: Reading) -> str:
            board, agent = self._known_board(reading), self.scene.spec.name
            if found := _listed(reading, Wanted(board, "open", free_for=agent)):
                return found
            return f"No task is ready. {self._overview(reading)}"

        return await self.store.read(self.scene.owner, ready)

    async def _list(self) -> str:
        def matching(reading: Reading) -> str:
            labels, parent = self._details(("priority", "category")), self._optional("parent_id")
            board = self._board_for(reading, parent) if parent else self._known_board(reading)
            status, words = self.given.get("status", ""), self.given.get("query", "")
            wanted = Wanted(board, status, parent=parent, words=words, **labels)
            if wanted == Wanted(board):
                found = _listed(reading, wanted._replace(is_unfinished=True))
                return found or "No task is unfinished. For others, give a status or a query."
            return _listed(reading, wanted) or "No task matches."

        return await self.store.read(self.scene.owner, matching)

    async def _show(self) -> str:
        number = self._number()
        return await self.store.read(self.scene.owner, lambda r: wording.in_full(r, r.task(number)))

    async def _board(self) -> str:
        return await self.store.read(self.scene.owner, self._overview)

    async def _change(
        self,
        work: Callable[[Editing], list[Task]],
        told: Callable[[Reading, list[Task]], str] = wording.listing,
    ) -> str:
        def change(editing: Editing) -> str:
            return told(editing, editing.once(self._session, self.key, lambda: work(editing)))

        return await self.store.write(self.scene.owner, change, self.scene.spec.name)

    def _edit(self, editing: Editing, number: int, changes: dict[str, Any]) -> Task:
        """Notes are added, and the oldest lines make way."""
        if note := changes.get("notes"):
            lines = [*editing.task(number).details.notes.splitlines(), note]
            while len("\n".join(lines).encode()) > TEXT_BYTES and len(lines) > 1:
                del lines[: max(len(lines) // 8, 1)]
            changes = changes | {"notes": "\n".join(lines)}
        return editing.edit(number, changes)

    def _overview(self, reading: Reading) -> str:
        board = self._known_board(reading)
        return wording.overview(reading, board, self.scene.spec.name, self._session).text()

    def _known_board(self, reading: Reading) -> str:
        board: str = self.given.get("board_id", self.home)
        return board if board == self.home else reading.board(board).id

    def _board_for(self, reading: Reading, relative: int) -> str:
        usual = reading.task(relative).board if relative else self.home
        return str(self.given.get("board_id", usual))

    def _details(self, names: tuple[str, ...] = _DETAILS) -> dict[str, Any]:
        readers: dict[str, Callable[[Any], object]]
        readers = {"priority": priority_of, "category": category_of, "tags": tuple}
        return {n: readers.get(n, str)(self.given[n]) for n in names if n in self.given}

    def _dependencies(self) -> list[int]:
        given = self.given.get("depends_on", [])
        ids = given.replace(",", " ").split() if isinstance(given, str) else given
        if len(numbers := sorted(set(map(number_of, ids)))) > _LISTED:
            raise ToolError(f"depends_on takes at most {_LISTED} ids at a time.")
        return numbers

    def _needed(self, name: str) -> str:
        if name not in self.given:
            raise ToolError(f"This action needs {name}. Call it again with that.")
        return str(self.given[name])

    def _number(self) -> int:
        return number_of(self._needed("task_id"))

    def _optional(self, name: str) -> int:
        return number_of(self.given[name]) if name in self.given else 0

    @property
    def _session(self) -> int:
        return self.scene.session.number


def _listed(reading: Reading, wanted: Wanted) -> str:
    tasks = reading.page(wanted, _LISTED, by_urgency=True)
    left = reading.count(wanted) - len(tasks)
    more = f"\n…and {left} more. To narrow it, use list with a status or a query." if left else ""
    return wording.listing(reading, tasks) + more
