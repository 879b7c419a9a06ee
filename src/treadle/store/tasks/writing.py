"""Changes to one user's rows, inside a transaction. The rules are in editing.py."""

import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from treadle.core.errors import Code, TreadleError
from treadle.store.sql import Connection, Secret
from treadle.store.tasks.reading import Reading, rank_of
from treadle.store.tasks.records import (
    KEPT_CHANGES,
    MOST_BOARDS,
    MOST_LINKS,
    MOST_TASKS,
    Board,
    Details,
    Link,
    Task,
)


class Writing(Reading):
    def __init__(self, db: Connection, owner: str, agent: str) -> None:
        super().__init__(db, owner)
        self._agent, self._now = agent, time.time()

    def once(self, session: int, key: str, work: Callable[[], list[Task]]) -> list[Task]:
        """With the same key again, returns the same tasks as they are now, and does nothing."""
        if (earlier := self.receipt(session, key)) is not None:
            return earlier
        tasks = work()
        numbers = msgspec.json.encode([task.number for task in tasks])
        query = (
            "INSERT INTO task_receipts (owner, key, tasks, session) "
            "SELECT ?, ?, ?, number FROM sessions WHERE number = ?"
        )
        self._rows(query, key, numbers, session)
        return tasks

    def drop_receipt(self, session: int, key: str) -> None:
        query = "DELETE FROM task_receipts WHERE owner = ? AND session = ? AND key = ?"
        self._rows(query, session, key)

    def add_board(self, board: Board) -> Board:
        board.check()
        if self.find_board(board.id):
            raise TreadleError(Code.ALREADY_EXISTS, f'There is already a board "{board.id}".')
        if self._rows("SELECT count(*) FROM task_boards WHERE owner = ?")[0][0] >= MOST_BOARDS:
            message = f"A user may have {MOST_BOARDS:,} boards. Use one of those."
            raise TreadleError(Code.RESOURCE_EXHAUSTED, message)
        board = replace(board, name=board.name or board.id, created_at=self._now)
        self._rows("INSERT INTO task_boards VALUES (?, ?, ?)", board.id, msgspec.json.encode(board))
        return board

    def _insert(self, board: str, details: Details) -> int:
        number = self._next("last_task")
        values = {"number": number, "board": board, **columns_of(details)}
        values |= {"created_at": self._now, "updated_at": self._now, "reason": Secret()}
        query = f"INSERT INTO tasks (owner, {', '.join(values)}) VALUES (?{', ?' * len(values)})"
        self._rows(query, *values.values())
        self._log(board, number, "created")
        return number

    def _set(self, number: int, **values: object) -> None:
        values["updated_at"] = self._now
        changes = ", ".join(f"{name} = ?" for name in values)
        query = f"UPDATE tasks SET {changes} WHERE owner = ? AND number = ?"
        self._db.execute(query, (*values.values(), self._owner, number))

    def _remove(self, number: int) -> None:
        self._rows("DELETE FROM task_links WHERE owner = ? AND task = ?", number)
        self._rows("DELETE FROM task_links WHERE owner = ? AND other = ?", number)
        self._rows("DELETE FROM tasks WHERE owner = ? AND number = ?", number)

    def _put_link(self, board: str, link: Link) -> Link:
        """In place of any other from that task to that one."""
        link = replace(link, created_at=self._now, created_by=link.created_by or self._agent)
        self._drop_link(link.task, link.other)
        values = (link.task, link.other, board, link.kind, msgspec.json.encode(link))
        self._rows("INSERT INTO task_links VALUES (?, ?, ?, ?, ?, ?)", *values)
        return link

    def _drop_link(self, task: int, other: int) -> bool:
        query = "DELETE FROM task_links WHERE owner = ? AND task = ? AND other = ? RETURNING 1"
        return bool(self._rows(query, task, other))

    def _require_room(self, board: str, tasks: int, links: int) -> None:
        for table, noun, more, most in (
            ("tasks", "tasks", tasks, MOST_TASKS),
            ("task_links", "dependencies", links, MOST_LINKS),
        ):
            query = f"SELECT count(*) FROM {table} WHERE owner = ? AND board = ?"
            if more and self._rows(query, board)[0][0] + more > most:
                raise TreadleError(
                    Code.RESOURCE_EXHAUSTED,
                    f"A board may hold {most:,} {noun}. Use another board, or have the user "
                    "delete finished tasks with `treadle tasks delete`.",
                )

    def _settle(self, board: str) -> None:
        """Works out anew which tasks wait."""
        graph = self.graph(board)
        query = "SELECT number FROM tasks WHERE owner = ? AND board = ? AND waits"
        waiting, waited = graph.waiting(), {number for (number,) in self._rows(query, board)}
        for number in sorted(waiting ^ waited):
            self._set(number, waits=number in waiting)
            if number in graph.unfinished:
                self._log(board, number, "blocked" if number in waiting else "unblocked")

    def _log(self, board: str, task: int, action: str) -> None:
        number = self._next("last_change")
        values = (number, board, task, action, self._agent, self._now)
        self._rows("INSERT INTO task_changes VALUES (?, ?, ?, ?, ?, ?, ?)", *values)
        stale = "DELETE FROM task_changes WHERE owner = ? AND number = ?"
        self._rows(stale, number - KEPT_CHANGES)

    def _next(self, counter: str) -> int:
        self._rows("INSERT INTO task_counters VALUES (?, 0, 0) ON CONFLICT DO NOTHING")
        step = f"UPDATE task_counters SET {counter} = {counter} + 1 WHERE owner = ?"
        return int(self._rows(f"{step} RETURNING {counter}")[0][0])


def columns_of(details: Details) -> dict[str, object]:
    details.check()
    words = "\n".join((details.title, *details.texts.values(), *details.tags)).casefold()
    return {
        "priority": rank_of(details.priority),
        "category": details.category,
        "assignee": details.assignee,
        "words": Secret(words),
        "details": msgspec.json.encode(details),
    }
