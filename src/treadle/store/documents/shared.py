"""One index of documents on PostgreSQL, in the tables that its schema/08 describes."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from treadle.core.errors import Code, TreadleError
from treadle.store.database import Database
from treadle.store.documents.catalogue import Catalogue, Document
from treadle.store.sql import Connection, Secret, Work

TOPIC = "documents"  # whose names are the keys of indexes
_NEXT = "nextval('document_numbers')"
_UPSERT = (
    "INSERT INTO document_indexes VALUES (?, 'sqlite', ?) "
    "ON CONFLICT (key) DO UPDATE SET used_at = excluded.used_at"
)


class Report(msgspec.Struct, frozen=True):
    """From the replica that writes the index."""

    taken: int = 0  # the last request that it has heard
    is_current: bool = False
    files: int = 0
    unread: int = 0
    failure: str = ""
    problems: Sequence[str] = ()


class State(NamedTuple):
    term: int = 0
    change: int = 0
    asked: int = 0
    forced: int = 0
    answered: int = 0
    report: Report = Report()


class SharedCatalogue(Catalogue):
    """It may write once it has taken over, and until another does."""

    def __init__(self, database: Database, key: str) -> None:
        super().__init__(database)
        self.key, self.term = key, 0

    async def state(self) -> State:
        query = f"SELECT {', '.join(State._fields)} FROM document_indexes WHERE key = ?"

        def read(db: Connection) -> State:
            if not (row := db.execute(query, (self.key,)).fetchone()):
                return State()
            return State(*row[:-1])._replace(
                report=msgspec.json.decode(row[-1] or b"{}", type=Report)
            )

        return await self._database.read(read)

    async def documents(self, key: str) -> dict[str, Document]:
        return await self._database.read(lambda db: _documents(db, key, 0))

    async def updated(self, known: dict[str, Document], change: int) -> dict[str, Document]:
        """From the documents as they were at that change, or later."""
        count = "SELECT count(*) FROM documents WHERE index_key = ?"

        def read(db: Connection) -> dict[str, Document]:
            db.execute("BEGIN")
            try:
                every = known | _documents(db, self.key, change)
                are_all_there = db.execute(count, (self.key,)).fetchone()[0] == len(every)
                return every if are_all_there else _documents(db, self.key, 0)
            finally:
                db.rollback()

        return await self._database.read(read)

    async def ask(self, *, force: bool) -> None:
        """The replica that writes the index, to look at its files again."""
        forced = ", forced = asked + 1" if force else ""
        await self._set(f"asked = asked + 1{forced}")

    async def take_over(self) -> None:
        self.term = await self._set(f"term = {_NEXT}, report = NULL")

    async def tell(self, report: Report) -> None:
        query = (
            "UPDATE document_indexes SET report = ?, answered = greatest(answered, ?) WHERE key = ?"
        )
        values = msgspec.json.encode(report), report.taken if report.is_current else 0, self.key
        await self.write(lambda db: db.execute(query, values))
        self._database.fleet.tell(TOPIC, self.key)

    async def change(self, key: str, saved: Sequence[Document], gone: Sequence[str] = ()) -> None:
        paths = [(key, Secret(path)) for path in (*gone, *(each.path for each in saved))]
        count = f"UPDATE document_indexes SET change = {_NEXT} WHERE key = ? RETURNING change"

        def write(db: Connection) -> None:
            (change,) = db.execute(count, (key,)).fetchone()
            db.executemany("DELETE FROM documents WHERE index_key = ? AND path = ?", paths)
            db.executemany(
                "INSERT INTO documents VALUES (?, ?, ?, ?, ?)",
                [(key, Secret(d.path), d.version, change, msgspec.json.encode(d)) for d in saved],
            )

        await self.write(write)
        self._database.fleet.tell(TOPIC, key)

    async def drop_if_unused(self, since: float) -> bool:
        query, values = (
            "DELETE FROM document_indexes WHERE key = ? AND used_at < ?",
            (self.key, since),
        )
        return await self._database.write(lambda db: db.execute(query, values).rowcount > 0)

    async def write(self, work: Work[object]) -> None:
        """A replica that was paused may not know yet that it has lost the index."""
        query = "SELECT 1 FROM document_indexes WHERE key = ? AND term = ?"

        def fenced(db: Connection) -> None:
            if not db.execute(query, (self.key, self.term)).fetchall():
                raise TreadleError(Code.ABORTED, "Another replica has taken over the indexing.")
            work(db)

        await self._database.write(fenced)

    async def _set(self, assignments: str) -> int:
        """Returns the term."""
        query = f"UPDATE document_indexes SET {assignments} WHERE key = ? RETURNING term"

        def write(db: Connection) -> int:
            db.execute(_UPSERT, (self.key, time.time()))
            return int(db.execute(query, (self.key,)).fetchone()[0])

        term = await self._database.write(write)
        self._database.fleet.tell(TOPIC, self.key)
        return term


def _documents(db: Connection, key: str, after: int) -> dict[str, Document]:
    rows = db.execute("SELECT body FROM documents WHERE index_key = ? AND change > ?", (key, after))
    decoded = (msgspec.json.decode(body, type=Document) for (body,) in rows)
    return {each.path: each for each in decoded}
