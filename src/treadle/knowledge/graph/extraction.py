"""Having a model read users' messages for facts, after they were answered.

It is never shown a tool's result, and each fact must quote the user, so that a web page or the
agent's own words do not become facts about the user.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import msgspec
from msgspec import Struct

from treadle.context.render import stamp
from treadle.core.entries import Entry, Reply, Started
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.speech import time_of
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import clip_bytes
from treadle.knowledge.graph.findings import INSTRUCTIONS, Findings, Said, drafts_of
from treadle.knowledge.graph.graph import Graph
from treadle.knowledge.scene import Job, Visit
from treadle.store.graph.records import Memory, Origin
from treadle.store.graph.unread import Waiting

_TRIES = 3
_QUESTION_BYTES, _REPLY_CHARACTERS = 16_000, 600
_LEAST_ROOM, _MOST_ROOM = 600, 60_000  # in bytes
_KNOWN, _RECENT = 40, 10
_Shown = dict[str, object]


@dataclass
class _Batch:
    messages: list[_Shown] = field(default_factory=list)
    said: dict[int, Said] = field(default_factory=dict)
    numbers: set[int] = field(default_factory=set)


class Extraction(Struct, frozen=True):
    """Of one session. The caller sees to it that a graph has one at a time."""

    graph: Graph
    visit: Visit
    session: int

    async def run(self, *, is_forced: bool) -> bool:
        """Returns whether any was due. Raises TreadleError, and what is unread stays so."""
        spec, waiting = self.graph.spec, await self._waiting()
        is_due = (
            len(waiting) >= spec.conversation_extraction_cadence
            or sum(each.tool_calls for each in waiting) >= spec.extraction_cadence
        )
        if not (waiting and (is_due or is_forced)):
            return False
        last = waiting[-1].seq  # later turns have their own cadence
        while waiting and await self._read(waiting):
            waiting = [each for each in await self._waiting() if each.seq <= last]
        return True

    async def _waiting(self) -> list[Waiting]:
        unread, agent_id = self.graph.store.unread, self.visit.agent_id
        waiting = await unread.waiting(self.session, agent_id)
        if any(each.tries >= _TRIES for each in waiting):
            count = await unread.give_up(self.session, agent_id, _TRIES)
            log.warning("gave up extracting memories", agent=self.visit.spec.name, messages=count)
        return [each for each in waiting if each.tries < _TRIES]

    async def _read(self, waiting: Sequence[Waiting]) -> bool:
        """As many as go into one call. False if the session is gone."""
        graph, spec = self.graph, self.graph.spec
        room = self.visit.material_bytes("compressor") - len(INSTRUCTIONS)
        room = min(max(room, _LEAST_ROOM), _MOST_ROOM)
        batch = await self._batch(waiting, room * 2 // 3)
        if not (origins := [each.origin for each in batch.said.values()]):
            return False
        await graph.store.unread.count_try(origins)  # first, so that a crash counts too
        known = await self._known(batch, room - _size(batch.messages))
        material = {"messages": batch.messages, "known": list(map(_shown_memory, known.values()))}
        job = Job(
            "extraction",
            "compressor",
            INSTRUCTIONS,
            msgspec.json.encode(material).decode(),
            spec.extraction_timeout_seconds,
        )
        findings, most = await self.visit.consult(job, Findings), spec.max_entities_per_extraction
        drafts = await in_daemon_thread(
            lambda: drafts_of(findings, batch.said, batch.numbers, known, most)
        )
        try:
            await graph.add(drafts, origins)
        except TreadleError as error:
            # If something was forgotten or replaced meanwhile, the next try sees that.
            if error.code not in (Code.ABORTED, Code.NOT_FOUND, Code.FAILED_PRECONDITION):
                raise
        return True

    async def _batch(self, waiting: Sequence[Waiting], room: int) -> _Batch:
        batch, window = _Batch(), self.graph.spec.extraction_window_messages
        for seq, _, _ in waiting:
            entries = await self.graph.store.unread.with_previous(self.session, seq)
            if not entries or not isinstance(started := entries[-1].body, Started):
                break
            text = clip_bytes(started.question.text, min(_QUESTION_BYTES, room // 2))
            at = time_of(entries[-1])
            before = [] if started.question.reset else entries[:-1]
            more = [*_replies(before, at, room // 16), _shown(seq, "user", at, text)][-window:]
            together = [*batch.messages, *more]
            if batch.said and (len(together) > window or _size(together) > room):
                break
            batch.messages, batch.said[seq] = together, Said(Origin(self.session, seq, at), text)
            batch.numbers |= {entry.seq for entry in entries}
        return batch

    async def _known(self, batch: _Batch, room: int) -> dict[str, Memory]:
        """The related ones, faint or not, and the latest: a change may share no word with them."""
        graph = self.graph
        found = [await graph.candidates(each.text, min_salience=0) for each in batch.said.values()]
        latest = (await graph.candidates("", min_salience=0))[:_RECENT]
        known: dict[str, Memory] = {}
        for each in [*(each for rank in zip_longest(*found) for each in rank if each), *latest]:
            size = _size(_shown_memory(each.memory)) + 1
            if each.memory.id not in known and len(known) < _KNOWN and size <= room:
                known[each.memory.id], room = each.memory, room - size
        return known


def _replies(entries: Sequence[Entry], asked_at: float, length: int) -> Iterator[_Shown]:
    """The end of what the user was answering. A backdated message backdates that too."""
    for entry in entries:
        if isinstance(entry.body, Reply) and entry.body.text:
            end = entry.body.text[-min(length, _REPLY_CHARACTERS) :]
            yield _shown(entry.seq, "assistant", min(time_of(entry), asked_at), end)


def _shown(seq: int, role: str, at: float, text: str) -> _Shown:
    return {"message": seq, "from": role, "time": stamp(at).strip("[]"), "text": text}


def _shown_memory(memory: Memory) -> _Shown:
    return {"id": memory.id, "date": memory.event_date, "content": memory.content}


def _size(value: object) -> int:
    return len(msgspec.json.encode(value))
