"""Sessions and their journals."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from treadle.core.entries import (
    MESSAGE_TYPES,
    Asked,
    Decided,
    Ended,
    Entry,
    ModelCall,
    Queued,
    RunBegun,
    Started,
    Stepped,
    Switched,
    ToolStarted,
    cost_of,
)
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, SessionRecord, charge_for
from treadle.store.connection import Connection
from treadle.store.database import Database
from treadle.store.removal import Choice, Removal
from treadle.store.rows import DELETED, LAST_SEQ, UNFINISHED, WHOLE, read_page, row_id
from treadle.store.search import SearchIndex
from treadle.store.turns import TurnIndex
from treadle.store.usage import UsageStore, add_charge

_FIELDS = SessionRecord.__struct_fields__
_SELECT = f"SELECT {', '.join(_FIELDS)} FROM sessions"
_LIST_BYTES = 8 * 1024 * 1024
_AS_JSON = {
    _FIELDS.index(name): msgspec.json.Decoder(SessionRecord.__annotations__[name])
    for name in ("metadata", "models")
}


@dataclass(frozen=True)
class SessionFilter:
    owner: str  # empty for every user
    agent_id: str = ""
    backend: str = ""
    project_id: str = ""


class AgentCounts(NamedTuple):
    sessions: int = 0
    messages: int = 0


class Totals(NamedTuple):
    sessions: int
    users: int
    messages: int
    tool_calls: int
    tokens: int
    cost: float


class SessionStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.index, self.turns = SearchIndex(database), TurnIndex(database)
        self.removal, self.usage = Removal(database), UsageStore(database)

    async def get(self, key: SessionKey) -> SessionRecord | None:
        found = await self._select("WHERE owner = ? AND id = ? AND deleted_at IS NULL", *key)
        return found[0] if found else None

    async def or_successor(self, key: SessionKey) -> str:
        """For an id that the server chose: that of a session in its place, once it is deleted."""
        query = (
            "SELECT id, number, deleted_at FROM sessions WHERE owner = ?1 "
            "AND id BETWEEN ?2 AND ?2 || '_~' ORDER BY deleted_at NOT NULL, number DESC LIMIT 1"
        )
        for name, number, deleted_at in await self._rows(query, *key):
            return str(name) if deleted_at is None else f"{key.id}_{number}"
        return key.id

    async def numbered(self, number: int) -> SessionRecord | None:
        """Also a deleted one, until it is purged."""
        found = await self._select(f"WHERE number = ? AND {WHOLE}", number)
        return found[0] if found else None

    async def last_used(self, owner: str) -> SessionRecord | None:
        where = "WHERE owner = ? AND messages AND deleted_at IS NULL AND NOT root"
        return next(
            iter(await self._select(f"{where} ORDER BY updated_at DESC LIMIT 1", owner)), None
        )

    async def page(
        self, wanted: SessionFilter, offset: int, limit: int
    ) -> tuple[list[SessionRecord], int]:
        """Callers' own, the newest first, bounded in bytes too, and how many match in all."""
        terms = {
            "owner": wanted.owner,
            "agent_id": wanted.agent_id,
            "backend": wanted.backend,
            "metadata ->> 'project_id'": wanted.project_id,
        }
        given = (f"{term} = ?" for term, value in terms.items() if value)
        where = " AND ".join(["WHERE deleted_at IS NULL AND NOT root", *given])
        values = [value for value in terms.values() if value]
        order = "ORDER BY number DESC LIMIT ? OFFSET ?"
        records = await self._select(f"{where} {order}", *values, limit, offset)
        counted = await self._rows(f"SELECT count(*) FROM sessions {where}", *values)
        return records, counted[0][0]

    async def with_open_turns(self) -> list[SessionKey]:
        """The oldest first, so each comes before the sessions that it began."""
        rows = await self._rows(
            "SELECT owner, id FROM sessions WHERE deleted_at IS NULL "
            "AND number IN (SELECT id >> 32 FROM turns WHERE outcome IS NULL) ORDER BY number"
        )
        return [SessionKey(*row) for row in rows]

    async def counts_by_owner(self, limit: int) -> dict[str, int]:
        where = "WHERE deleted_at IS NULL AND NOT root GROUP BY owner ORDER BY 2 DESC LIMIT ?"
        return dict(await self._rows(f"SELECT owner, count(*) FROM sessions {where}", limit))

    async def totals(self) -> Totals:
        sums = ", ".join(f"coalesce(sum({name}), 0)" for name in Totals._fields[2:])
        query = f"SELECT count(*), count(DISTINCT owner), {sums} FROM sessions"
        return Totals(*(await self._rows(f"{query} WHERE deleted_at IS NULL AND NOT root"))[0])

    async def counts_by_agent(self) -> dict[str, AgentCounts]:
        rows = await self._rows(
            "SELECT agent_id, count(*), sum(messages) FROM participation WHERE session NOT IN "
            "(SELECT number FROM sessions WHERE deleted_at IS NOT NULL) GROUP BY agent_id"
        )
        return {agent_id: AgentCounts(*counts) for agent_id, *counts in rows}

    async def append(
        self,
        before: SessionRecord,
        entries: Sequence[Entry],
        restore_from: int,
        *,
        is_live: bool = False,
    ) -> SessionRecord:
        """Stores the session too if it is new. Fails unless `before` is what the store has.

        Only live entries count as usage: what a copy's or an import's calls cost is long paid.
        """

        def write(db: Connection) -> SessionRecord:
            after = _append(db, before, entries, restore_from)
            for entry in entries if is_live else ():
                if charge := charge_for(entry.body, entry.at, after.owner, after.agent_id):
                    add_charge(db, charge)
            return after

        after = await self._database.write(write)
        self.index.note(after.number)
        return after

    @asynccontextmanager
    async def copying(
        self, source: SessionRecord, last: int, blank: SessionRecord
    ) -> AsyncIterator[None]:
        """A page a commit, so that other sessions go on. The copy is out of sight until the block
        ends, and is purged if that or the process fails."""
        copy = await self._database.write(lambda db: _begin_copy(db, blank))
        try:
            while page := await self._entry_page(source.number, copy.last_seq + 1, last, False):
                copy = await self.append(copy, list(map(_without_key, page)), 1)
            yield
            await self._database.write(lambda db: _finish_copy(db, source, copy))
        except Exception:
            await self.purge(copy)
            raise

    async def entries(
        self,
        session: SessionRecord,
        first: int = 1,
        last: int = LAST_SEQ,
        *,
        messages: bool = False,
    ) -> AsyncIterator[Entry]:
        """Entries `first` to `last`, or only the messages among them, a bounded page at a time."""
        last = min(last, session.last_seq)
        while first <= last:
            page = await self._entry_page(session.number, first, last, messages)
            for entry in page:
                yield entry
            first = page[-1].seq + 1 if page else last + 1

    async def seq_of_message(self, session: SessionRecord, index: int) -> int | None:
        rows = await self._rows(
            "SELECT id FROM entries WHERE id BETWEEN ? AND ? AND is_message LIMIT 1 OFFSET ?",
            row_id(session.number, 1),
            row_id(session.number, LAST_SEQ),
            index,
        )
        return rows[0][0] & LAST_SEQ if rows else None

    async def purge(self, session: SessionRecord) -> None:
        await self.removal.doom(session.number, Choice())
        await self.removal.erase(session.number)
        await self.removal.clear_wal()

    async def _entry_page(self, session: int, first: int, last: int, messages: bool) -> list[Entry]:
        return await self._database.read(
            lambda db: read_page(db, session, first, last, messages=messages)
        )

    async def _select(self, clauses: str, *values: str | int) -> list[SessionRecord]:
        query = f"{_SELECT} {clauses}"

        def select(db: Connection) -> list[SessionRecord]:
            records, size = [], 0
            with closing(db.execute(query, values)) as rows:
                for row in rows:
                    records.append(_record(row))
                    if (size := size + sum(len(str(cell)) for cell in row)) > _LIST_BYTES:
                        break
            return records

        return await self._database.read(select)

    async def _rows(self, query: str, *values: str | int) -> list[Any]:
        return await self._database.read(lambda db: db.execute(query, values).fetchall())


def _record(row: Sequence[Any]) -> SessionRecord:
    values = list(row)
    for index, decoder in _AS_JSON.items():
        values[index] = decoder.decode(values[index])
    return SessionRecord(*values)


def _append(
    db: Connection, before: SessionRecord, entries: Sequence[Entry], restore_from: int
) -> SessionRecord:
    agent_id, models, messages, cost, tokens = before.agent_id, before.models, 0, 0.0, 0
    for entry in entries:
        if isinstance(entry.body, Started) or (isinstance(entry.body, Queued) and not agent_id):
            agent_id = entry.body.agent_id
        messages += isinstance(entry.body, MESSAGE_TYPES)
        cost += cost_of(entry.body)
        if isinstance(entry.body, ModelCall | Stepped):
            tokens += entry.body.usage.total
        elif isinstance(switch := entry.body, Switched):
            roles = {
                **models.get(switch.agent_id, {}),
                switch.role: (switch.provider, switch.model),
            }
            models = {**models, switch.agent_id: {r: to for r, to in roles.items() if to[0]}}
    after = replace(
        before,
        agent_id=agent_id,
        updated_at=entries[-1].at if entries else before.updated_at,
        last_seq=before.last_seq + len(entries),
        restore_from=restore_from,
        messages=before.messages + messages,
        cost=before.cost + cost,
        tokens=before.tokens + tokens,
        tool_calls=before.tool_calls + sum(isinstance(e.body, ToolStarted) for e in entries),
        models=models,
    )
    after = _update(db, before, after) if before.number else _insert(db, after)
    if messages or not before.number:
        db.execute(
            "INSERT INTO participation VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET messages = messages + ?4",
            (after.number, agent_id, after.owner, messages),
        )
    for entry in entries:
        _insert_entry(db, after, entry)
    return after


def _begin_copy(db: Connection, blank: SessionRecord) -> SessionRecord:
    copy = _append(db, blank, (), 1)
    db.execute("UPDATE sessions SET deleted_at = ? WHERE number = ?", (UNFINISHED, copy.number))
    return copy


def _finish_copy(db: Connection, source: SessionRecord, copy: SessionRecord) -> None:
    finished = db.execute(  # what the copied calls cost is the original's
        "UPDATE sessions SET deleted_at = NULL, cost = 0, tokens = 0, tool_calls = 0, "
        "updated_at = created_at WHERE number = ? AND deleted_at = ? "
        "AND (SELECT epoch = ? FROM sessions WHERE number = ?)",
        (copy.number, UNFINISHED, source.epoch, source.number),
    )
    if not finished.rowcount:
        raise TreadleError(Code.ABORTED, "The session was deleted meanwhile.")


def _insert(db: Connection, record: SessionRecord) -> SessionRecord:
    values = list(astuple(record))
    for index in _AS_JSON:
        values[index] = msgspec.json.encode(values[index]).decode()
    inserted = db.execute(
        f"INSERT OR IGNORE INTO sessions ({', '.join(_FIELDS[1:])}) "
        f"VALUES ({', '.join('?' * len(values[1:]))})",
        values[1:],
    )
    deleted = f"SELECT 1 FROM sessions WHERE owner = ? AND id = ? AND {DELETED}"
    if not inserted.rowcount and db.execute(deleted, (record.owner, record.id)).fetchall():
        raise TreadleError(
            Code.FAILED_PRECONDITION,
            f'The session "{record.id}" is deleted, and keeps its id until it is purged. Use '
            "another id, `treadle sessions restore` or `treadle sessions delete --purge`.",
        )
    _expect_one_row(inserted.rowcount)
    return replace(record, number=inserted.lastrowid)


def _update(db: Connection, before: SessionRecord, after: SessionRecord) -> SessionRecord:
    updated = db.execute(
        "UPDATE sessions SET agent_id = ?, updated_at = ?, last_seq = ?, restore_from = ?, "
        "messages = ?, cost = ?, tokens = ?, tool_calls = ?, models = ? "
        "WHERE number = ? AND last_seq = ? AND epoch = ?",
        (
            after.agent_id,
            after.updated_at,
            after.last_seq,
            after.restore_from,
            after.messages,
            after.cost,
            after.tokens,
            after.tool_calls,
            msgspec.json.encode(after.models).decode(),
            before.number,
            before.last_seq,
            before.epoch,
        ),
    )
    _expect_one_row(updated.rowcount)
    return after


def _expect_one_row(count: int) -> None:
    if count != 1:
        raise TreadleError(Code.ABORTED, "The session changed in the store meanwhile. Try again.")


def _insert_entry(db: Connection, session: SessionRecord, entry: Entry) -> None:
    body, turn_row = entry.body, row_id(session.number, entry.turn)
    db.execute(
        "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)",
        (
            row_id(session.number, entry.seq),
            session.owner,
            entry.turn,
            entry.at,
            isinstance(body, MESSAGE_TYPES),
            msgspec.json.encode(body),
        ),
    )
    if isinstance(body, Queued | Started):
        if body.question.key:  # a deleted session gives its keys up to whoever uses them next
            db.execute(
                "UPDATE turns SET idempotency_key = NULL WHERE owner = ? AND idempotency_key = ? "
                "AND (SELECT deleted_at NOT NULL FROM sessions WHERE number = turns.id >> 32)",
                (session.owner, body.question.key),
            )
        db.execute(
            "INSERT INTO turns (id, owner, agent_id, idempotency_key) VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT (id) DO UPDATE SET agent_id = ?3",
            (turn_row, session.owner, body.agent_id, body.question.key or None),
        )
    elif isinstance(body, Ended):
        db.execute("UPDATE turns SET outcome = ? WHERE id = ?", (body.outcome, turn_row))
    elif isinstance(body, RunBegun):
        run = turn_row, session.owner, body.workflow, body.type, entry.at
        db.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", run)
    elif isinstance(body, Asked):
        row = row_id(session.number, entry.seq), session.owner, body.id, entry.at
        db.execute("INSERT INTO approvals VALUES (?, ?, ?, ?, NULL)", row)
    elif isinstance(body, Decided):
        db.execute(
            "UPDATE approvals SET decision = ?1 WHERE name = ?2 AND id >> 32 = ?1 >> 32",
            (row_id(session.number, entry.seq), body.id),
        )


def _without_key(entry: Entry) -> Entry:
    """A key names one turn, and never its copy."""
    if isinstance(body := entry.body, Queued | Started) and body.question.key:
        question = replace(body.question, key="", request="")
        return replace(entry, body=replace(body, question=question))
    return entry
