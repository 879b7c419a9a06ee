"""Sessions and their journals."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from treadle.core.entries import (
    Entry,
    Queued,
    Started,
)
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, SessionRecord, charge_for
from treadle.store.appending import (
    AS_JSON,
    FIELDS,
    ID_IS_DELETED,
    advanced,
    append_to_sqlite,
    stored,
)
from treadle.store.counting import AgentCounts, count_by_agent, count_sessions
from treadle.store.database import Database
from treadle.store.removal import Choice, Removal
from treadle.store.rows import LAST_SEQ, UNFINISHED, WHOLE, read_page, row_id
from treadle.store.scope import is_patient
from treadle.store.search import search_index
from treadle.store.sql import Connection
from treadle.store.turns import TurnIndex
from treadle.store.usage import UsageStore

if TYPE_CHECKING:
    from treadle.store.postgres.sessions import Leases
    from treadle.store.valkey.valkey import Valkey

_SELECT = f"SELECT {', '.join(FIELDS)} FROM sessions"
_LIST_BYTES = 8 * 1024 * 1024


class Moved(TreadleError):
    """Another replica has written to the session, or taken it over."""

    def __init__(self) -> None:
        super().__init__(Code.ABORTED, "The session changed in the store meanwhile. Try again.")


class SessionFilter(Struct, frozen=True):
    owner: str  # empty for every user
    agent_id: str = ""
    backend: str = ""
    project_id: str = ""


class Appending(msgspec.Struct):
    written: asyncio.Future[int]
    after: SessionRecord
    live_entries: int


class Totals(NamedTuple):
    sessions: int
    users: int
    messages: int
    tool_calls: int
    tokens: int
    cost: float


class SessionStore:
    def __init__(self, database: Database, valkey: "Valkey | None" = None) -> None:
        self._database = database
        self.index, self.turns = search_index(database), TurnIndex(database)
        self.removal = valkey.removal if valkey else Removal(database)
        self.usage, self._checkpoints = UsageStore(database), valkey.checkpoints if valkey else None
        self.fleet = database.fleet
        self.leases: Leases | None = None
        if database.fleet.is_shared:
            from treadle.store.postgres import sessions

            self.leases = sessions.Leases(database)

    def require_reachable(self) -> None:
        """So that a call does not queue behind a turn that waits for a shared database."""
        if self.leases and (problem := self._database.problem) and not is_patient.get()():
            raise TreadleError(Code.UNAVAILABLE, problem, "store_failed")

    async def get(self, key: SessionKey) -> SessionRecord | None:
        found = await self._select("WHERE owner = ? AND id = ? AND deleted_at IS NULL", *key)
        return found[0] if found else None

    async def or_successor(self, key: SessionKey) -> str:
        """For an id that the server chose: that of a session in its place, once it is deleted."""
        query = (
            "SELECT id, number, deleted_at FROM sessions WHERE owner = ?1 "
            "AND id BETWEEN ?2 AND ?3 ORDER BY deleted_at IS NOT NULL, number DESC LIMIT 1"
        )
        for name, number, deleted_at in await self._rows(query, *key, f"{key.id}_~"):
            return str(name) if deleted_at is None else f"{key.id}_{number}"
        return key.id

    async def numbered(self, number: int) -> SessionRecord | None:
        """Also a deleted one, until it is purged."""
        found = await self._select(f"WHERE number = ? AND {WHOLE}", number)
        return found[0] if found else None

    async def last_used(self, owner: str) -> SessionRecord | None:
        where = "WHERE owner = ? AND messages > 0 AND deleted_at IS NULL AND root = 0"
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
        terms = {term: value for term, value in terms.items() if value}
        given = "".join(f" AND {term} = ?" for term in terms)
        clauses = (
            f"WHERE deleted_at IS NULL AND root = 0{given} ORDER BY number DESC LIMIT ? OFFSET ?"
        )
        records = await self._select(clauses, *terms.values(), limit, offset)
        return records, await self._database.read(partial(count_sessions, self._database, terms))

    async def with_open_turns(self) -> list[SessionKey]:
        """The oldest first, so each comes before the sessions that it began."""
        rows = await self._rows(
            "SELECT owner, id FROM sessions WHERE deleted_at IS NULL "
            "AND number IN (SELECT id >> 32 FROM turns WHERE outcome IS NULL) ORDER BY number"
        )
        return [SessionKey(*row) for row in rows]

    async def counts_by_owner(self, limit: int) -> dict[str, int]:
        where = "WHERE deleted_at IS NULL AND root = 0 GROUP BY owner ORDER BY 2 DESC LIMIT ?"
        return dict(await self._rows(f"SELECT owner, count(*) FROM sessions {where}", limit))

    async def totals(self) -> Totals:
        sums = ", ".join(f"coalesce(sum({name}), 0)" for name in Totals._fields[2:])
        query = f"SELECT count(*), count(DISTINCT owner), {sums} FROM sessions"
        return Totals(*(await self._rows(f"{query} WHERE deleted_at IS NULL AND root = 0"))[0])

    async def counts_by_agent(self) -> dict[str, AgentCounts]:
        return await self._database.read(partial(count_by_agent, self._database))

    async def append(
        self,
        before: SessionRecord,
        entries: Sequence[Entry],
        restore_from: int,
        *,
        is_live: bool = False,
    ) -> SessionRecord:
        """Stores the session too if it is new. Raises Moved unless `before` is what the store has.

        Only live entries count as usage: what a copy's or an import's calls cost is long paid.
        """
        appending = self.begin_append(before, entries, restore_from, is_live=is_live)
        await appending.written
        return self.finish_append(appending)

    def begin_append(
        self, before: SessionRecord, entries: Sequence[Entry], restore_from: int, *, is_live: bool
    ) -> Appending:
        after = advanced(before, entries, restore_from)
        charges = [
            charge
            for entry in (entries if is_live else ())
            if (charge := charge_for(entry.body, entry.at, after.owner, after.agent_id))
        ]
        written = (
            asyncio.ensure_future(self.leases.append(before, after, entries, charges))
            if self.leases
            else self._database.begin_write(
                partial(append_to_sqlite, before, after, entries, charges)
            )
        )
        return Appending(written, after, len(entries) if is_live else 0)

    def finish_append(self, appending: Appending) -> SessionRecord:
        """Once it is `written`. Raises as `append` does."""
        number, after = appending.written.result(), appending.after
        if number == ID_IS_DELETED:
            raise TreadleError(
                Code.FAILED_PRECONDITION,
                f'The session "{after.id}" is deleted, and keeps its id until it is purged. Use '
                "another id, `treadle sessions restore` or `treadle sessions delete --purge`.",
            )
        if not number:
            raise Moved
        self.index.note(number)
        after = after if after.number else replace(after, number=number)
        if self._checkpoints and appending.live_entries:
            self._checkpoints.note(after, appending.live_entries)
        return after

    @asynccontextmanager
    async def copying(
        self, source: SessionRecord, last: int, blank: SessionRecord
    ) -> AsyncIterator[None]:
        """A page a commit, so that other sessions go on. The copy is out of sight until the block
        ends, and is purged if that or the process fails."""
        copy = await self._database.write(partial(_begin_copy, blank))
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

    def restoring(self, session: SessionRecord) -> AsyncIterator[Entry]:
        """The entries that bear on what the model sees now."""
        if self._checkpoints:
            return self._checkpoints.restoring(session, self.entries)
        return self.entries(session, session.restore_from)

    async def seq_of_message(self, session: SessionRecord, index: int) -> int | None:
        rows = await self._rows(
            "SELECT id FROM entries WHERE id BETWEEN ? AND ? AND is_message "
            "ORDER BY id LIMIT 1 OFFSET ?",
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
    for index, decoder in AS_JSON.items():
        values[index] = decoder.decode(values[index])
    return SessionRecord(*values)


def _begin_copy(blank: SessionRecord, db: Connection) -> SessionRecord:
    blank = advanced(blank, (), 1)
    inserted = db.execute(
        f"INSERT INTO sessions ({', '.join(FIELDS[1:])}, deleted_at) VALUES "
        f"({'?, ' * len(FIELDS[1:])}{UNFINISHED}) ON CONFLICT DO NOTHING RETURNING number",
        stored(blank)[1:],
    ).fetchall()
    if not inserted:
        message = f'The id "{blank.id}" is taken, also if that session is deleted. Use another.'
        raise TreadleError(Code.FAILED_PRECONDITION, message)
    row = inserted[0][0], blank.agent_id, blank.owner
    db.execute("INSERT INTO participation VALUES (?, ?, ?, 0)", row)
    return replace(blank, number=inserted[0][0])


def _finish_copy(db: Connection, source: SessionRecord, copy: SessionRecord) -> None:
    finished = db.execute(  # what the copied calls cost is the original's
        "UPDATE sessions SET deleted_at = NULL, cost = 0, tokens = 0, tool_calls = 0, "
        "updated_at = created_at WHERE number = ? AND deleted_at = ? "
        "AND (SELECT epoch = ? FROM sessions WHERE number = ?)",
        (copy.number, UNFINISHED, source.epoch, source.number),
    )
    if not finished.rowcount:
        raise TreadleError(Code.ABORTED, "The session was deleted meanwhile.")


def _without_key(entry: Entry) -> Entry:
    """A key names one turn, and never its copy."""
    if isinstance(body := entry.body, Queued | Started) and body.question.key:
        question = replace(body.question, key="", request="")
        return replace(entry, body=replace(body, question=question))
    return entry
