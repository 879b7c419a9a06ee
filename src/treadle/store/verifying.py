"""Checking a store from its pages up to its journals. It only reads."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from treadle.core.entries import Body, Ended, Reply, Started, ToolResult
from treadle.core.records import digest_of
from treadle.store.connection import schema_version
from treadle.store.copying import MAX_PROBLEMS, damage_in
from treadle.store.keys import DatabaseKey
from treadle.store.migrations import HAS_ARTIFACTS, HAS_DELETION, MIGRATIONS
from treadle.store.opening import open_for_reading
from treadle.store.postgres.catalogue import streamed
from treadle.store.rows import BODY, LAST_SEQ, WHOLE, row_id
from treadle.store.sql import Connection, Values, is_postgres, revealed

_DIGEST = re.compile("[0-9a-f]{64}")
_DIGESTS_IN_MANIFEST = re.compile(rb':"([0-9a-f]{64})"')
# Rows, and what each must have. The session is a quotient, as that needs no column of PostgreSQL's.
_OF_A_SESSION = "sessions WHERE number = t.id / 4294967296"
_MEMORY_FLAWS = {
    "memories are not indexed": ("memories t WHERE", "memory_texts WHERE rowid = t.number"),
    "indexed texts belong to no memory": (
        "memory_texts t WHERE",
        "memories WHERE number = t.rowid",
    ),
    "entities rest on no memory": (
        "entities t WHERE NOT is_kept AND",
        "mentions WHERE entity = t.number",
    ),
    "relations rest on no memory": (
        "relations t WHERE NOT is_kept AND",
        "claims WHERE relation = t.number",
    ),
    "unread messages belong to no session": ("unread_messages t WHERE", _OF_A_SESSION),
}


@dataclass
class Findings:
    damage: list[str] = field(default_factory=list)  # to the file; then nothing else is checked
    flaws: list[str] = field(default_factory=list)  # in what a sound file holds
    sessions: int = 0
    entries: int = 0
    last_change: float = 0


def verify(path: Path, key: DatabaseKey | None) -> Findings:
    """Of one moment, so a server may be running. Raises StartupError if it does not open."""
    with open_for_reading(path, key) as db:
        damage = damage_in(db, path)
        return Findings(damage) if damage else check_contents(db)


def check_contents(db: Connection) -> Findings:
    version = len(MIGRATIONS) if is_postgres(db) else schema_version(db)
    whole = WHOLE if version >= HAS_DELETION else "TRUE"
    totals = f"SELECT count(*), sum(last_seq), max(updated_at) FROM sessions WHERE {whole}"
    sessions, entries, last_change = db.execute(totals).fetchone()
    manifests = {digest for (digest,) in _rows(db, "SELECT revision FROM deployments")}
    flaws = chain(
        _journal_flaws(db, whole, manifests),
        _blob_flaws(db, manifests),
        _stray_rows(db),
        _artifact_flaws(db, whole) if version >= HAS_ARTIFACTS else (),
        _memory_flaws(db),
    )
    listed = list(islice(flaws, MAX_PROBLEMS))
    return Findings([], listed, sessions, int(entries or 0), last_change or 0)


def _journal_flaws(db: Connection, whole: str, manifests: set[str]) -> Iterator[str]:
    """The first of each session. Adds the revisions and frames that they name to `manifests`."""
    query = f"SELECT number, owner, id, last_seq FROM sessions WHERE {whole}"
    for number, owner, name, last in _rows(db, query):
        if flaw := _first_flaw(db, number, last, manifests):
            yield f'The session "{name}" of {owner}: {flaw}.'


def _first_flaw(db: Connection, session: int, last: int, manifests: set[str]) -> str:
    query = "SELECT id, turn, body FROM entries WHERE id BETWEEN ? AND ? ORDER BY id"
    unanswered: dict[int, set[str]] = {}
    seq = 0
    for row, turn, stored in _rows(db, query, (row_id(session, 0), row_id(session, LAST_SEQ))):
        if row & LAST_SEQ != (seq := seq + 1):
            return f"entry {seq} is missing"
        try:
            body = BODY.decode(stored)
        except (msgspec.DecodeError, UnicodeDecodeError, TypeError):
            return f"entry {seq} cannot be read"
        if flaw := _pair(body, turn, unanswered):
            return f"entry {seq} {flaw}"
        if isinstance(body, Started | Reply):
            manifests.add(body.revision if isinstance(body, Started) else body.frame)
    return "" if seq == last else f"it has {seq} entries, and should have {last}"


def _pair(body: Body, turn: int, unanswered: dict[int, set[str]]) -> str:
    if isinstance(body, ToolResult):
        if body.call_id not in unanswered.get(turn, ()):
            return "is the result of no open tool call"
        unanswered[turn].remove(body.call_id)
    elif isinstance(body, Reply | Ended):
        if unanswered.pop(turn, None):
            return "follows a tool call that has no result"
        if isinstance(body, Reply):
            unanswered[turn] = {call.id for call in body.calls}
    return ""


def _blob_flaws(db: Connection, manifests: set[str]) -> Iterator[str]:
    stored, wanted = set(), set(filter(_DIGEST.fullmatch, manifests))
    for digest, content in _rows(db, f"SELECT digest, {_as_bytes(db, 'content')} FROM blobs"):
        stored.add(digest)
        if digest_of(content) != digest:
            yield f"The blob {digest} does not match its hash."
        elif digest in manifests:
            wanted.update(part.decode() for part in _DIGESTS_IN_MANIFEST.findall(content))
    for digest in sorted(wanted - stored):
        yield f"The blob {digest}, part of a revision or of a model's request, is missing."


def _stray_rows(db: Connection) -> Iterator[str]:
    for table in ("entries", "turns"):
        if count := _lacking(db, f"{table} t WHERE", _OF_A_SESSION):
            yield f"{count:,} rows of {table} belong to no session."
    for table, _, parent, _ in () if is_postgres(db) else db.execute("PRAGMA foreign_key_check"):
        yield f"A row of {table} refers to a missing one of {parent}."


def _artifact_flaws(db: Connection, whole: str) -> Iterator[str]:
    artifacts = _rows(
        db,
        "SELECT number, id, owner, checksum FROM artifacts WHERE id IS NOT NULL "
        f"AND (session IS NULL OR session IN (SELECT number FROM sessions WHERE {whole}))",
    )
    chunks = f"SELECT {_as_bytes(db, 'data')} FROM artifact_chunks WHERE artifact = ?"
    for number, name, owner, checksum in artifacts:
        digest = hashlib.sha256()
        for (data,) in _rows(db, f"{chunks} ORDER BY position", (number,)):
            digest.update(data)
        if digest.hexdigest() != revealed(checksum):
            yield f"The artifact {name} of {owner} does not match its checksum."


def _memory_flaws(db: Connection) -> Iterator[str]:
    has_memories = "SELECT 1 FROM sqlite_master WHERE name = 'memories'"
    if not (is_postgres(db) or db.execute(has_memories).fetchall()):
        return  # an older format
    for flaw, (rows, wanted) in _MEMORY_FLAWS.items():
        if count := _lacking(db, rows, wanted):
            yield f"{count:,} {flaw}."


def _lacking(db: Connection, rows: str, wanted: str) -> int:
    query = f"SELECT count(*) FROM {rows} NOT EXISTS (SELECT 1 FROM {wanted})"
    return int(db.execute(query).fetchone()[0])


def _rows(db: Connection, query: str, values: Values = ()) -> Iterable[Any]:
    """Not all at once."""
    return streamed(db, query, values) if is_postgres(db) else db.execute(query, values)


def _as_bytes(db: Connection, column: str) -> str:
    """In SQLite any column may hold text."""
    return column if is_postgres(db) else f"CAST({column} AS BLOB)"
