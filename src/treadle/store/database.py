"""What every part of the store needs of a database."""

import asyncio
from abc import ABC, abstractmethod
from typing import TypeVar

from treadle.store.fleet import Fleet
from treadle.store.sql import Work

T = TypeVar("T")
_ROWS_A_COMMIT = 2_000


class Database(ABC):
    """Work runs in a thread. A failure of the database is a TreadleError."""

    location: str  # for people, so with no password
    is_encrypted: bool
    indexes_words = True  # if not, the store holds no full-text index and no vectors
    fleet = Fleet()

    @property
    @abstractmethod
    def problem(self) -> str:
        """Why it takes no writes now. Empty if it does."""

    @abstractmethod
    async def write(self, work: Work[T]) -> T:
        """One transaction, as if alone. Returns once it is on disk. `work` may be run again."""

    def begin_write(self, work: Work[T]) -> asyncio.Future[T]:
        """As `write`, but it goes on whatever happens to the caller."""
        return asyncio.ensure_future(self.write(work))

    @abstractmethod
    async def read(self, work: Work[T]) -> T: ...

    @abstractmethod
    async def version(self) -> int: ...

    @abstractmethod
    async def aclose(self) -> None: ...

    async def probe(self) -> None:  # noqa: B027
        """Find out whether there is still a `problem`."""

    async def empty_wal(self) -> bool:
        """Leaves no older version of any page on disk. False if a reader still needs some."""
        return True

    async def drop_older(self, table: str, before: float) -> None:
        """In short commits, from a table whose `number` grows with its `at`."""
        oldest = f"SELECT number, at FROM {table} ORDER BY number LIMIT {_ROWS_A_COMMIT}"
        old = f"SELECT number FROM ({oldest}) oldest WHERE at < ?"
        query = f"DELETE FROM {table} WHERE number IN ({old})"
        while await self.read(lambda db: db.execute(old, (before,)).fetchall()):
            await self.write(lambda db: db.execute(query, (before,)).rowcount)
