"""Which of Loom's sessions come in, as whose, and what became of each.

It runs in a command of its own with no server in the process, so reading may block.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.core.entries import MESSAGE_TYPES, cost_of
from treadle.core.errors import Code, TreadleError
from treadle.core.identity import MAX_USER_BYTES, is_user_name
from treadle.core.records import DEFAULT_OWNER, SessionKey, SessionRecord, agent_id
from treadle.core.text import clip_bytes, shorten
from treadle.importing.journal import Journal, Repair, is_time
from treadle.importing.tool_calls import as_text, parsed
from treadle.spec.problems import did_you_mean
from treadle.spec.settings import Settings
from treadle.store.choosing import open_database
from treadle.store.finding import has_store
from treadle.store.keys import find_key
from treadle.store.loom import (
    LAST_MESSAGE,
    Inventory,
    LoomDatabase,
    LoomMessage,
    LoomSession,
    inventory_in,
    read_inventory,
)
from treadle.store.opening import FILE_NAME, lock_folder
from treadle.store.sessions import SessionStore
from treadle.store.untouched import is_locked
from treadle.survey import survey_project

# What the API accepts.
_ID_BYTES, _METADATA_BYTES = 1_024, 64 * 1024
_ENTRIES_A_COMMIT = 2_000


class Reason(NamedTuple):
    text: str
    is_problem: bool = True


_DONE = Reason("imported before", is_problem=False)
_GROWN = Reason("imported before, and changed in Loom since. To import again, purge here first")
_DELETED = Reason("deleted in Loom", is_problem=False)
_TAKEN = Reason("a session of the same user has the id. Export and purge that one first")
_HIDDEN = Reason("a deleted session has the id. Use `treadle sessions restore` or `delete --purge`")
_UNREACHABLE = Reason("the id or user is empty, too long or not text. Correct it in Loom")
_DAMAGED = Reason("damaged in Loom's database. Import from a backup of it")


@dataclass(frozen=True)
class Choices:
    agent: str = ""  # for sessions whose own is not in the project
    user: str = ""  # for sessions that have none of their own
    dry_run: bool = False


@dataclass
class Summary:
    sessions: Counter[str] = field(default_factory=Counter)  # by agent
    messages: int = 0
    past_retention: int = 0  # sessions that the next start deletes as idle
    skipped: dict[Reason, list[str]] = field(default_factory=dict)
    repairs: Counter[Repair] = field(default_factory=Counter)


class _Ready(NamedTuple):
    agent: str
    record: SessionRecord
    journal: Journal

    @property
    def last_change(self) -> float:
        return self.journal.entries[-1].at if self.journal.entries else self.record.updated_at


async def import_loom(
    source: LoomDatabase, settings: Settings, choices: Choices, progress: Callable[[int, int], None]
) -> Summary:
    """Raises StartupError or TreadleError. Sessions that were stored by then stay."""
    is_shared = settings.spec.storage.is_postgres
    if not (choices.dry_run or is_shared) and is_locked(settings.data):
        message = f"A server is running on {settings.data}. Stop it, import, and start it again."
        raise TreadleError(Code.FAILED_PRECONDITION, message)
    existing = _inventory(settings)
    existing.agents.update(survey_project(settings).built)
    selection = _Selection(source, choices, existing, settings.spec.storage.retention.idle_days)
    async with AsyncExitStack() as stack:
        store = None
        for batch in selection.batches(progress):
            if not choices.dry_run:
                if store is None:  # not before there is something to store
                    if not is_shared:
                        stack.enter_context(lock_folder(settings.data))
                    database = open_database(settings)
                    stack.push_async_callback(database.aclose)
                    store = SessionStore(database)
                await _store(store, batch)
    return selection.summary


def _inventory(settings: Settings) -> Inventory:
    storage, path = settings.spec.storage, settings.data / FILE_NAME
    if not has_store(settings):
        return Inventory(set(), {}, set())
    if not storage.is_postgres:
        key = find_key(storage.sqlite, settings.environ, path, may_make=False)
        return read_inventory(path, key)
    from treadle.store.postgres.visiting import snapshot

    with snapshot(settings) as db:
        return inventory_in(db, has_deletion=True)


async def _store(store: SessionStore, batch: Sequence[_Ready]) -> None:
    """An append is one transaction, and never replaces a session. Together they share a commit."""
    appends = (store.append(record, each.entries, each.restore_from) for _, record, each in batch)
    for outcome in await asyncio.gather(*appends, return_exceptions=True):
        if isinstance(outcome, TreadleError):
            advice = "No session was stored in part. Put that right, and run the import again."
            raise TreadleError(outcome.code, f"{outcome.message} {advice}")
        if isinstance(outcome, BaseException):
            raise outcome


class _Selection:
    def __init__(
        self,
        source: LoomDatabase,
        choices: Choices,
        existing: Inventory,
        idle_days: float,
    ) -> None:
        agents, stored, self._deleted = existing
        self._idle_since = time.time() - idle_days * 86400 if idle_days else 0
        if choices.agent and choices.agent not in agents:
            hint = did_you_mean(choices.agent, agents) or " Name its folder with --dir."
            message = f'The project has no valid agent "{choices.agent}".{hint}'
            raise TreadleError(Code.NOT_FOUND, message)
        if choices.user and not is_user_name(choices.user):
            message = f"--user must be printable text of at most {MAX_USER_BYTES} bytes."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        self._source, self._choices, self._agents, self._stored = source, choices, agents, stored
        self._names = source.agent_names()
        self.summary = Summary()
        with suppress(TreadleError):  # damage is reported with the sessions that it costs
            self.summary.repairs[Repair.STRAY] = source.stray_messages()

    def batches(self, progress: Callable[[int, int], None]) -> Iterator[list[_Ready]]:
        sessions, batch, size = self._source.sessions(), [], 0
        for done, session in enumerate(sessions, 1):
            try:
                outcome = self._prepare(session)
            except TreadleError as error:
                if error.code is not Code.DATA_LOSS:
                    raise
                outcome = _DAMAGED
            if isinstance(outcome, Reason):
                self.summary.skipped.setdefault(outcome, []).append(session.id)
            else:
                self._count(outcome)
                batch.append(outcome)
                size += len(outcome.journal.entries) + 1
            if batch and (size >= _ENTRIES_A_COMMIT or done == len(sessions)):
                yield batch
                progress(done, len(sessions))
                batch, size = [], 0

    def _count(self, ready: _Ready) -> None:
        entries = ready.journal.entries
        self.summary.sessions[ready.agent] += 1
        self.summary.messages += sum(isinstance(entry.body, MESSAGE_TYPES) for entry in entries)
        self.summary.past_retention += ready.last_change < self._idle_since
        self.summary.repairs += ready.journal.repairs

    def _prepare(self, session: LoomSession) -> _Ready | Reason:
        has_own = session.user_id not in ("", DEFAULT_OWNER)
        owner = session.user_id if has_own else self._choices.user or DEFAULT_OWNER
        if session.deleted_at:
            return _DELETED
        if not (0 < len(session.id.encode()) <= _ID_BYTES and is_user_name(owner)):
            return _UNREACHABLE
        key, last = SessionKey(owner, session.id), str(self._source.last_message(session))
        if key in self._deleted:
            return _HIDDEN
        if key in self._stored:
            imported_to = self._stored[key]
            return _TAKEN if imported_to is None else _DONE if imported_to == last else _GROWN
        messages = self._source.messages(session)
        if isinstance(agent := self._agent_of(session, messages), Reason):
            return agent
        journal = Journal(session, messages, self._source.snapshots(session), agent_id(agent))
        journal.repairs[Repair.BAD_TEXT] += self._source.has_bad_text
        self._stored[key] = None  # two of Loom's ids may be one once they are made valid text
        record = SessionRecord(
            0,
            *key,
            agent_id(agent),
            journal.created_at,
            session.updated_at if is_time(session.updated_at) else journal.created_at,
            clip_bytes(session.name, _METADATA_BYTES),
            metadata=_metadata(session, journal) | {LAST_MESSAGE: last},
            # The store adds what the entries cost.
            cost=max(session.total_cost_usd - sum(cost_of(e.body) for e in journal.entries), 0),
        )
        return _Ready(agent, record, journal)

    def _agent_of(self, session: LoomSession, messages: Sequence[LoomMessage]) -> str | Reason:
        mentioned = (session.agent_id, *(message.agent_id for message in reversed(messages)))
        names = [self._names.get(each, each) for each in dict.fromkeys(mentioned) if each]
        if agent := next((name for name in names if name in self._agents), self._choices.agent):
            return agent
        if not names:
            return Reason("Loom recorded no agent. Choose one with --agent")
        name = shorten(names[0], 100)
        return Reason(f'the project has no valid agent "{name}". Add it, or use --agent')


def _metadata(session: LoomSession, journal: Journal) -> dict[str, str]:
    context = parsed(session.context_json)
    if not isinstance(context, dict) or len(session.context_json.encode()) > _METADATA_BYTES:
        journal.repairs[Repair.BAD_CONTEXT] += session.context_json not in ("", "null")
        context = {}
    links = {"loom_agent": session.agent_id, "loom_parent_session": session.parent_session_id}
    return {as_text(key): as_text(value) for key, value in context.items()} | {
        key: clip_bytes(value, _ID_BYTES) for key, value in links.items() if value
    }
