"""The rules of a board. A method that raises leaves the transaction to be rolled back."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from treadle.core.errors import Code, TreadleError, invalid
from treadle.spec.tasks import DEEPEST
from treadle.store.sql import Secret
from treadle.store.tasks.records import (
    FINISHED,
    TEXT_BYTES,
    Board,
    Link,
    Status,
    Step,
    Task,
    Wanted,
    id_of,
    ids_of,
    refusal,
    require_size,
)
from treadle.store.tasks.writing import Writing, columns_of


class Editing(Writing):
    def add(
        self,
        board: str,
        steps: Sequence[Step],
        parent: int = 0,
        after: Sequence[int] = (),
        depth: int = DEEPEST,
    ) -> list[Task]:
        """The steps that are under no other go under `parent`, and wait for `after`."""
        if parent:
            self._require_open_parent(self._on(board, parent))
        outside = [self._on(board, number).number for number in set(after)]
        links = sum(len(step.after) + len(outside) * (step.under is None) for step in steps)
        self._require_room(board, len(steps), links)
        if not self.find_board(board):
            self.add_board(Board(board))
        made = [self._insert(board, step.details) for step in steps]
        for number, step in zip(made, steps, strict=True):
            self._set(number, parent=parent if step.under is None else made[step.under])
            for other in [made[i] for i in step.after] + (outside if step.under is None else []):
                self._put_link(board, Link(number, other))
        self._check(board, made, depth)
        return self.those(made)

    def edit(self, number: int, changes: Mapping[str, Any]) -> Task:
        """`changes` are fields of Details."""
        task = self.task(number)
        if (details := replace(task.details, **changes)) != task.details:
            self._set(number, **columns_of(details))
            self._log(task.board, number, "updated")
        return self.task(number)

    def adopt(self, number: int, parent: int, depth: int = DEEPEST) -> Task:
        """With a parent of 0, it goes to the top."""
        task = self.task(number)
        if parent != task.parent:
            above = parent and self._on(task.board, parent)
            if above and task.status not in FINISHED:
                self._require_open_parent(above)
            family = self.graph(task.board).family(number)
            self._set(number, parent=parent)
            self._log(task.board, number, "updated")
            self._check(task.board, family, depth)
        return self.task(number)

    def link(self, link: Link) -> Link:
        require_size(500, metadata=link.metadata, created_by=link.created_by)
        if link.task == link.other:
            raise invalid(f"{id_of(link.task)} cannot depend on itself.")
        if link.kind == "parent_child":
            self.adopt(link.task, link.other)
            return link
        board = self.task(link.task).board
        self._on(board, link.other)
        self._require_room(board, 0, int(not self._drop_link(link.task, link.other)))
        link = self._put_link(board, link)
        self._log(board, link.task, "updated")
        self._check(board, (), DEEPEST)
        return link

    def unlink(self, number: int, other: int) -> None:
        task = self.task(number)
        if self._drop_link(number, other):
            self._log(task.board, number, "updated")
            self._settle(task.board)
        elif task.parent == other:
            self.adopt(number, 0)
        else:
            raise TreadleError(Code.NOT_FOUND, f"{task.id} does not depend on {id_of(other)}.")

    def claim(self, number: int, session: int = 0) -> Task:
        """A session that holds it already keeps it."""
        task = self.task(number)
        if session and task.session == session:
            return task
        if task.status == "in_progress":
            raise refusal(
                f"{task.id} is already claimed{task.claimer and f' by {task.claimer}'}. Take "
                "another task. If that work was abandoned, set its status to open first."
            )
        self._require_free(task)
        if task.status != "open":
            raise refusal(f"{task.id} is {task.status}. To claim it, set its status to open first.")
        if self._agent and task.details.assignee not in ("", self._agent):
            raise refusal(f"{task.id} is assigned to {task.details.assignee}. Take another task.")
        for lane in self.board(task.board).lanes:
            if lane.limit and self.count(Wanted(task.board, "in_progress")) >= lane.limit:
                raise refusal(
                    f"The board allows {lane.limit} in progress at once. Close or release one."
                )
        claim = {"session": session, "claimer": self._agent, "claimed_at": self._now}
        self._set(number, status="in_progress", reason=Secret(), **claim)
        self._log(task.board, number, "claimed")
        return self.task(number)

    def release(self, number: int, session_id: str = "") -> Task:
        task = self.task(number)
        if task.status != "in_progress":
            raise refusal(f"{task.id} is {task.status}, and nobody has claimed it.")
        if session_id and session_id != task.session_id:
            raise refusal(f"{task.id} is not this session's. Name no session to release it anyway.")
        return self.move(number, "open")

    def move(self, number: int, status: Status, reason: str = "", session: int = 0) -> Task:
        """Cancelling a task cancels its unfinished subtasks."""
        require_size(TEXT_BYTES, reason=reason)
        if status == "in_progress":
            return self.claim(number, session)
        task = self.task(number)
        if task.status in FINISHED:
            if status == task.status:
                return task
            if status != "open":
                raise refusal(f"{task.id} is {task.status}. Set its status to open first.")
            if task.parent:
                self._require_open_parent(self.task(task.parent))
        if status == "done":
            self._require_free(task)
        if status == "cancelled":
            graph = self.graph(task.board)
            for child in self.those(n for n in graph.family(number)[1:] if n in graph.unfinished):
                self._become(child, status, f"{task.id} was cancelled.")
        self._become(task, status, reason)
        self._settle(task.board)
        return self.task(number)

    def delete(self, number: int) -> None:
        """Its subtasks move up, which can make no cycle: they wait for less than before."""
        task = self.task(number)
        self._remove(number)
        self._log(task.board, number, "deleted")
        for child in task.children:
            self._set(child, parent=task.parent)
            self._log(task.board, child, "updated")
        self._settle(task.board)

    def _become(self, task: Task, status: Status, reason: str) -> None:
        ends = status in FINISHED
        claim = {"claimer": task.claimer, "claimed_at": task.claimed_at}  # says who finished it
        self._set(
            task.number,
            status=status,
            reason=Secret("" if status == "open" else reason),
            closed_at=self._now if ends else 0,
            session=0,
            **(claim if ends else {"claimer": "", "claimed_at": 0}),
        )
        is_release = (task.status, status) == ("in_progress", "open")
        action = "closed" if ends else "released" if is_release else "transitioned"
        self._log(task.board, task.number, action)

    def _check(self, board: str, placed: Sequence[int], depth: int) -> None:
        graph = self.graph(board)
        graph.require_no_cycle()
        graph.require_depth(placed, min(depth, DEEPEST))
        self._settle(board)

    def _on(self, board: str, number: int) -> Task:
        if (task := self.task(number)).board != board:
            raise refusal(f'{task.id} is on the board "{task.board}". Links stay within a board.')
        return task

    def _require_free(self, task: Task) -> None:
        if task.waits:
            blockers = ids_of(self.graph(task.board).blockers(task.number))
            raise refusal(f"{task.id} waits for {blockers}. Close or cancel what it waits for.")

    def _require_open_parent(self, parent: Task) -> None:
        if parent.status in FINISHED:
            raise refusal(f"The parent {parent.id} is {parent.status}. Set its status to open.")
