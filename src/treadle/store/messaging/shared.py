"""Shared memory: values with versions, in spaces that each belong to one user."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from treadle.core.errors import Code, TreadleError
from treadle.spec.messaging import SharedMemorySpec
from treadle.store.database import Database
from treadle.store.messaging.paging import delete_all
from treadle.store.rows import LAST_SEQ, row_id
from treadle.store.sql import Connection, Secret, page

CONFLICT = "version_conflict"
_IN_SPACE = "owner = ? AND run = ? AND namespace = ? AND agent = ?"
_COLUMNS = "number, key, version, created_by, created_at, updated_by, updated_at, metadata, value"


class Space(NamedTuple):
    owner: str
    run: int  # from `run_number`; 0 for what outlasts runs
    namespace: str
    agent: str = ""


class Value(NamedTuple):
    number: int  # higher for each write
    key: str
    version: int
    created_by: str
    created_at: float
    updated_by: str
    updated_at: float
    metadata: dict[str, str]
    value: bytes


class Write(NamedTuple):
    key: str
    value: bytes
    by: str
    metadata: dict[str, str]
    expected: int | None = None  # the version that the key must have; 0 if it must be missing
    receipt: tuple[int, str] | None = None  # a session, and the key of the tool call in it


def run_number(session: int, turn: int) -> int:
    return row_id(session, turn)


class SharedStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(self, space: Space, write: Write, limits: SharedMemorySpec) -> int:
        """Returns the new version."""
        outcome = await self._database.write(lambda db: _put(db, space, write, limits))
        if isinstance(outcome, TreadleError):
            raise outcome
        return outcome

    async def get(self, space: Space, key: str) -> Value | None:
        query = f"SELECT {_COLUMNS} FROM shared_values WHERE {_IN_SPACE} AND key = ?"
        return next(map(_value, await self._rows(query, *space, key)), None)

    async def delete(self, space: Space, key: str, expected: int | None) -> int:
        """Returns the version that it had, or 0 if it was missing."""
        where = f"FROM shared_values WHERE {_IN_SPACE} AND key = ?"

        def write(db: Connection) -> int:
            rows = db.execute(f"SELECT version {where}", (*space, key)).fetchall()
            if rows and expected in (None, rows[0][0]):
                db.execute(f"DELETE {where}", (*space, key))
            return int(rows[0][0]) if rows else 0

        version = await self._database.write(write)
        if version and expected not in (None, version):
            raise conflict(version, expected)
        return version

    async def keys(self, space: Space) -> list[str]:
        query = f"SELECT key FROM shared_values WHERE {_IN_SPACE} ORDER BY key"
        return [key for (key,) in await self._rows(query, *space)]

    async def totals(self, space: Space) -> tuple[int, int]:
        """The keys and bytes of the namespace, of all agents together."""
        query = "SELECT count(*), coalesce(sum(size), 0) FROM shared_values"
        where = "WHERE owner = ? AND run = ? AND namespace = ?"
        ((keys, size),) = await self._rows(f"{query} {where}", *space[:3])
        return keys, size

    async def last_number(self, space: Space) -> int:
        query = f"SELECT coalesce(max(number), 0) FROM shared_values WHERE {_IN_SPACE}"
        return int((await self._rows(query, *space))[0][0])

    async def written_after(self, space: Space, number: int) -> list[Value]:
        query = f"SELECT {_COLUMNS} FROM shared_values WHERE {_IN_SPACE} AND number > ? ORDER BY 1"
        rows = await self._database.read(lambda db: page(db, query, (*space, number), "value"))
        return list(map(_value, rows))

    async def of_user(self, owner: str, after: int) -> list[tuple[dict[str, str], Value]]:
        """A page, each with where it is."""
        session = "(SELECT id FROM sessions s WHERE s.number = session) AS session_id"
        query = (
            f"SELECT namespace, agent, {session}, run & {LAST_SEQ}, {_COLUMNS} FROM shared_values "
            "WHERE owner || '' = ? AND number > ? ORDER BY number"
        )
        rows = await self._database.read(lambda db: page(db, query, (owner, after), "value"))
        names = ("namespace", "agent", "session", "turn")
        return [
            ({n: str(cell) for n, cell in zip(names, row, strict=False) if cell}, _value(row[4:]))
            for row in rows
        ]

    async def agent_of_turn(self, owner: str, session: int, turn: int) -> str:
        query = "SELECT agent_id FROM turns WHERE id = ? AND owner = ?"
        rows = await self._rows(query, row_id(session, turn), owner)
        return str(rows[0][0]) if rows else ""

    async def clear(self, owner: str, run: int) -> None:
        await delete_all(self._database, "shared_values", "owner = ? AND run = ?", owner, run)

    async def erase(self, owner: str) -> None:
        """Receipts go with their sessions."""
        await delete_all(self._database, "shared_values", "owner = ?", owner)

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self._database.read(lambda db: db.execute(query, values).fetchall())


def _put(
    db: Connection, space: Space, write: Write, limits: SharedMemorySpec
) -> int | TreadleError:
    """A refusal is returned, as raising it would roll its neighbours in the commit back."""
    receipts = "SELECT version FROM shared_receipts WHERE session = ? AND key = ?"
    if write.receipt and (done := db.execute(receipts, write.receipt).fetchall()):
        return int(done[0][0])
    session, now, metadata = space.run >> 32, time.time(), msgspec.json.encode(write.metadata)
    in_sight = "SELECT 1 FROM sessions WHERE number = ? AND owner = ? AND deleted_at IS NULL"
    if session and not db.execute(in_sight, (session, space.owner)).fetchall():
        return session_is_gone()
    where, at = f"FROM shared_values WHERE {_IN_SPACE} AND key = ?", (*space, write.key)
    old = db.execute(f"SELECT version, size, created_by, created_at {where}", at).fetchall()
    version, old_size, *created = old[0] if old else (0, 0, write.by, now)
    if write.expected not in (None, version):
        return conflict(version, write.expected)
    size = len(write.value) + len(metadata)
    sums = "SELECT count(*), coalesce(sum(size), 0) FROM shared_values WHERE owner = ? AND run = ?"
    ((keys, total),) = db.execute(sums, space[:2]).fetchall()
    if not old and keys >= limits.key_count:
        return out_of_keys(limits)
    if size > old_size and total - old_size + size > limits.total_bytes:
        return out_of_bytes(limits)
    db.execute(f"DELETE {where}", at)
    row = *space, session or None, size, write.key, version + 1, *created, write.by, now
    db.execute(
        f"INSERT INTO shared_values VALUES (NULL{', ?' * 14})",
        (*row, Secret(metadata.decode()), write.value),
    )
    if write.receipt:
        receipt = *write.receipt, space.owner, version + 1
        db.execute("INSERT INTO shared_receipts VALUES (?, ?, ?, ?)", receipt)
    return int(version + 1)


def _value(row: Sequence[Any]) -> Value:
    return Value._make((*row[:-2], msgspec.json.decode(row[-2]), row[-1]))


def conflict(version: int, expected: int | None) -> TreadleError:
    state = f"has version {version}" if version else "is missing"
    message = f"The key {state}, and version {expected} was expected. Read it, and try again."
    return TreadleError(Code.ABORTED, message, CONFLICT)


def session_is_gone() -> TreadleError:
    return TreadleError(Code.NOT_FOUND, "The run's session was deleted.")


def out_of_keys(limits: SharedMemorySpec) -> TreadleError:
    return _full(f"{limits.key_count:,} keys", "key_count")


def out_of_bytes(limits: SharedMemorySpec) -> TreadleError:
    return _full(f"{limits.total_bytes:,} bytes", "total_bytes")


def _full(amount: str, key: str) -> TreadleError:
    message = f"Shared memory is full: it takes {amount} (shared_memory.{key}). Free some of it."
    return TreadleError(Code.RESOURCE_EXHAUSTED, message)
