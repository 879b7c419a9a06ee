"""The server's stores on the database under test, and the values that the cases share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import pytest

from treadle.core.entries import Asked, Body, Ended, Entry, Question, Reply, Started
from treadle.core.errors import Code, TreadleError
from treadle.core.model import Usage
from treadle.core.records import SessionKey, SessionRecord
from treadle.core.units import DAY
from treadle.store.agents import SqlAgentStore
from treadle.store.api_keys import KeyStore
from treadle.store.audit import AuditStore
from treadle.store.database import Database
from treadle.store.graph.store import GraphStore
from treadle.store.messaging.letters import LetterStore
from treadle.store.messaging.shared import SharedStore
from treadle.store.messaging.topics import TopicStore
from treadle.store.schedules import ScheduleStore
from treadle.store.scope import acting_user
from treadle.store.sessions import SessionStore
from treadle.store.tasks.store import TaskStore

THEN = 20_000.0 * DAY  # the start of a day that is long past
DONE = Ended("completed")
AWKWARD = (
    *("a\0b", "\x01", "\x01\x01", "\x01\x02\0", "🧵 织布 é", "'); --", '"\\', "\\u0000"),
    *("?,?1,:a,$1,%s", "{a,b}", "NULL", "Z ", "".join(f"{n * n:x}" for n in range(280))),
)


class Stores:
    def __init__(self, database: Database) -> None:
        self.database, self.sessions = database, SessionStore(database)
        self.turns, self.usage = self.sessions.turns, self.sessions.usage
        self.removal, self.agents = self.sessions.removal, SqlAgentStore(database)
        self.keys, self.audit = KeyStore(database), AuditStore(database)
        self.schedules, self.letters = ScheduleStore(database), LetterStore(database)
        self.topics, self.shared = TopicStore(database), SharedStore(database)
        self.tasks, self.graph = TaskStore(database), GraphStore(database)

    async def append(self, session: SessionRecord, *bodies: Body, turn: int = 0) -> SessionRecord:
        """A second apart. They begin a turn, unless one is named."""
        first = session.last_seq + 1
        entries = [Entry(n, turn or first, THEN + n, body) for n, body in enumerate(bodies, first)]
        return await self.sessions.append(session, entries, 1, is_live=True)

    async def talk(self, owner: str = "ann", name: str = "s", key: str = "") -> SessionRecord:
        """A new session with one whole turn."""
        return await self.append(blank(owner, name), started(key=key), reply(), DONE)

    async def get(self, session: SessionRecord) -> SessionRecord | None:
        return await self.sessions.get(key_of(session))

    async def bodies(self, session: SessionRecord) -> list[Body]:
        return [entry.body async for entry in self.sessions.entries(session)]

    async def count(self, table: str) -> int:
        query = f"SELECT count(*) FROM {table}"
        return int(await self.database.read(lambda db: db.execute(query).fetchall()[0][0]))


class Cases:
    def open(self, folder: Path) -> Database:
        """An empty store for a new folder, and the same store for the same folder again."""
        raise NotImplementedError("Give your subclass of StoreContract a method open(folder).")


@asynccontextmanager
async def opened(opener: Callable[[Path], Database], folder: Path) -> AsyncIterator[Stores]:
    database = await asyncio.to_thread(opener, folder)
    try:
        await database.fleet.join()
        yield Stores(database)
    finally:
        await database.aclose()


def case(check: Callable[[Any, Stores], Awaitable[None]]) -> Callable[[Any, Path], None]:
    """A test on an empty store, which needs no plug-in of pytest's."""

    def test(self: Cases, tmp_path: Path) -> None:
        async def run() -> None:
            async with opened(self.open, tmp_path) as stores:
                await check(self, stores)

        asyncio.run(run())

    return test


@contextmanager
def refused(code: Code) -> Iterator[None]:
    with pytest.raises(TreadleError) as raised:
        yield
    assert raised.value.code is code, raised.value.message


@contextmanager
def acting_for(user: str) -> Iterator[None]:
    """As in that user's call."""
    token = acting_user.set(user)
    try:
        yield
    finally:
        acting_user.reset(token)


def blank(owner: str = "ann", name: str = "s", **fields: Any) -> SessionRecord:
    return SessionRecord(0, owner, name, "", THEN, THEN, **fields)


def key_of(session: SessionRecord) -> SessionKey:
    return SessionKey(session.owner, session.id)


def started(text: str = "Hi", key: str = "", agent: str = "a") -> Started:
    return Started(agent, "revision", Question(text, key=key))


def reply(text: str = "Hello", cost: float | None = 0.25, model: str = "m") -> Reply:
    return Reply("p", model, "frame", 1, text, usage=Usage(10, 5, 2, 1), cost=cost)


def asked(name: str) -> Asked:
    return Asked(name, "approval", "call", "refund", "{}", "May I?")
