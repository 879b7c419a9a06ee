"""Queries about one user's tasks, inside a transaction."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.text import shorten
from treadle.store.sifting import opened
from treadle.store.sql import Connection, Listed, is_postgres
from treadle.store.tasks.graph import Graph
from treadle.store.tasks.records import (
    FINISHED,
    KEPT_CHANGES,
    PRIORITIES,
    STATUSES,
    Board,
    Change,
    Details,
    Link,
    Status,
    Task,
    Wanted,
    id_of,
)

_MOST_WORDS = 20
_FROM = (
    "FROM tasks t LEFT JOIN sessions s ON s.number = t.session AND s.deleted_at IS NULL "
    "WHERE t.owner = ?"
)
_LAPSED = "(t.session <> 0 AND s.number IS NULL)"
_STATUS = (
    f"CASE WHEN t.status <> 'open' AND NOT {_LAPSED} THEN t.status "
    "WHEN t.waits THEN 'blocked' ELSE 'open' END"
)
_CLAIMER = f"CASE WHEN {_LAPSED} THEN '' ELSE t.claimer END"
_COLUMNS = (
    f"t.number, t.board, t.parent, {_STATUS}, t.waits, coalesce(s.number, 0), coalesce(s.id, ''), "
    f"{_CLAIMER}, CASE WHEN {_LAPSED} THEN 0 ELSE t.claimed_at END, t.created_at, t.updated_at, "
    "t.closed_at, t.reason, t.details"
)


class Reading:
    def __init__(self, db: Connection, owner: str) -> None:
        self._db, self._owner = db, owner

    def find(self, number: int) -> Task | None:
        rows = self._rows(f"SELECT {_COLUMNS} {_FROM} AND t.number = ?", number)
        return self._task(rows[0]) if rows else None

    def task(self, number: int) -> Task:
        if task := self.find(number):
            return task
        raise TreadleError(Code.NOT_FOUND, f'There is no task "{id_of(number)}". List the tasks.')

    def those(self, numbers: Iterable[int]) -> list[Task]:
        """Without any that were deleted."""
        return list(filter(None, map(self.find, numbers)))

    def page(
        self, wanted: Wanted, limit: int, offset: int = 0, *, by_urgency: bool = False
    ) -> list[Task]:
        where, values = self._condition(wanted)
        order = "t.priority, t.number" if by_urgency else "t.number"
        query = f"SELECT t.number {_FROM} {where} ORDER BY {order} LIMIT ? OFFSET ?"
        return self.those(number for (number,) in self._rows(query, *values, limit, offset))

    def count(self, wanted: Wanted) -> int:
        where, values = self._condition(wanted)
        return int(self._rows(f"SELECT count(*) {_FROM} {where}", *values)[0][0])

    def lanes(self, board: str) -> dict[Status, list[int]]:
        found: dict[Status, list[int]] = {status: [] for status in STATUSES}
        query = f"SELECT t.number, {_STATUS} {_FROM} AND t.board = ? ORDER BY t.number"
        for number, status in self._rows(query, board):
            found[status].append(number)
        return found

    def graph(self, board: str) -> Graph:
        query = "SELECT number, parent, status FROM tasks WHERE owner = ? AND board = ? ORDER BY 1"
        rows = self._rows(query, board)
        links = "SELECT task, other FROM task_links WHERE owner = ? AND board = ? AND kind = ?"
        return Graph(
            {number: parent for number, parent, _ in rows},
            {number for number, _, status in rows if status not in FINISHED},
            sorted(self._rows(links, board, "blocks")),
        )

    def links_from(self, number: int) -> list[Link]:
        return self._links("task = ? ORDER BY other", number)

    def links_to(self, number: int) -> list[Link]:
        return self._links("other = ? ORDER BY task", number)

    def find_board(self, board: str) -> Board | None:
        rows = self._rows("SELECT body FROM task_boards WHERE owner = ? AND id = ?", board)
        return msgspec.json.decode(rows[0][0], type=Board) if rows else None

    def board(self, board: str) -> Board:
        if found := self.find_board(board):
            return found
        rows = self._rows("SELECT id FROM task_boards WHERE owner = ? ORDER BY id LIMIT 10")
        known = f"Yours include: {', '.join(row[0] for row in rows)}." if rows else "You have none."
        raise TreadleError(Code.NOT_FOUND, f'There is no board "{shorten(board, 100)}". {known}')

    def boards(self) -> list[Board]:
        rows = self._rows("SELECT body FROM task_boards WHERE owner = ? ORDER BY id")
        return [msgspec.json.decode(body, type=Board) for (body,) in rows]

    def after(self, number: int, limit: int) -> list[Task]:
        query = f"SELECT {_COLUMNS} {_FROM} AND t.number > ? ORDER BY t.number LIMIT ?"
        return list(map(self._task, self._rows(query, number, limit)))

    def last_change(self) -> int:
        rows = self._rows("SELECT last_change FROM task_counters WHERE owner = ?")
        return int(rows[0][0]) if rows else 0

    def changes(self, after: int, limit: int) -> list[Change]:
        if not 0 <= self.last_change() - after <= KEPT_CHANGES:
            raise TreadleError(
                Code.ABORTED,
                f"The stream fell {KEPT_CHANGES:,} changes behind, or the tasks were erased. "
                "Open it again, and list the tasks.",
            )
        query = (
            "SELECT number, board, task, action, agent, at FROM task_changes "
            "WHERE owner = ? AND number > ? ORDER BY number LIMIT ?"
        )
        return [Change(*row) for row in self._rows(query, after, limit)]

    def receipt(self, session: int, key: str) -> list[Task] | None:
        query = "SELECT tasks FROM task_receipts WHERE owner = ? AND session = ? AND key = ?"
        rows = self._rows(query, session, key)
        return self.those(msgspec.json.decode(rows[0][0])) if rows else None

    def _condition(self, wanted: Wanted) -> tuple[str, list[object]]:
        words = wanted.words.casefold().split(maxsplit=_MOST_WORDS)
        if len(words) > _MOST_WORDS:
            raise invalid(f"query may have at most {_MOST_WORDS} words.")
        where, values = _without_words(wanted)
        if not (words and is_postgres(self._db)):
            return where + " AND instr(t.words, ?) > 0" * len(words), [*values, *words]
        texts = opened(self._db, "words", f"{_FROM} {where}", (self._owner, *values))
        found = Listed(number for number, text in texts if all(word in text for word in words))
        return "AND t.number IN (SELECT value FROM json_each(?))", [found]

    def _links(self, where: str, number: int) -> list[Link]:
        rows = self._rows(f"SELECT body FROM task_links WHERE owner = ? AND {where}", number)
        return [msgspec.json.decode(body, type=Link) for (body,) in rows]

    def _task(self, row: Sequence[Any]) -> Task:
        query = "SELECT number FROM tasks WHERE owner = ? AND parent = ? ORDER BY number"
        children = tuple(number for (number,) in self._rows(query, row[0]))
        details = msgspec.json.decode(row[-1], type=Details)
        fields: list[Any] = [*row[:4], bool(row[4]), *row[5:-1], details, children]
        return Task(*fields)

    def _rows(self, query: str, *values: object) -> list[Any]:
        """The first parameter of every statement is the owner."""
        return list(self._db.execute(query, (self._owner, *values)).fetchall())


def _without_words(wanted: Wanted) -> tuple[str, list[object]]:
    terms: list[tuple[str, object]] = [
        ("t.board = ?", wanted.board),
        (f"{_STATUS} = ?", wanted.status),
        ("t.priority = ?", rank_of(wanted.priority)),
        ("t.priority <= ?", rank_of(wanted.at_least)),
        ("t.category = ?", wanted.category),
        (f"coalesce(nullif({_CLAIMER}, ''), t.assignee) = ?", wanted.assignee),
        ("t.assignee IN ('', ?)", wanted.free_for),
        ("t.session = ?", wanted.session),
        ("t.parent = ?", wanted.parent),
        ("t.status NOT IN ('cancelled', ?)", wanted.is_unfinished and "done"),
    ]
    given = [(term, value) for term, value in terms if value]
    return " ".join(f"AND {term}" for term, _ in given), [value for _, value in given]


def rank_of(priority: str) -> int:
    return PRIORITIES.index(priority) + 1 if priority else 0
