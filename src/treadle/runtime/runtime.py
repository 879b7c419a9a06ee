"""Admitting, ordering and recovering turns. Every turn's task is owned here."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from weakref import WeakSet, WeakValueDictionary

import msgspec

from treadle.core.entries import Ended, Entry, Parent, Question, Queued, Started
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.records import SessionKey, SessionRecord, TurnRecord, digest_of
from treadle.core.trace_ids import trace_id_of
from treadle.registry.registry import Registry
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.children import UNWANTED
from treadle.runtime.endings import INTERRUPTED, REPLACED
from treadle.runtime.lifecycle import (
    Lifecycle,
    OnBusy,
    Stage,
    overloaded,
    require_room,
)
from treadle.runtime.releasing.canary import Canaries
from treadle.runtime.releasing.trial import Trial
from treadle.runtime.replicas import Replicas
from treadle.runtime.services import Services
from treadle.runtime.session import Session
from treadle.runtime.session_cache import SessionCache
from treadle.runtime.steps import closing
from treadle.runtime.turn import Turn
from treadle.runtime.turn_log import logging_turn
from treadle.store.scope import acting_user, is_patient

_Locks = WeakValueDictionary[tuple[str, str], asyncio.Lock]  # by owner and name
_DRAIN_LOOK_SECONDS = 0.02
_AFTERWORK_SECONDS = 1


class Runtime:
    def __init__(
        self,
        registry: Registry[Deployment],
        sessions: SessionCache,
        services: Services,
        canaries: Canaries,
        replicas: Replicas,
    ) -> None:
        self._sessions, self._store, self._limits = sessions, services.store, services.limits
        self._stage = Stage(registry, services, canaries, replicas, asyncio.Lock())
        sessions.hooks.on_queued = self._take_guest
        self._tasks: dict[Turn, asyncio.Task[None]] = {}
        self._guests: WeakSet[Turn] = WeakSet()  # that calls here own, and other replicas run
        self._is_interrupted = False
        self.recovered = asyncio.Event()
        self._keyed: dict[tuple[str, str], Turn] = {}
        self._key_locks: _Locks = WeakValueDictionary()
        self._arrival_locks: _Locks = WeakValueDictionary()

    @property
    def takes_turns(self) -> bool:
        return self.recovered.is_set() and not self._stage.is_draining

    async def recover(self) -> None:
        """Of the turns that the last process left open, resume the server's and close the rest."""
        leases = self._store.leases
        await self.take_up(await (leases.adopt(()) if leases else self._store.with_open_turns()))

    async def take_up(self, sessions: Sequence[SessionKey]) -> None:
        self.recovered.clear()
        try:
            for key in sessions:
                with self._sessions.holding(key) as session:
                    try:
                        await self._recover(session)
                    except TreadleError as error:  # it is tried again, or the next turn closes it
                        log.error("cannot recover a session", why=error.loggable)
        finally:
            self.recovered.set()

    async def submit(
        self,
        owner: str,
        session_id: str,
        agent: str,
        question: Question,
        *,
        watched: bool,
        on_busy: OnBusy = "queue",
        is_first: bool = False,
        trial: Trial | None = None,
    ) -> Turn:
        """With a key that is in use, returns that key's turn. Without a session, makes one.

        `is_first` spares two reads, where neither the key nor the session can be in the store.
        """
        if question.key:
            asked = msgspec.structs.replace(question, traceparent="")  # a retry has another
            request = msgspec.msgpack.encode((session_id, agent, asked), order="sorted")
            question = msgspec.structs.replace(question, request=digest_of(request))
        async with (
            _lock(self._arrival_locks, owner, session_id),  # none overtakes a key's look-up
            _lock(self._key_locks, owner, question.key),
        ):
            may_be_known = question.key and not is_first
            turn = await self.with_key(owner, question.key) if may_be_known else None
            if turn is None:
                key = SessionKey(owner, session_id or await self._sessions.unused_id(owner))
                turn = self._admit(Turn(key, agent, question, watched=watched), on_busy)
                turn.trial = turn.trial or trial
                if is_first and turn.home:
                    turn.home.take_as_empty()
        if question.key and self._store.fleet.is_shared:
            await turn.wait_until_stored()
            if turn.failure and turn.failure.cause == "key_taken":
                turn = await self.with_key(owner, question.key) or turn
        if turn.question.request != question.request:
            message = "This idempotency key was used for another request. Give each its own key."
            raise TreadleError(Code.ALREADY_EXISTS, message, "key_conflict")
        return turn

    async def with_key(self, owner: str, key: str) -> Turn | None:
        if turn := self._keyed.get((owner, key)):
            return turn
        stored = await self._store.turns.with_key(owner, key)
        return await self.find(stored) if stored else None

    async def find(self, which: TurnRecord) -> Turn | None:
        """The turn itself while it lasts, and afterwards one that is read from the journal."""
        if not which.number:
            return None
        with self._sessions.holding(which.session) as session:
            if turn := _running(session, which.number):
                return turn
        record = await self._store.get(which.session)
        if record is None or (read := await self._read(record, which.number)) is None:
            return None
        if not read.progress.ended:
            with self._sessions.holding(which.session) as session:  # it may just have been stored
                if began := _running(session, which.number):
                    return began
                if session.is_shared:
                    return await self._mirror(session, which.number)
            read.failure = TreadleError(Code.UNAVAILABLE, INTERRUPTED.error, "suspended")
        read.finish()
        return read

    async def _mirror(self, session: Session, number: int) -> Turn | None:
        await session.load()
        async with session.writing:
            known = [each for each in session.mirrors if each.number == number]
            if turn := _running(session, number) or next(iter(known), None):
                return turn
            if turn := await self._read(session.record, number) if session.record else None:
                if turn.progress.ended:
                    turn.finish()
                else:
                    turn.stopped_by = None  # `_read` took a request to stop for its own
                    turn.watched = False
                    self._stage.replicas.mirror(session, turn)
            return turn

    async def trace_id(self, turn: Turn) -> str:
        """Of a turn that is stored. Empty if its session was deleted meanwhile."""
        with self._sessions.holding(turn.session) as session:
            record = session.record or await self._store.get(turn.session)
        return trace_id_of(record, turn.number) if record else ""

    @property
    def open_turns(self) -> int:
        return len(self._tasks)

    async def turns_of(self, agent_id: str, owner: str | None = None) -> list[Turn]:
        """Those that have not ended, on any replica."""
        if self._store.fleet.is_shared:
            found = [
                await self.find(each) for each in await self._store.turns.open_of(agent_id, owner)
            ]
            return list(filter(None, found))
        return [
            t for t in self._tasks if t.agent_id == agent_id and owner in (None, t.session.owner)
        ]

    async def drain(self, seconds: float) -> None:
        """It does not wait for people: a turn with a key goes on waiting after the restart."""
        self._stage.is_draining, deadline = True, time.monotonic() + seconds
        while time.monotonic() < deadline and self._has_work():  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_LOOK_SECONDS)
        while self._tasks:  # a turn that was failing may begin to compensate meanwhile
            self.interrupt()
            await asyncio.wait(self._tasks.values(), timeout=_DRAIN_LOOK_SECONDS)
        await self._stage.services.memory.cancel()
        await self._stage.services.afterwork.finish(
            min(deadline - time.monotonic(), _AFTERWORK_SECONDS)
        )

    def _has_work(self) -> bool:
        guests = () if self._is_interrupted else self._guests
        is_awaited = any(
            not (each.is_done or each.stopped_by or each.only_waits) for each in guests
        )
        return is_awaited or any(map(_is_at_work, self._tasks))

    def interrupt(self) -> None:
        # A new turn would close the suspended ones as abandoned.
        self._stage.is_draining = self._is_interrupted = True
        for turn in self._tasks:
            turn.stop(INTERRUPTED)

    def _admit(self, turn: Turn, on_busy: OnBusy) -> Turn:
        """Takes its place in the session's queue at once, so the order is that of arrival."""
        is_awaited = bool(turn.question.parent and turn.question.parent.turn)
        if self._is_interrupted or (self._stage.is_draining and not is_awaited):
            raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.", "suspended")
        if len(self._tasks) >= self._limits.running_turns:
            raise overloaded("The server runs", self._limits.running_turns, "running_turns")
        with self._sessions.holding(turn.session) as session:
            if session.is_closed:
                raise TreadleError(Code.ABORTED, "The session is being deleted or copied into.")
            ahead = list(filter(_is_under_way, session.turns))
            require_room(
                on_busy, len(ahead if on_busy == "reject" else session.turns), self._limits
            )
            if on_busy == "interrupt":
                agent, registry = session.agent_for(turn), self._stage.registry
                if agent and not registry.awaits_checks(agent):
                    registry.serving(agent)  # what will be refused interrupts nothing
                for earlier in ahead:
                    earlier.stop(REPLACED)
            self._begin(session, turn, on_busy)
            return turn

    def _begin(self, session: Session, turn: Turn, on_busy: OnBusy = "queue") -> None:
        turn.home, queue = session, session.turns
        if (parent := turn.question.parent) and parent.turn:
            self._attach(turn, parent)
        # One that is stored already has come before all that are not.
        stored = [at for at, each in enumerate(queue, 1) if each.number]
        queue.insert(max(stored, default=0) if turn.number else len(queue), turn)
        for each in queue[1:2]:
            each.may_run.clear()
        queue[0].may_run.set()
        if turn.question.key:
            self._keyed[turn.session.owner, turn.question.key] = turn
        work = Lifecycle(self._stage, self._sessions.acquire(session.key), turn, on_busy)
        self._tasks[turn] = asyncio.create_task(self._own(work))

    def _take_guest(self, session: Session, queued: Queued, entry: Entry) -> None:
        turn = Turn(session.key, queued.agent_id, queued.question, watched=True)
        turn.record(entry)
        self._begin(session, turn)
        if self._is_interrupted:
            turn.stop(INTERRUPTED)

    def _attach(self, turn: Turn, parent: Parent) -> None:
        with self._sessions.holding(SessionKey(turn.session.owner, parent.session)) as above:
            waiting = _running(above, parent.turn)
        if waiting and not waiting.progress.ended:
            waiting.adopt(parent.step, turn)
        elif waiting or not (above.is_shared and turn.number):  # else another replica may wait
            turn.stop(UNWANTED)

    async def _own(self, work: Lifecycle) -> None:
        session, turn = work.session, work.turn
        acting_user.set(turn.session.owner)
        is_patient.set(turn.is_patient)
        try:
            with logging_turn(session, turn, self._stage.registry.name_of):
                await work.run()
        except Exception as error:
            log_bug("turn failed", error)
            if not turn.progress.ended:
                turn.failure = TreadleError(
                    Code.INTERNAL, "A bug in Treadle. See the server's log."
                )
        finally:
            session.turns.remove(turn)
            if session.turns:
                session.turns[0].may_run.set()
            self._sessions.release(session)
            if self._keyed.get(key := (turn.session.owner, turn.question.key)) is turn:
                del self._keyed[key]
            del self._tasks[turn]
            if not turn.is_mirror:
                turn.home = None
                turn.finish()
            elif not turn.question.key:
                self._guests.add(turn)

    async def _recover(self, session: Session) -> None:
        await session.load()
        async with session.writing:
            record, is_in_use = (
                session.record,
                any(each.is_held_here or each.is_lost for each in session.turns),
            )
            if record is None or is_in_use or record.holder != self._store.fleet.number:
                return
            # One behind the turn that runs may have been stored sooner.
            opened = sorted(session.conversation.open_turns.values(), key=lambda p: not p.started)
            lasting = [p for p in opened if p.outlives_process or p.is_waiting_guest]
            turns = list(filter(None, [await self._read(record, p.turn) for p in lasting]))
            for turn in turns if session.is_shared else ():
                if not await self._is_wanted(turn):
                    turn.stop(UNWANTED)
            for turn in turns:
                self._begin(session, turn)
        for progress in opened:
            if progress.turn not in {turn.number for turn in turns}:
                await session.append_these(progress.turn, partial(closing, progress, INTERRUPTED))

    async def _is_wanted(self, turn: Turn) -> bool:
        """Unless the turn that waited for it has ended."""
        if not ((parent := turn.question.parent) and parent.turn):
            return True
        return await self._store.turns.is_open(
            SessionKey(turn.session.owner, parent.session), parent.turn
        )

    async def _read(self, record: SessionRecord, number: int) -> Turn | None:
        turn, before = None, []
        async for entry in self._store.entries(record, number):
            if entry.turn != number:
                if turn is None:
                    return None
                continue
            before.append(entry)  # a reset comes before the question
            if turn is None and isinstance(body := entry.body, Queued | Started):
                key = SessionKey(record.owner, record.id)
                turn = Turn(key, body.agent_id, body.question, watched=True)
            while turn and before:
                turn.record(before.pop(0))
            if isinstance(entry.body, Ended):
                break
        return turn


async def end_turns(turns: list[Turn], ending: Ended, *, after_seconds: float = 0) -> None:
    """Give the turns that long to finish, then stop them, and wait until they have ended."""
    with suppress(TimeoutError):
        async with asyncio.timeout(after_seconds):
            for turn in turns:
                await turn.wait()
    for turn in turns:
        turn.stop(ending)
    for turn in turns:
        await turn.wait()


def _lock(locks: _Locks, owner: str, name: str) -> asyncio.Lock:
    """What has no name is shared with nobody."""
    return locks.setdefault((owner, name), asyncio.Lock()) if name else asyncio.Lock()


def _is_under_way(turn: Turn) -> bool:
    return not turn.progress.ended and bool(turn.progress.failing or not turn.stopped_by)


def _is_at_work(turn: Turn) -> bool:
    if not turn.number:
        return True
    return turn.may_run.is_set() and not turn.is_done and not turn.only_waits


def _running(session: Session, number: int) -> Turn | None:
    return next(
        (turn for turn in session.turns if turn.number == number and not turn.is_lost), None
    )
