"""A session in memory: its journal, and its queue of turns.

Among replicas, the one that stores the first of a session's open turns holds the session, and runs
them all. Any other is a guest: it may add to the journal, which is how it reaches the holder. Each
append names the last entry and the epoch that it knows, and whoever is behind catches up first.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakSet

from msgspec.structs import replace

from treadle.context.conversation import Conversation
from treadle.context.meter import Meter
from treadle.context.stubs import OversizeStub
from treadle.core.entries import (
    Body,
    Entry,
    Evicted,
    Folded,
    Pinned,
    Queued,
    Started,
    Stepped,
    ToolResult,
)
from treadle.core.errors import Code, TreadleError
from treadle.core.progress import Progress
from treadle.core.records import SessionKey, SessionRecord
from treadle.core.signal import Signal
from treadle.core.tasks import uninterrupted, until_done
from treadle.runtime.building.cast import Switches
from treadle.runtime.endings import DELETED
from treadle.runtime.turn import Turn, error_of
from treadle.store.sessions import Appending, Moved, SessionStore

NO_TURN = 0
_TAKEN_OVER = "Another replica has taken the turn over. Send the same request again."
Draft = Body | Callable[[int], Body]  # a function is given the entry's number
# Told of each commit, on the event loop. It must be quick, and must not raise.
Observer = Callable[[SessionRecord, Sequence[Entry], Turn | None, Progress | None], None]


def with_stub(body: Started | ToolResult, stub: OversizeStub | None) -> Draft:
    return body if stub is None else lambda seq: replace(body, stub=stub.numbered(seq))


@dataclass
class Hooks:
    observers: list[Observer] = field(default_factory=list)
    # Told of a turn that a guest has queued, in a session that this process holds.
    on_queued: Callable[["Session", Queued, Entry], None] = lambda *_: None


class Session:
    """Changes in memory only after the store has committed."""

    def __init__(self, key: SessionKey, store: SessionStore, hooks: Hooks) -> None:
        self.key, self._store, self._hooks = key, store, hooks
        self.record: SessionRecord | None = None
        self.conversation = Conversation()
        self.turns: list[Turn] = []  # in arrival order; the first is the one that may run
        self.mirrors: WeakSet[Turn] = WeakSet()  # of turns that others run, while anyone cares
        self.changed = Signal()
        self.meter = Meter()
        self.viewing = (
            asyncio.Lock()
        )  # held by a model call, so the view is rewritten between calls
        self.is_closed = False  # to new turns, while it is purged or copied into
        self.holders = 0
        self.is_shared = store.fleet.is_shared
        self.writing = asyncio.Lock()  # while it is held, the journal in memory stands still
        self._is_loaded = self._is_known_empty = False

    @property
    def live_turn(self) -> int:
        live = self.conversation.live
        return live.turn if live else NO_TURN

    @property
    def is_held_here(self) -> bool:
        return any(turn.is_held_here for turn in self.turns)

    @property
    def is_busy_elsewhere(self) -> bool:
        """Or its replica has died, and none has taken it over yet."""
        return self.is_shared and bool(self.conversation.open_turns) and not self.is_held_here

    @property
    def size(self) -> int:
        return self.conversation.size + self.conversation.image_bytes

    def agent_for(self, turn: Turn) -> str:
        """The one it names, else the last one named before it, else the session's."""
        ahead = takewhile(lambda each: each is not turn, self.turns)
        named = [each.wanted_agent for each in (*ahead, turn) if each.wanted_agent]
        return named[-1] if named else self.record.agent_id if self.record else ""

    def switches(self, agent_id: str) -> Switches:
        return self.record.models.get(agent_id, {}) if self.record else {}

    def blank_record(
        self,
        agent_id: str,
        name: str = "",
        backend: str = "",
        metadata: dict[str, str] | None = None,
    ) -> SessionRecord:
        now = time.time()
        return SessionRecord(0, *self.key, agent_id, now, now, name, backend, metadata or {})

    async def load(self, *, afresh: bool = False) -> None:
        """Among replicas, it looks each time for what the others have written."""
        self._store.require_reachable()
        async with self.writing:
            is_current = self._is_known_empty or (self._is_loaded and not self.is_shared)
            self._is_known_empty = False
            if afresh or not is_current:
                await self._catch_up(afresh=afresh)

    def take_as_empty(self) -> None:
        self._is_loaded = self._is_known_empty = True

    async def create(self, record: SessionRecord) -> SessionRecord:
        async with self.writing:
            self._is_loaded = False  # in case we are cancelled while the store goes on
            self.record = await self._store.append(record, (), 1)
            self._is_loaded = True
            return self.record

    async def append(self, turn: Turn | int, *drafts: Draft) -> None:
        """One transaction, for a turn or the number of one that this process does not run.

        Memory stays true to the store even if the caller is cancelled.
        """
        await self.append_these(turn, lambda: drafts)

    async def append_these(self, turn: Turn | int, choose: Callable[[], Sequence[Draft]]) -> None:
        """For entries that depend on the journal. If that has moved on, they are chosen again."""
        async with self.writing:
            view = self.conversation.rewritten_seq
            while drafts := choose():
                if await self._commit(turn, drafts, view):
                    return
                await self._catch_up()

    async def append_beside(self, turn: Turn, body: Body) -> None:
        """For entries that many tasks of one turn write at once, which then share commits."""
        taken: list[Body] = []

        def waiting() -> list[Body]:
            taken.extend(turn.unwritten)
            turn.unwritten, steps = [], turn.progress.steps
            # Two who wait for one step may both bring its end, whose cost must count once.
            ends = {each.step: each for each in taken if isinstance(each, Stepped)}
            others = [each for each in taken if not isinstance(each, Stepped)]
            late = turn.progress.ended
            return (
                [] if late else [*others, *(ends[step] for step in ends if step not in steps.ended)]
            )

        async def write() -> None:
            await self.append_these(turn, waiting)
            if turn.is_lost and turn.failure:
                raise turn.failure
            if not self._is_loaded:  # the commit that it was part of has failed
                raise TreadleError(Code.UNAVAILABLE, "Cannot write to the store.", "store_failed")

        turn.unwritten.append(body)
        await uninterrupted(write())

    async def _commit(self, turn: Turn | int, drafts: Sequence[Draft], view: int) -> bool:
        """False if the store has entries that memory lacks."""
        own = turn if isinstance(turn, Turn) else None
        before, now = self._record_for(own), time.time()
        first = before.last_seq + 1
        number = (turn.number or first) if isinstance(turn, Turn) else turn
        entries = [
            Entry(seq, number, now, draft(seq) if callable(draft) else draft)
            for seq, draft in enumerate(drafts, first)
        ]
        if self.is_shared and any(isinstance(e.body, Folded | Evicted | Pinned) for e in entries):
            self._require_view(view)
        restore_from = self.conversation.restore_from
        appending = self._store.begin_append(before, entries, restore_from, is_live=True)
        try:
            await until_done(appending.written)
        except asyncio.CancelledError:
            with suppress(TreadleError):
                self._take_in(appending, entries, own)
            raise
        return self._take_in(appending, entries, own)

    def _take_in(self, appending: Appending, entries: Sequence[Entry], own: Turn | None) -> bool:
        try:
            self.record = self._store.finish_append(appending)
        except TreadleError as error:
            if isinstance(error, Moved) and self.is_shared:
                return False
            self._is_loaded = False  # a commit that failed may still have reached the disk
            raise
        self._is_known_empty = False
        progress = self.conversation.open_turns.get(entries[0].turn)
        for entry in entries:
            self._apply(entry, own)
        self.changed.fire()
        for observe in self._hooks.observers:
            observe(self.record, entries, own, own.progress if own else progress)
        return True

    def _record_for(self, turn: Turn | None) -> SessionRecord:
        """As the store should have it, but for what a turn's first entry changes."""
        if turn and turn.is_lost and turn.failure:
            raise turn.failure
        record = self.record or self.blank_record("")
        if not turn or turn.number:
            if not record.number:
                raise TreadleError(Code.ABORTED, "The session was deleted meanwhile.")
            return record
        if not record.number and turn.question.parent:
            record = replace(record, root=turn.question.parent.root)
        is_free = self.is_shared and not self.conversation.open_turns
        return replace(record, holder=self._store.fleet.number) if is_free else record

    def _require_view(self, view: int) -> None:
        """Only the holder knows when no model call is under way."""
        if self.is_busy_elsewhere or self.conversation.rewritten_seq != view:
            message = (
                "Another replica is at work in the session. Try again once its turn has ended."
            )
            raise TreadleError(Code.ABORTED, message, "busy")

    async def _catch_up(self, *, afresh: bool = False) -> None:
        old, record = self.record, await self._store.get(self.key)
        is_same = bool(old and record and old.number == record.number)
        if old and self.is_shared and not (is_same and record and record.epoch == old.epoch):
            self._give_up(is_deleted=not is_same)
        if old and record and is_same and self.is_shared and not afresh:
            news = [each async for each in self._store.entries(record, old.last_seq + 1)]
            self.record = record
            for entry in news:
                if isinstance(entry.body, Queued) and entry.body.guest_at and self.is_held_here:
                    self._hooks.on_queued(self, entry.body, entry)
                self._apply(entry, None)
        else:
            conversation = Conversation()
            if record:
                async for entry in self._store.restoring(record):
                    conversation.apply(entry)
                conversation.last_seq = record.last_seq
            self.record, self.conversation = record, conversation
        self._is_loaded = True
        if old != record:
            self.changed.fire()

    def _give_up(self, *, is_deleted: bool) -> None:
        for turn in [each for each in self.turns if each.is_held_here]:
            taken_over = TreadleError(Code.UNAVAILABLE, _TAKEN_OVER, "suspended")
            turn.lose(error_of(DELETED) if is_deleted else taken_over)
        for mirror in list(self.mirrors) if is_deleted else ():
            self.drop_mirror(mirror, error_of(DELETED))

    def drop_mirror(self, mirror: Turn, failure: TreadleError | None = None) -> None:
        self.mirrors.discard(mirror)
        mirror.failure, mirror.home = failure, None
        mirror.finish()

    def _apply(self, entry: Entry, writer: Turn | None) -> None:
        self.conversation.apply(entry)
        if writer and not writer.is_mirror:
            writer.record(entry)
        if not (self.is_shared and entry.turn):
            return
        for turn in [*self.turns, *self.mirrors]:
            if turn.number == entry.turn and turn.last_seq < entry.seq and not turn.is_lost:
                turn.record(entry)
                if turn.is_mirror and turn.progress.ended:
                    self.drop_mirror(turn)
