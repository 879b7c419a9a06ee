"""Checking a store from its pages up to its journals. It only reads."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import msgspec

from treadle.core.entries import Body, Ended, Reply, Started, ToolResult
from treadle.core.records import digest_of
from treadle.store.connection import SqliteConnection, schema_version
from treadle.store.copying import MAX_PROBLEMS, damage_in
from treadle.store.keys import DatabaseKey
from treadle.store.migrations import HAS_ARTIFACTS, HAS_DELETION
from treadle.store.opening import open_for_reading
from treadle.store.rows import BODY, LAST_SEQ, WHOLE, row_id

_DIGEST = re.compile("[0-9a-f]{64}")
_DIGESTS_IN_MANIFEST = re.compile(rb':"([0-9a-f]{64})"')
_MEMORY_FLAWS = {
    "memories are not indexed": "memories WHERE number NOT IN (SELECT rowid FROM memory_texts)",
    "indexed texts belong to no memory": (
        "memory_texts WHERE rowid NOT IN (SELECT number FROM memories)"
    ),
    "entities rest on no memory": (
        "entities WHERE NOT is_kept AND number NOT IN (SELECT entity FROM mentions)"
    ),
    "relations rest on no memory": (
        "relations WHERE NOT is_kept AND number NOT IN (SELECT relation FROM claims)"
    ),
    "unread messages belong to no session": (
        "unread_messages WHERE id >> 32 NOT IN (SELECT number FROM sessions)"
    ),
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


def check_contents(db: SqliteConnection) -> Findings:
    version = schema_version(db)
    whole = WHOLE if version >= HAS_DELETION else "1"
    totals = f"SELECT count(*), total(last_seq), max(updated_at) FROM sessions WHERE {whole}"
    sessions, entries, last_change = db.execute(totals).fetchone()
    manifests = {digest for (digest,) in db.execute("SELECT revision FROM deployments")}
    flaws = chain(
        _journal_flaws(db, whole, manifests),
        _blob_flaws(db, manifests),
        _stray_rows(db),
        _artifact_flaws(db, whole) if version >= HAS_ARTIFACTS else (),
        _memory_flaws(db),
    )
    return Findings([], list(islice(flaws, MAX_PROBLEMS)), sessions, int(entries), last_change or 0)


def _journal_flaws(db: SqliteConnection, whole: str, manifests: set[str]) -> Iterator[str]:
    """The first of each session. Adds the revisions and frames that they name to `manifests`."""
    query = f"SELECT number, owner, id, last_seq FROM sessions WHERE {whole}"
    for number, owner, name, last in db.execute(query):
        if flaw := _first_flaw(db, number, last, manifests):
            yield f'The session "{name}" of {owner}: {flaw}.'


def _first_flaw(db: SqliteConnection, session: int, last: int, manifests: set[str]) -> str:
    query = "SELECT id, turn, body FROM entries WHERE id BETWEEN ? AND ? ORDER BY id"
    unanswered: dict[int, set[str]] = {}
    seq = 0
    for row, turn, stored in db.execute(query, (row_id(session, 0), row_id(session, LAST_SEQ))):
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


def _blob_flaws(db: SqliteConnection, manifests: set[str]) -> Iterator[str]:
    stored, wanted = set(), set(filter(_DIGEST.fullmatch, manifests))
    for digest, content in db.execute("SELECT digest, CAST(content AS BLOB) FROM blobs"):
        stored.add(digest)
        if digest_of(content) != digest:
            yield f"The blob {digest} does not match its hash."
        elif digest in manifests:
            wanted.update(part.decode() for part in _DIGESTS_IN_MANIFEST.findall(content))
    for digest in sorted(wanted - stored):
        yield f"The blob {digest}, part of a revision or of a model's request, is missing."


def _stray_rows(db: SqliteConnection) -> Iterator[str]:
    for table in ("entries", "turns"):
        query = f"SELECT count(*) FROM {table} WHERE id >> 32 NOT IN (SELECT number FROM sessions)"
        if count := db.execute(query).fetchone()[0]:
            yield f"{count:,} rows of {table} belong to no session."
    for table, _, parent, _ in db.execute("PRAGMA foreign_key_check"):
        yield f"A row of {table} refers to a missing one of {parent}."


def _artifact_flaws(db: SqliteConnection, whole: str) -> Iterator[str]:
    artifacts = db.execute(
        "SELECT number, id, owner, checksum FROM artifacts WHERE id IS NOT NULL "
        f"AND (session IS NULL OR session IN (SELECT number FROM sessions WHERE {whole}))"
    )
    chunks = "SELECT CAST(data AS BLOB) FROM artifact_chunks WHERE artifact = ? ORDER BY position"
    for number, name, owner, checksum in artifacts:
        digest = hashlib.sha256()
        for (data,) in db.execute(chunks, (number,)):
            digest.update(data)
        if digest.hexdigest() != checksum:
            yield f"The artifact {name} of {owner} does not match its checksum."


def _memory_flaws(db: SqliteConnection) -> Iterator[str]:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'memories'").fetchall():
        return  # an older format
    for flaw, rows in _MEMORY_FLAWS.items():
        if count := db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]:
            yield f"{count:,} {flaw}."
