"""Artifacts, in the store."""

import itertools
import posixpath
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import Struct

from treadle.core.artifacts import Artifact, Clash, Draft, Shelf, check_name
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey
from treadle.core.tasks import in_daemon_thread, uninterrupted
from treadle.spec.server import ServerSpec
from treadle.store.artifact_content import CHUNK_BYTES, Derived, about, derive
from treadle.store.connection import require_sound_reads
from treadle.store.database import Database
from treadle.store.passages import match_terms
from treadle.store.rows import DELETED, DOOMED, UNFINISHED
from treadle.store.sql import Connection, Listed, Secret, hidden, is_postgres, revealed

if TYPE_CHECKING:
    from treadle.store.postgres.artifact_search import ArtifactSearch

_ABANDONED_SECONDS = 3600
_FIELDS = Artifact.__struct_fields__
_COLUMNS = ", ".join(
    "coalesce(s.id, '')" if field == "session_id" else f"a.{field}" for field in _FIELDS
)
# A fork gets its files before it comes into sight.
_NOT_DELETED = f"coalesce(s.deleted_at = {UNFINISHED}, TRUE)"
_JOINED = (
    "artifacts a LEFT JOIN sessions s ON s.number = a.session "
    "WHERE a.owner = ? AND a.id IS NOT NULL"
)
_OWNED = f"{_JOINED} AND {_NOT_DELETED}"
_EVERY = f"{_JOINED} AND coalesce(s.{DELETED}, TRUE)"
_LIVE = "a.deleted_at IS NULL"
_IN_SIGHT = "(a.session IS NULL OR s.id = ?)"
_LISTED = "IN (SELECT value FROM json_each(?))"
_OWN_FIRST = "ORDER BY a.session IS NULL, a.number DESC"


class ArtifactFilter(Struct, frozen=True):
    shelf: Shelf  # with no session, all that the owner has
    source: str = ""
    content_type: str = ""
    tags: Sequence[str] = ()
    include_deleted: bool = False


class ArtifactCounts(NamedTuple):
    files: int
    size: int
    uploaded: int
    generated: int
    deleted: int


class ArtifactStore:
    def __init__(self, database: Database, spec: ServerSpec) -> None:
        self._database, self._limits = database, spec.artifacts
        self._search: ArtifactSearch | None = None
        if database.fleet.is_shared:
            from treadle.store.postgres import artifact_search

            self._search = artifact_search.ArtifactSearch(database)

    async def put(self, shelf: Shelf, draft: Draft, clash: Clash) -> Artifact:
        """A chunk a commit. Nobody sees the artifact before the last."""
        if len(draft.content) > self._limits.max_bytes:
            raise _over(f"{draft.name} is", self._limits.max_bytes, "max_bytes", "Split it.")
        derived = await in_daemon_thread(lambda: derive(draft))
        number = await self._database.write(lambda db: self._open(db, shelf, draft, derived, clash))
        try:
            for position, start in enumerate(range(0, len(draft.content), CHUNK_BYTES)):
                chunk = draft.content[start : start + CHUNK_BYTES]
                await self._change(
                    "INSERT INTO artifact_chunks SELECT number, ?, owner, ? "
                    "FROM artifacts WHERE number = ?",
                    *(position, chunk, number),
                )
            return await self._database.write(
                lambda db: _publish(db, shelf.owner, number, draft, derived, clash)
            )
        except BaseException:
            with suppress(TreadleError):  # then the sweep will
                query = "DELETE FROM artifacts WHERE number = ? AND id IS NULL"
                await uninterrupted(self._change(query, number))
            raise

    async def get(self, owner: str, artifact_id: str) -> Artifact | None:
        """Also a deleted one."""
        return next(iter(await self._select(owner, "a.id = ?", artifact_id)), None)

    async def named(self, shelf: Shelf, name: str) -> Artifact | None:
        clauses = f"{_LIVE} AND a.name = ? AND {_IN_SIGHT} {_OWN_FIRST} LIMIT 1"
        found = await self._select(shelf.owner, clauses, Secret(name), shelf.session_id)
        return next(iter(found), None)

    async def newest_named(self, owner: str, name: str) -> Artifact | None:
        """In any session."""
        clauses = f"{_LIVE} AND a.name = ? ORDER BY a.number DESC LIMIT 1"
        return next(iter(await self._select(owner, clauses, Secret(name))), None)

    async def visible(self, shelf: Shelf, limit: int) -> list[Artifact]:
        clauses = f"{_LIVE} AND {_IN_SIGHT} {_OWN_FIRST} LIMIT ?"
        by_name: dict[str, Artifact] = {}
        for artifact in await self._select(shelf.owner, clauses, shelf.session_id, limit):
            by_name.setdefault(artifact.name, artifact)
        return list(by_name.values())

    async def page(
        self, wanted: ArtifactFilter, offset: int, limit: int
    ) -> tuple[list[Artifact], int]:
        """The newest first, and how many match in all."""
        owner, session_id = wanted.shelf
        exact = {"s.id": session_id, "a.source": wanted.source, "content_type": wanted.content_type}
        terms = [(f"{column} = ?", value) for column, value in exact.items() if value]
        if wanted.tags:
            tagged = await self._database.read(partial(_tagged, owner, set(wanted.tags)))
            terms.append((f"a.number {_LISTED}", tagged))
        where = " AND ".join(["TRUE" if wanted.include_deleted else _LIVE, *(t for t, _ in terms)])
        values = [value for _, value in terms]
        order = "ORDER BY a.number DESC LIMIT ? OFFSET ?"
        found = await self._select(owner, f"{where} {order}", *values, limit, offset)
        counted = await self._rows(f"SELECT count(*) FROM {_OWNED} AND {where}", owner, *values)
        return found, counted[0][0]

    async def search(self, shelf: Shelf, query: str, limit: int) -> list[Artifact]:
        if not (terms := match_terms(query)):
            return []
        among = f"{_OWNED} AND {_LIVE} AND (? = '' OR {_IN_SIGHT})"
        values = shelf.owner, shelf.session_id, shelf.session_id
        if self._search:
            best = await self._search.best(terms, among, values, limit)
            found = await self._select(shelf.owner, f"a.number {_LISTED}", Listed(best))
            return sorted(found, key=lambda each: best.index(each.number))
        rows = await self._rows(
            f"SELECT {_COLUMNS} FROM artifact_terms CROSS JOIN {among} "
            "AND a.number = artifact_terms.rowid AND artifact_terms MATCH ? "
            "ORDER BY bm25(artifact_terms, 4, 1), a.number DESC LIMIT ?",
            *(*values, " OR ".join(terms), limit),
        )
        return list(map(_artifact, rows))

    async def every(self, owner: str, after: int, limit: int) -> list[Artifact]:
        """The oldest first, with deleted ones and those of deleted sessions."""
        query = f"SELECT {_COLUMNS} FROM {_EVERY} AND a.number > ? ORDER BY a.number LIMIT ?"
        return list(map(_artifact, await self._rows(query, owner, after, limit)))

    async def count_every(self, owner: str) -> int:
        return int((await self._rows(f"SELECT count(*) FROM {_EVERY}", owner))[0][0])

    async def counts(self, owner: str) -> ArtifactCounts:
        live = f"FILTER (WHERE {_LIVE}"
        (row,) = await self._rows(
            f"SELECT count(*) {live}), coalesce(sum(size) {live}), 0), "
            f"count(*) {live} AND source = 'user'), count(*) {live} AND source != 'user'), "
            f"count(a.deleted_at) FROM {_OWNED}",
            owner,
        )
        return ArtifactCounts(*row)

    async def counts_by_session(self, owner: str, session_ids: Sequence[str]) -> dict[str, int]:
        rows = await self._rows(
            f"SELECT s.id, count(*) FROM {_OWNED} AND {_LIVE} AND s.id {_LISTED} GROUP BY s.id",
            *(owner, Listed(session_ids)),
        )
        return dict(rows)

    async def content(self, artifact: Artifact, start: int = 0, size: int | None = None) -> bytes:
        end = artifact.size if size is None else min(start + size, artifact.size)
        if start >= end:
            return b""
        first, skipped = divmod(start, CHUNK_BYTES)

        def read(db: Connection) -> bytes:
            chunks = db.execute(
                "SELECT data FROM artifact_chunks "
                "WHERE artifact = ? AND position BETWEEN ? AND ? ORDER BY position",
                (artifact.number, first, (end - 1) // CHUNK_BYTES),
            ).fetchall()
            require_sound_reads(db)
            return b"".join(data for (data,) in chunks)[skipped : skipped + end - start]

        if len(content := await self._database.read(read)) == end - start:
            return content
        raise TreadleError(Code.NOT_FOUND, f"{artifact.name} changed meanwhile. Try again.")

    async def note_access(self, artifact: Artifact) -> None:
        query = "UPDATE artifacts SET accessed_at = ?, access_count = access_count + 1 WHERE id = ?"
        await self._change(query, time.time(), artifact.id)

    async def delete(self, artifact: Artifact, *, hard: bool) -> None:
        if hard or not self._limits.keep_deleted_days:
            await self._change("DELETE FROM artifacts WHERE id = ?", artifact.id)
        else:
            query = "UPDATE artifacts SET deleted_at = coalesce(deleted_at, ?) WHERE id = ?"
            await self._change(query, time.time(), artifact.id)

    async def copy_session(self, source: SessionKey, fork: SessionKey) -> None:
        """Gives `fork`, which must be stored already, a copy of the workspace as it is now."""
        clauses = f"{_LIVE} AND s.id = ? ORDER BY a.number"
        for each in await self._select(source.owner, clauses, source.id):
            content = await self.content(each)
            draft = Draft(each.name, content, each.source, each.agent, each.purpose, each.tags)
            await self.put(Shelf(*fork), draft, "replace")

    async def sweep(self) -> None:
        now = time.time()
        expired = await self._rows(
            "SELECT number FROM artifacts WHERE deleted_at < ? OR (id IS NULL AND updated_at < ?)",
            now - self._limits.keep_deleted_days * 86400,
            now - _ABANDONED_SECONDS,
        )
        for (number,) in expired:
            await self._change("DELETE FROM artifacts WHERE number = ?", number)

    def _open(
        self, db: Connection, shelf: Shelf, draft: Draft, derived: Derived, clash: Clash
    ) -> int:
        session, size = _session_number(db, shelf), len(draft.content)
        old = _holder(db, shelf.owner, session, draft.name) if clash == "replace" else None
        self._check_room(db, shelf.owner, session, size, old.number if old else 0)
        tags = [*dict.fromkeys(draft.tags or (old.tags if old else ()))]
        inserted = db.execute(
            "INSERT INTO artifacts (owner, session, name, source, agent, purpose, content_type, "
            "is_text, size, checksum, tags, created_at, updated_at) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?12, ?12) RETURNING number",
            (
                *(shelf.owner, session, Secret(draft.name), draft.source, draft.agent),
                hidden(db, draft.purpose or (old.purpose if old else "")),
                *(derived.content_type, derived.is_text, size, hidden(db, derived.checksum)),
                hidden(db, msgspec.json.encode(tags).decode()),
                time.time(),
            ),
        )
        return int(inserted.fetchall()[0][0])

    def _check_room(
        self, db: Connection, owner: str, session: int | None, size: int, replaced: int
    ) -> None:
        limits, fix = self._limits, "Delete some files."
        query = "SELECT count(*), coalesce(sum(size), 0) FROM artifacts WHERE number != ? AND "
        _, used = db.execute(query + "owner = ?", (replaced, owner)).fetchone()
        if used + size > limits.user_bytes:
            fix = "Delete some for good: deleted ones count until they are purged."
            raise _over("This user's artifacts would be", limits.user_bytes, "user_bytes", fix)
        if session is None:
            return
        query += "session = ? AND deleted_at IS NULL"
        files, used = db.execute(query, (replaced, session)).fetchone()
        if files >= limits.workspace_files:
            raise _over("The workspace would be", limits.workspace_files, "workspace_files", fix)
        if used + size > limits.workspace_bytes:
            raise _over("The workspace would be", limits.workspace_bytes, "workspace_bytes", fix)

    async def _select(self, owner: str, clauses: str, *values: object) -> list[Artifact]:
        return await self._database.read(
            partial(_select, owner=owner, where=clauses, values=values)
        )

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self._database.read(lambda db: db.execute(query, values).fetchall())

    async def _change(self, query: str, *values: object) -> None:
        await self._database.write(lambda db: db.execute(query, values).rowcount)


def _select(db: Connection, owner: str, where: str, values: Sequence[object]) -> list[Artifact]:
    rows = db.execute(f"SELECT {_COLUMNS} FROM {_OWNED} AND {where}", (owner, *values))
    return list(map(_artifact, rows.fetchall()))


def _artifact(row: Sequence[Any]) -> Artifact:
    values = dict(zip(_FIELDS, row, strict=True))
    values["tags"] = tuple(msgspec.json.decode(values["tags"]))
    values["is_text"] = bool(values["is_text"])
    values |= {name: revealed(values[name]) for name in ("purpose", "checksum")}
    return Artifact(**values)


def _tagged(owner: str, wanted: set[str], db: Connection) -> Listed:
    """PostgreSQL cannot read tags."""
    rows = db.execute("SELECT number, tags FROM artifacts WHERE owner = ?", (owner,))
    return Listed(number for number, tags in rows if wanted.issubset(msgspec.json.decode(tags)))


def _session_number(db: Connection, shelf: Shelf) -> int | None:
    if not shelf.session_id:
        return None
    query = f"SELECT number FROM sessions s WHERE owner = ? AND id = ? AND {_NOT_DELETED}"
    if row := db.execute(query, shelf).fetchone():
        return int(row[0])
    raise TreadleError(Code.NOT_FOUND, f'There is no session "{shelf.session_id}".')


def _holder(db: Connection, owner: str, session: int | None, name: str) -> Artifact | None:
    place, values = ("IS NULL", []) if session is None else ("= ?", [session])
    where = f"{_LIVE} AND a.name = ? AND a.session {place}"
    found = _select(db, owner, where, (Secret(name), *values))
    return found[0] if found else None


def _publish(
    db: Connection, owner: str, number: int, draft: Draft, derived: Derived, clash: Clash
) -> Artifact:
    query = f"SELECT session FROM artifacts WHERE number = ? AND updated_at != {DOOMED}"
    if (row := db.execute(query, (number,)).fetchone()) is None:
        raise TreadleError(Code.ABORTED, "Its session or its user was deleted meanwhile.")
    name, artifact_id, created_at = draft.name, str(uuid.uuid4()), None
    if clash == "rename":
        name = next(each for each in _names(name) if not _holder(db, owner, row[0], each))
    elif old := _holder(db, owner, row[0], name):
        artifact_id, created_at = old.id, old.created_at
        db.execute("DELETE FROM artifacts WHERE number = ?", (old.number,))
    db.execute(
        "UPDATE artifacts SET id = ?, name = ?, created_at = coalesce(?, created_at) "
        "WHERE number = ?",
        (artifact_id, Secret(name), created_at, number),
    )
    if not (stored := _select(db, owner, "a.number = ?", (number,))):
        raise TreadleError(Code.ABORTED, "The session was deleted meanwhile.")
    if not is_postgres(db):
        query = "INSERT INTO artifact_terms (rowid, about, text) VALUES (?, ?, ?)"
        db.execute(query, (number, about(name, stored[0].purpose, stored[0].tags), derived.text))
    return stored[0]


def _names(wanted: str) -> Iterator[str]:
    yield wanted
    stem, suffix = posixpath.splitext(wanted)
    if stem.endswith(".tar"):
        stem, suffix = stem.removesuffix(".tar"), f".tar{suffix}"
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    for count in itertools.count(1):
        name = f"{stem}-{stamp}{f'-{count}' if count > 1 else ''}{suffix}"
        check_name(name)
        yield name


def _over(subject: str, limit: int, key: str, fix: str) -> TreadleError:
    message = f"{subject} over the limit of {limit:,} (artifacts.{key}). {fix}"
    return TreadleError(Code.RESOURCE_EXHAUSTED, message)
