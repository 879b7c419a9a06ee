"""What operators do with a session's memory: look at it, pin, compact and fork."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from treadle.context import tokens
from treadle.context.conversation import Conversation
from treadle.context.frame import Frame, load_frame
from treadle.core.entries import Ended, Entry, Pinned, Reply
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, SessionRecord
from treadle.core.speech import speaker, whole_text
from treadle.core.tasks import in_daemon_thread, uninterrupted
from treadle.registry.registry import Registry
from treadle.runtime.building.agent import Agent
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.lifecycle import close_abandoned
from treadle.runtime.managing.sessions import Sessions
from treadle.runtime.services import Services
from treadle.runtime.session import NO_TURN, Session
from treadle.runtime.weighing import estimate
from treadle.store.artifacts import ArtifactStore


class View(Struct, frozen=True):
    conversation: Conversation
    frame: Frame
    reply: Entry | None  # that this view led to; None for the view as it is now


class Compaction(Struct, frozen=True):
    messages: int
    tokens_before: int
    tokens_after: int
    version: int


class Inspection(Struct, frozen=True):
    sessions: Sessions
    registry: Registry[Deployment]
    services: Services
    blob: Callable[[str], Awaitable[bytes]]
    artifacts: ArtifactStore

    async def view(self, key: SessionKey, at: int) -> View:
        """At the first model reply from entry `at` on, or now if that is 0."""
        record, store = await self.sessions.get(key), self.sessions.store
        reply = (
            await self._first(record, at, lambda entry: isinstance(entry.body, Reply))
            if at
            else None
        )
        if at and reply is None:
            message = f"The session has no model reply from {at} on. It ends at {record.last_seq}."
            raise TreadleError(Code.NOT_FOUND, message)
        sent = reply.body if reply and isinstance(reply.body, Reply) else None
        if sent and not sent.frame:
            message = "That reply was imported, so its context is unknown. Leave out --at."
            raise TreadleError(Code.NOT_FOUND, message)
        conversation, last_frame = Conversation(), ""
        async for entry in store.entries(record, 1, sent.seen if sent else record.last_seq):
            conversation.apply(entry)
            last_frame = entry.body.frame if isinstance(entry.body, Reply) else last_frame
        if sent:
            return View(conversation, await load_frame(sent.frame, self.blob), reply)
        try:
            agent = await self._agent(record)
            is_bare = agent in self.services.without_tools
            return View(
                conversation, agent.bare_frame if is_bare else agent.frame_for(conversation), None
            )
        except TreadleError:
            if not last_frame:
                raise
            return View(conversation, await load_frame(last_frame, self.blob), None)

    async def pin(self, key: SessionKey, seq: int, *, is_pinned: bool) -> list[int]:
        async with self.sessions.using(key) as (session, record):
            entry = await self._message(record, seq)
            async with session.viewing:
                pins = {at: text for at, text in session.conversation.pins.items() if at != seq}
                if is_pinned:
                    pins[seq] = f"msg:{seq} {speaker(entry)}: {whole_text(entry)}"
                    await _require_room(pins, await self._agent(record))
                if pins != session.conversation.pins:
                    await session.append(NO_TURN, Pinned(pins))
            return sorted(pins)

    async def compact(self, key: SessionKey, keep_turns: int) -> Compaction:
        async with self.sessions.using(key) as (session, record):
            agent = await self._agent(record)
            before, in_view = await estimate(session, agent), _in_view(session)
            await self.services.memory.compact(session, agent, keep_turns)
            folded = len(in_view - _in_view(session))
            return Compaction(
                folded, before, await estimate(session, agent), session.conversation.version
            )

    async def fork(self, key: SessionKey, at: int, new_id: str) -> SessionRecord:
        """A copy up to the end of the turn that holds message `at`, or of everything."""
        async with self.sessions.using(key) as (_, source):
            last = source.last_seq
            if at:
                turn = (await self._message(source, at)).turn
                end = await self._first(
                    source, at, lambda each: each.turn == turn and isinstance(each.body, Ended)
                )
                last = end.seq if end else last
            metadata = source.metadata | {"forked_from": f"{source.id}:{last}"}
            async with self.sessions.making(key.owner, new_id) as fork:
                blank = fork.blank_record(source.agent_id, source.name, source.backend, metadata)
                await uninterrupted(self._copy(source, last, fork, blank))
                assert fork.record is not None
                return fork.record

    async def _copy(
        self, source: SessionRecord, last: int, fork: Session, blank: SessionRecord
    ) -> None:
        async with self.sessions.store.copying(source, last, blank):
            await self.artifacts.copy_session(SessionKey(source.owner, source.id), fork.key)
        await fork.load(afresh=True)
        await close_abandoned(fork)

    async def _message(self, record: SessionRecord, seq: int) -> Entry:
        async for entry in self.sessions.store.entries(record, max(seq, 1), seq, messages=True):
            return entry
        message = f"The session has no message {seq}. `treadle sessions show` gives the numbers."
        raise TreadleError(Code.NOT_FOUND, message)

    async def _first(
        self, record: SessionRecord, seq: int, is_wanted: Callable[[Entry], bool]
    ) -> Entry | None:
        async for entry in self.sessions.store.entries(record, seq):
            if is_wanted(entry):
                return entry
        return None

    async def _agent(self, record: SessionRecord) -> Agent:
        slot = self.registry.find(record.agent_id)
        if slot.live is None:
            raise TreadleError(
                Code.FAILED_PRECONDITION, f'The agent "{slot.name}" has no working revision.'
            )
        switches = record.models.get(record.agent_id)
        return await slot.live.agent.current(switches) if switches else slot.live.agent.latest


def _in_view(session: Session) -> set[int]:
    return {item.seq for item in session.conversation.items}


async def _require_room(pins: dict[int, str], agent: Agent) -> None:
    limit = agent.budget.pins
    if not await in_daemon_thread(lambda: tokens.fits("\n".join(pins.values()), limit - len(pins))):
        raise TreadleError(
            Code.RESOURCE_EXHAUSTED,
            f"Pins may take {limit:,} tokens of this window. Unpin one, or pin a shorter message.",
        )
