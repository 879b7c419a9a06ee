"""Conversations whose client keeps the history, and sends all of it with each question."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from treadle.core.entries import Body, Ended, Entry, Question, Reply, Started
from treadle.core.errors import Code, TreadleError
from treadle.core.records import TurnRecord
from treadle.core.tasks import in_daemon_thread, uninterrupted
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Turn

_REMEMBERED = 20_000
_UNANSWERED = Ended("interrupted", Code.ABORTED, "The caller's history has no answer to this.")


class Exchange(NamedTuple):
    question: Question
    answer: str = ""


class History(NamedTuple):
    exchanges: Sequence[Exchange]
    digest: str

    @staticmethod
    def of(exchanges: Sequence[Exchange]) -> "History":
        digest = ""
        for exchange in exchanges:
            digest = _extended(digest, exchange)
        return History(exchanges, digest)


class Histories:
    """Goes on in the session that holds just that history, and else writes it to a new one.

    Which session holds which is known only in memory: forgetting costs one more session.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # By owner, agent and digest: the session's number, and the turn that the history ends on.
        self._ends: OrderedDict[tuple[str, str, str], tuple[int, TurnRecord]] = OrderedDict()
        self._key_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def submit(self, owner: str, agent_id: str, history: History, question: Question) -> Turn:
        runtime, key = self._engine.runtime, question.key
        if key:  # so that the same key with another history is another request
            question = msgspec.structs.replace(question, request=history.digest)

        async def submit_to(session_id: str) -> Turn:
            return await runtime.submit(
                owner, session_id, agent_id, question, watched=True, on_busy="reject"
            )

        if not history.exchanges:
            return await submit_to("")
        lock = self._key_locks.setdefault((owner, key), asyncio.Lock()) if key else asyncio.Lock()
        async with lock:
            if key and (earlier := await runtime.with_key(owner, key)):
                return await submit_to(earlier.session.id)
            if session_id := await self._claim(owner, agent_id, history):
                try:
                    return await submit_to(session_id)
                except TreadleError as error:
                    if error.code is not Code.ABORTED:  # else it is busy, or being deleted
                        raise
            return await submit_to(await self._write(owner, agent_id, history))

    async def remember(self, history: History, turn: Turn, answer: str) -> None:
        """`answer` is the text that the client was given, and so will send back."""
        record = await self._engine.sessions.store.get(turn.session)
        # Tool results are not in the history, so two chats that read alike may differ in them.
        if record and not record.tool_calls and not turn.progress.tools.tried:
            digest = _extended(history.digest, Exchange(turn.question, answer))
            end = record.number, TurnRecord(turn.session, turn.number)
            self._ends[record.owner, turn.agent_id, digest] = end
            if len(self._ends) > _REMEMBERED:
                self._ends.popitem(last=False)

    async def _claim(self, owner: str, agent_id: str, history: History) -> str:
        """Of requests with the same history, only the first gets the session."""
        if (end := self._ends.pop((owner, agent_id, history.digest), None)) is None:
            return ""
        (number, turn), turns = end, self._engine.sessions.store.turns
        latest = await turns.page(owner, number, only_open=False, offset=0, limit=1)
        return turn.session.id if latest == [turn] else ""

    async def _write(self, owner: str, agent_id: str, history: History) -> str:
        entries = await in_daemon_thread(lambda: _journal(agent_id, history.exchanges))
        sessions = self._engine.sessions
        async with sessions.making(owner) as session:

            async def write() -> None:
                await sessions.store.append(session.blank_record(agent_id), entries, 1)
                await session.load(afresh=True)

            await uninterrupted(write())
            return session.key.id


def _extended(digest: str, exchange: Exchange) -> str:
    """Clients trim what they show, and send that back."""
    question = exchange.question
    said = digest, question.text.strip(), question.images, exchange.answer.strip()
    return hashlib.sha256(msgspec.msgpack.encode(said)).hexdigest()


def _journal(agent_id: str, exchanges: Sequence[Exchange]) -> list[Entry]:
    entries: list[Entry] = []
    now = time.time()
    for question, answer in exchanges:
        turn = len(entries) + 1
        bodies: list[Body] = [Started(agent_id, "", question)]
        if answer:
            reply = Reply("caller", "history", frame="", seen=turn, text=answer, cost=0.0)
            bodies += [reply, Ended("completed")]
        else:
            bodies.append(_UNANSWERED)
        entries += [Entry(seq, turn, now, body) for seq, body in enumerate(bodies, turn)]
    return entries
