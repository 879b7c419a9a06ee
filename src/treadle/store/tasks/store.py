"""Whole transactions on one user's tasks."""

from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import TypeVar

from treadle.core.errors import Code, TreadleError
from treadle.store.database import Database
from treadle.store.fleet import Signals
from treadle.store.sql import Connection
from treadle.store.tasks.editing import Editing
from treadle.store.tasks.reading import Reading
from treadle.store.tasks.records import Change, Task

T = TypeVar("T")
_TABLES = ("task_changes", "task_links", "tasks", "task_boards")
_ROWS_A_COMMIT, _CHANGES_A_READ = 200, 20


class TaskStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._changes = Signals(database.fleet, "tasks")  # by owner
        self._is_closed = False

    async def read(self, owner: str, work: Callable[[Reading], T]) -> T:
        def in_one_view(db: Connection) -> T | TreadleError:
            db.execute("BEGIN")
            try:
                result = work(Reading(db, owner))
                db.execute("COMMIT")  # at a rollback, psycopg forgets its prepared statements
                return result
            except TreadleError as error:  # raising it here would cost the connection
                return error
            finally:
                db.rollback()

        if isinstance(outcome := await self._database.read(in_one_view), TreadleError):
            raise outcome
        return outcome

    async def write(self, owner: str, work: Callable[[Editing], T], agent: str = "") -> T:
        """`agent` is the name of the one that acts. `work` may be run twice."""
        try:
            return await self._database.write(lambda db: work(Editing(db, owner, agent)))
        finally:
            self._changes.fire(owner)

    async def follow(
        self, owner: str, cursor: int
    ) -> AsyncGenerator[tuple[Change, Task | None], None]:
        """Changes after `cursor`, each with its task as it is now. A slow reader holds one page."""

        def page(reading: Reading) -> list[tuple[Change, Task | None]]:
            changes = reading.changes(cursor, _CHANGES_A_READ)
            return [(change, reading.find(change.task)) for change in changes]

        signal = self._changes.of(owner)
        while True:
            changed = signal.next()
            if found := await self.read(owner, page):
                for each in found:
                    yield each
                cursor = found[-1][0].number
            elif self._is_closed:
                raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.")
            else:
                await changed.wait()

    def close(self) -> None:
        """Followers end once they have caught up."""
        self._is_closed = True
        self._changes.fire_here()

    async def erase(self, owner: str) -> None:
        """Receipts go with their sessions."""
        for table in _TABLES:
            while await self._database.write(partial(_erase_some, table, owner)):
                pass
        await self._database.write(partial(_erase_rest, owner))
        self._changes.fire(owner)


def _erase_some(table: str, owner: str, db: Connection) -> int:
    some = f"SELECT rowid FROM {table} WHERE owner = ? LIMIT {_ROWS_A_COMMIT}"
    return int(db.execute(f"DELETE FROM {table} WHERE rowid IN ({some})", (owner,)).rowcount)


def _erase_rest(owner: str, db: Connection) -> None:
    """At once, or a task that was made meanwhile would outlive the counter of its id."""
    for table in (*_TABLES, "task_counters"):
        db.execute(f"DELETE FROM {table} WHERE owner = ?", (owner,))
