"""Stored data in forms that need no Treadle to read."""

from collections.abc import AsyncIterator

import msgspec

from treadle.core.artifacts import Artifact
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionRecord
from treadle.runtime.engine import Engine
from treadle.store.removal import Choice
from treadle.store.sessions import SessionStore
from treadle.store.usage import GROUPS, UsageFilter

_SESSION_FIELDS = ("id", "owner", "name", "backend", "metadata", "created_at", "updated_at", "cost")
_ARTIFACTS_AT_ONCE = 100


async def journal_pieces(
    store: SessionStore, record: SessionRecord, size: int
) -> AsyncIterator[bytes]:
    """JSON Lines, in at least one piece. A piece may end inside a line."""
    lines, last = bytearray(), 0
    async for entry in store.entries(record):
        envelope, last = {"seq": entry.seq, "turn": entry.turn, "at": entry.at}, entry.seq
        lines += msgspec.json.encode(envelope | msgspec.to_builtins(entry.body)) + b"\n"
        while len(lines) >= size:
            yield bytes(lines[:size])
            del lines[:size]
    if last != record.last_seq:
        raise TreadleError(Code.ABORTED, f'The session "{record.id}" was purged meanwhile.')
    yield bytes(lines)


async def user_files(engine: Engine, owner: str, size: int) -> AsyncIterator[tuple[str, bytes]]:
    """Each piece with its file's path. Session ids may be any text, so numbers name folders."""
    store = engine.sessions.store
    async for found in store.removal.find(Choice(owner)):
        if record := await store.numbered(found.number):
            about = {field: getattr(record, field) for field in _SESSION_FIELDS}
            about["agent"] = engine.registry.name_of(record.agent_id)
            about["deleted_at"] = found.deleted_at
            yield f"sessions/{record.number}/session.json", msgspec.json.encode(about)
            async for piece in journal_pieces(store, record, size):
                yield f"sessions/{record.number}/journal.jsonl", piece
    if totals := await store.usage.totals(UsageFilter(owner=owner), GROUPS):
        rows = (
            {**total._asdict(), "agent": engine.registry.name_of(total.agent_id)}
            for total in totals
        )
        data = msgspec.json.encode(list(rows))
        for start in range(0, len(data), size):
            yield "usage.json", data[start : start + size]
    async for path, data in engine.knowledge.files(owner):
        for start in range(0, len(data), size):
            yield path, data[start : start + size]
    after = 0
    while page := await engine.artifacts.every(owner, after, _ARTIFACTS_AT_ONCE):
        for artifact in page:
            yield f"artifacts/{artifact.id}.json", _described(artifact)
            for start in range(0, max(artifact.size, 1), size):
                piece = await engine.artifacts.content(artifact, start, size)
                yield f"artifacts/{artifact.id}/{artifact.name}", piece
        after = page[-1].number


def _described(artifact: Artifact) -> bytes:
    fields = msgspec.structs.asdict(artifact)
    del fields["number"]
    return msgspec.json.encode(fields)
