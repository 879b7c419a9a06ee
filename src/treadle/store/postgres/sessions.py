"""What replicas need of sessions: an append in one statement, and taking over orphans."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
import psycopg

from treadle.core.entries import (
    MESSAGE_TYPES,
    Asked,
    Decided,
    Ended,
    Entry,
    Queued,
    RunBegun,
    Started,
)
from treadle.core.errors import Code, TreadleError
from treadle.core.records import Charge, SessionKey, SessionRecord
from treadle.store.database import Database
from treadle.store.postgres.connection import Plain, PostgresConnection, escaped, scope_of
from treadle.store.postgres.database import PostgresDatabase
from treadle.store.scope import acting_user
from treadle.store.sql import Listed

_ADOPTED_AT_ONCE = 200
_OPEN = "deleted_at IS NULL AND number IN (SELECT id_session FROM turns WHERE outcome IS NULL)"
# By families, so that a run and its steps mostly go to one replica. A session that waits for its
# row is being written, and so has an owner.
_ADOPT = f"""
    UPDATE sessions SET holder = ?1, epoch = epoch + 1 WHERE number IN (
        SELECT number FROM sessions WHERE {_OPEN} AND holder != ?1 AND NOT is_alive(holder)
        ORDER BY coalesce(nullif(root, 0), number), number LIMIT {_ADOPTED_AT_ONCE}
        FOR NO KEY UPDATE SKIP LOCKED)
"""
_AMONG = "number IN (SELECT value FROM json_each(?))"
_SECONDS = "extract(epoch FROM now())"
_FOLLOW = f"""
    UPDATE sessions SET followed_until = {_SECONDS} + 30 WHERE number IN (
        SELECT number FROM sessions WHERE {_AMONG} AND followed_until < {_SECONDS} + 15
        FOR NO KEY UPDATE SKIP LOCKED)
"""


class Head(NamedTuple):
    last_seq: int
    epoch: int


class Leases:
    def __init__(self, database: Database) -> None:
        assert isinstance(database, PostgresDatabase)
        self._database, self._fleet = database, database.fleet

    async def append(
        self,
        before: SessionRecord,
        after: SessionRecord,
        entries: Sequence[Entry],
        charges: Sequence[Charge],
    ) -> int:
        """As `append_to_sqlite`. What is written to another replica's turn is told to that."""
        scope, replica = scope_of(acting_user.get()), self._fleet.number

        @cache  # by these very bytes the database knows a change that it has already
        def sealed() -> list[bytes]:
            return [
                self._database.sealer.seal(msgspec.json.encode(entry.body)) for entry in entries
            ]

        def call(db: PostgresConnection) -> int:
            bodies = sealed()
            rows = [_row(entry, len(body)) for entry, body in zip(entries, bodies, strict=True)]
            session = msgspec.structs.asdict(after) | {
                "metadata": "" if before.number else msgspec.json.encode(after.metadata).decode(),
                "models": msgspec.json.encode(after.models).decode(),
            }
            change = {
                "session": _escaped(session),
                "before": before.last_seq,
                "messages": after.messages - before.messages,
                "entries": rows,
                "charges": [_charge(charge) for charge in charges],
                "replica": replica,
                "notifies": after.holder != replica and any(entry.turn for entry in entries),
            }
            values = scope, msgspec.json.encode(change).decode(), Plain(b"".join(bodies))
            try:
                return int(
                    db.execute("SELECT append_entries(?, ?::jsonb, ?)", values).fetchone()[0]
                )
            except psycopg.errors.UniqueViolation:
                message = "Another replica has just used this key. Send the request again."
                raise TreadleError(Code.UNAVAILABLE, message, "key_taken") from None

        return await self._database.run(call, is_scoped=False)

    async def adopt(self, running: Collection[int]) -> list[SessionKey]:
        """Takes over dead replicas' sessions. Lists its own with open turns, but `running`."""
        idle = f"SELECT owner, id FROM sessions WHERE {_OPEN} AND holder = ? AND NOT {_AMONG}"

        def adopt(db: PostgresConnection) -> list[Any]:
            if self._fleet.knows_who_lives:
                db.execute(_ADOPT, [self._fleet.number])
            return db.execute(
                f"{idle} ORDER BY number", (self._fleet.number, Listed(running))
            ).fetchall()

        rows = await self._database.run(adopt) if self._fleet.is_present else []
        return [SessionKey(*row) for row in rows]

    async def follow(self, numbers: Collection[int]) -> None:
        """For a while, whoever writes to these tells the other replicas."""
        if numbers:
            await self._database.run(lambda db: db.execute(_FOLLOW, [Listed(numbers)]))

    async def heads(self, numbers: Collection[int]) -> dict[int, Head]:
        query = f"SELECT number, last_seq, epoch FROM sessions WHERE {_AMONG}"
        rows = (
            await self._database.run(lambda db: db.execute(query, [Listed(numbers)]))
            if numbers
            else ()
        )
        return {number: Head(*head) for number, *head in rows}


def _row(entry: Entry, size: int) -> dict[str, Any]:
    body = entry.body
    row: dict[str, Any] = {"seq": entry.seq, "turn": entry.turn, "at": entry.at, "size": size}
    row["is_message"] = isinstance(body, MESSAGE_TYPES)
    match body:
        case Queued() | Started():
            row |= {"mark": "turn", "name": body.agent_id, "detail": body.question.key or None}
        case Ended():
            row |= {"mark": "end", "name": body.outcome}
        case RunBegun():
            row |= {"mark": "run", "name": body.workflow, "detail": body.type}
        case Asked() | Decided():
            row |= {"mark": "asked" if isinstance(body, Asked) else "decided", "name": body.id}
    return _escaped(row)


def _charge(charge: Charge) -> dict[str, Any]:
    fields = charge._asdict()
    return _escaped(msgspec.structs.asdict(fields.pop("usage")) | fields)


def _escaped(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: escaped(each) if isinstance(each, str) else each for name, each in fields.items()}
