"""Sessions in memory: each one's journal, its queue of turns, and the bounded cache of them."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from msgspec.structs import replace

from treadle.context.conversation import Conversation
from treadle.context.meter import Meter
from treadle.context.stubs import OversizeStub
from treadle.core.entries import Body, Entry, Started, Stepped, ToolResult
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, SessionRecord
from treadle.core.signal import Signal
from treadle.core.tasks import uninterrupted
from treadle.runtime.cast import Switches
from treadle.runtime.turn import Turn
from treadle.spec.limits import Limits
from treadle.store.sessions import SessionStore

NO_TURN = 0
Draft = Body | Callable[[int], Body]  # a function is given the entry's number
# Told of each commit, on the event loop. It must be quick, and must not raise.
Observer = Callable[[SessionRecord, Sequence[Entry], Turn | None], None]


def with_stub(body: Started | ToolResult, stub: OversizeStub | None) -> Draft:
    return body if stub is None else lambda seq: replace(body, stub=stub.numbered(seq))


class Session:
    """Changes in memory only after the store has committed."""

    def __init__(self, key: SessionKey, store: SessionStore, observers: Sequence[Observer]) -> None:
        self.key, self._store, self._observers = key, store, observers
        self.record: SessionRecord | None = None
        self.conversation = Conversation()
        self.turns: list[Turn] = []  # in arrival order; the first is the one that may run
        self.changed = Signal()
        self.meter = Meter()
        self.viewing = (
            asyncio.Lock()
        )  # held by a model call, so the view is rewritten between calls
        self.is_closed = False  # to new turns, while it is purged or copied into
        self.holders = 0
        self._is_loaded = False
        self._writing = asyncio.Lock()

    @property
    def live_turn(self) -> int:
        live = self.conversation.live
        return live.turn if live else NO_TURN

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
        async with self._writing:
            if self._is_loaded and not afresh:
                return
            record, conversation = await self._store.get(self.key), Conversation()
            if record:
                async for entry in self._store.entries(record, record.restore_from):
                    conversation.apply(entry)
                conversation.last_seq = record.last_seq
            self.record, self.conversation, self._is_loaded = record, conversation, True

    def take_as_empty(self) -> None:
        self._is_loaded = True

    async def create(self, record: SessionRecord) -> SessionRecord:
        async with self._writing:
            self._is_loaded = False  # in case we are cancelled while the store goes on
            self.record = await self._store.append(record, (), 1)
            self._is_loaded = True
            return self.record

    async def append(self, turn: Turn | int, *drafts: Draft) -> None:
        """One transaction, for a turn or the number of one that nobody runs.

        Memory stays true to the store even if the caller is cancelled.
        """
        await self.append_these(turn, lambda: drafts)

    async def append_these(self, turn: Turn | int, choose: Callable[[], Sequence[Draft]]) -> None:
        """For entries that depend on the journal: no other is appended while they are chosen."""
        async with self._writing:
            if drafts := choose():
                await uninterrupted(self._commit(turn, drafts))

    async def append_beside(self, turn: Turn, body: Body) -> None:
        """For entries that many tasks of one turn write at once, which then share commits."""

        def waiting() -> list[Body]:
            taken, turn.unwritten, steps = turn.unwritten, [], turn.progress.steps
            # Two who wait for one step may both bring its end, whose cost must count once.
            ends = {each.step: each for each in taken if isinstance(each, Stepped)}
            others = [each for each in taken if not isinstance(each, Stepped)]
            late = turn.progress.ended
            return (
                [] if late else [*others, *(ends[step] for step in ends if step not in steps.ended)]
            )

        async def write() -> None:
            await self.append_these(turn, waiting)
            if not self._is_loaded:  # the commit that it was part of has failed
                raise TreadleError(Code.UNAVAILABLE, "Cannot write to the store.", "store_failed")

        turn.unwritten.append(body)
        await uninterrupted(write())

    async def _commit(self, turn: Turn | int, drafts: Sequence[Draft]) -> None:
        before, now = self.record or self.blank_record(""), time.time()
        if not before.number and (not isinstance(turn, Turn) or turn.number):
            raise TreadleError(Code.ABORTED, "The session was deleted meanwhile.")
        if not before.number and isinstance(turn, Turn) and turn.question.parent:
            before = replace(before, root=turn.question.parent.root)
        first = before.last_seq + 1
        number = (turn.number or first) if isinstance(turn, Turn) else turn
        entries = [
            Entry(seq, number, now, draft(seq) if callable(draft) else draft)
            for seq, draft in enumerate(drafts, first)
        ]
        try:
            self.record = await self._store.append(
                before, entries, self.conversation.restore_from, is_live=True
            )
        except TreadleError:
            self._is_loaded = False  # a commit that failed may still have reached the disk
            raise
        for entry in entries:
            self.conversation.apply(entry)
            if isinstance(turn, Turn):
                turn.record(entry)
        self.changed.fire()
        for observe in self._observers:
            observe(self.record, entries, turn if isinstance(turn, Turn) else None)


class SessionCache:
    """Sessions in use always stay. Idle ones leave when over a limit, the least recent first."""

    def __init__(self, store: SessionStore, limits: Limits) -> None:
        self._store, self._limits = store, limits
        self._held: dict[SessionKey, Session] = {}
        self._idle: OrderedDict[SessionKey, Session] = OrderedDict()
        self._idle_size = 0
        self.observers: list[Observer] = []

    def held(self) -> list[Session]:
        return list(self._held.values())

    def under(self, root: int) -> list[Session]:
        """Those in memory that the session of this number began."""
        every = (*self._held.values(), *self._idle.values())
        return [each for each in every if each.record and each.record.root == root]

    def forget_missing(self) -> None:
        """After a restore, which may have brought back more sessions than the one named."""
        for key in [key for key, each in self._idle.items() if each.record is None]:
            del self._idle[key]

    def acquire(self, key: SessionKey) -> Session:
        if idle := self._idle.pop(key, None):
            self._idle_size -= idle.size
        session = self._held[key] = (
            idle or self._held.get(key) or Session(key, self._store, self.observers)
        )
        session.holders += 1
        return session

    def release(self, session: Session) -> None:
        session.holders -= 1
        if session.holders:
            return
        self._idle[session.key] = self._held.pop(session.key)
        self._idle_size += session.size
        limits = self._limits
        while len(self._idle) > limits.cached_sessions or self._idle_size > limits.cache_bytes:
            self._idle_size -= self._idle.popitem(last=False)[1].size

    @contextmanager
    def holding(self, key: SessionKey) -> Iterator[Session]:
        session = self.acquire(key)
        try:
            yield session
        finally:
            self.release(session)

    async def unused_id(self, owner: str) -> str:
        while True:  # ids have Loom's form, which is short enough to collide
            with self.holding(SessionKey(owner, f"sess_{secrets.token_hex(4)}")) as session:
                await session.load()
                if session.record is None and session.holders == 1:
                    return session.key.id
