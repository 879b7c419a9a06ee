"""What an append makes of a session's record, and writing it to SQLite."""

from collections.abc import Sequence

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
from treadle.core.records import Charge, SessionRecord
from treadle.store.rows import DELETED, row_id
from treadle.store.sql import Connection
from treadle.store.usage import add_charge

FIELDS = SessionRecord.__struct_fields__
AS_JSON = {
    FIELDS.index(name): msgspec.json.Decoder(SessionRecord.__annotations__[name])
    for name in ("metadata", "models")
}
ID_IS_DELETED = -1


def advanced(before: SessionRecord, entries: Sequence[Entry], restore_from: int) -> SessionRecord:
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
    return replace(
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


def stored(record: SessionRecord) -> list[object]:
    """Its row."""
    values = list(astuple(record))
    for index in AS_JSON:
        values[index] = msgspec.json.encode(values[index]).decode()
    return values


def append_to_sqlite(
    before: SessionRecord,
    after: SessionRecord,
    entries: Sequence[Entry],
    charges: Sequence[Charge],
    db: Connection,
) -> int:
    """Returns the session's number, ID_IS_DELETED, or 0 if it is not as `before` says."""
    number = _update(db, before, after) if before.number else _insert(db, after)
    if number <= 0:
        return number
    if (messages := after.messages - before.messages) or not before.number:
        db.execute(
            "INSERT INTO participation VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT DO UPDATE SET messages = messages + ?4",
            (number, after.agent_id, after.owner, messages),
        )
    after = after if before.number else replace(after, number=number)
    for entry in entries:
        _insert_entry(db, after, entry)
    for charge in charges:
        add_charge(db, charge)
    return number


def _insert(db: Connection, record: SessionRecord) -> int:
    values = stored(record)
    inserted = db.execute(
        f"INSERT OR IGNORE INTO sessions ({', '.join(FIELDS[1:])}) "
        f"VALUES ({', '.join('?' * len(values[1:]))}) RETURNING number",
        values[1:],
    ).fetchall()
    if inserted:
        return int(inserted[0][0])
    deleted = f"SELECT 1 FROM sessions WHERE owner = ? AND id = ? AND {DELETED}"
    return ID_IS_DELETED if db.execute(deleted, (record.owner, record.id)).fetchall() else 0


def _update(db: Connection, before: SessionRecord, after: SessionRecord) -> int:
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
    return before.number if updated.rowcount else 0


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
