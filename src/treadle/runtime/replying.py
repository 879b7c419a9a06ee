"""Getting the next reply of a turn from one model, and storing it."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from treadle.context.frame import Frame
from treadle.context.stubs import refused_stub
from treadle.core.checks import FINAL_ANSWER
from treadle.core.entries import Answered, Decided, Evicted, Reply
from treadle.core.errors import Fault, ProviderError
from treadle.core.logs import log
from treadle.core.model import ToolCall
from treadle.core.tasks import in_daemon_thread, uninterrupted
from treadle.runtime.building.agent import Agent
from treadle.runtime.models.model_calls import Answer
from treadle.runtime.models.payer import in_session
from treadle.runtime.models.person import Person
from treadle.runtime.reviewing import reviewer_of
from treadle.runtime.services import Services
from treadle.runtime.session import Draft, Session
from treadle.runtime.steps import after_reply
from treadle.runtime.turn import Calling, Turn
from treadle.tools.output import json_or_text, output_problem

_USABLE_ID = re.compile(r"[!-~]{1,64}")
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL | re.IGNORECASE)


class Replier(Struct, frozen=True):
    session: Session
    turn: Turn
    agent: Agent
    services: Services

    async def reply(self, with_tools: bool) -> None:
        session, turn, agent, memory = self.session, self.turn, self.agent, self.services.memory
        with_tools = with_tools and agent not in self.services.without_tools
        try:
            await self._reply(None if with_tools else agent.bare_frame)
        except ProviderError as error:
            if error.fault is Fault.OVERFLOW:
                await memory.make_more_room(session, turn, agent)
                await self._reply(None if with_tools else agent.bare_frame)
            elif not (error.fault is Fault.BAD_REQUEST and await self._work_around(with_tools)):
                raise

    async def _reply(self, frame: Frame | None, hidden: Mapping[int, str] = {}) -> None:
        session, turn, model, models = (
            self.session,
            self.turn,
            self.agent.model,
            self.services.models,
        )
        memory = self.services.memory
        if model.is_human:
            await memory.make_room(session, turn, self.agent)
            person = Person(session, turn, model.spec.timeout_seconds)
            model = dataclasses.replace(model, provider=person)
        # A person may take days, in which the session can still be pinned and compacted.
        async with (
            nullcontext() if model.is_human else memory.holding_view(session, turn, self.agent)
        ):
            turn.announce(Calling(turn.progress.model_calls + 1))
            conversation = session.conversation
            frame = frame or self.agent.frame_for(conversation)
            await models.keep(frame)
            seen, messages = conversation.last_seq, conversation.messages(hidden)
            intact = len(messages) if hidden else conversation.intact_from(frame.digest)
            request = frame.request(
                conversation.l2, messages, watched=turn.watched, intact_from=intact
            )
            payer = in_session("reply", session, self.agent, turn)
            async with models.calling(payer, model, request, turn) as answer:
                storing = self._store(self._as_reply(answer, frame, seen), hidden)
                # What is paid for is stored, also if a cancel comes while its form is checked.
                await (uninterrupted(storing) if frame.settings.output_schema else storing)

    async def _store(self, reply: Reply, hidden: Mapping[int, str]) -> None:
        """In one commit with the turn's end, if it asks for no tool and is not to be checked."""
        progress, schema, flaw = self.turn.progress, self.agent.model.settings.output_schema, ""
        reviewer, owed = reviewer_of(self.agent), self.agent.owed_call(progress)
        to_check = Answered() if reviewer else None
        if reviewer and (given := reviewer.answer_in(reply)):
            # What the vendor wants back belongs to the call, which is no longer there.
            reply = replace(reply, text=given[0], calls=(), opaque=None)
            to_check, owed = Answered(given[1]), "" if owed == FINAL_ANSWER else owed
        elif progress.wrapping_up:
            reply = replace(reply, calls=())
        if schema and not reply.calls:
            fenced = _FENCED.fullmatch(reply.text.strip())
            reply = replace(reply, text=fenced[1].strip()) if fenced else reply
            flaw = await in_daemon_thread(lambda: _flaw_of(reply, schema))
        stored: list[Draft] = (
            [Evicted(dict(hidden)), lambda seq: replace(reply, seen=seq - 1)] if hidden else [reply]
        )
        following = after_reply(progress, reply, owed, flaw, to_check)

        def entries() -> list[Draft]:
            # After a restart, a model may answer what a person had been asked in its place.
            moot = [Decided(name, "closed") for name in progress.tools.undecided]
            return [*moot, *stored, *following]

        await self.session.append_these(self.turn, entries)

    def _as_reply(self, answer: Answer, frame: Frame, seen: int) -> Reply:
        finished, model = answer.finished, self.agent.model
        return Reply(
            provider=model.settings.provider,
            model=model.settings.model,
            frame=frame.digest,
            seen=seen,
            text=finished.text,
            calls=_with_distinct_ids(finished.calls, seen),
            stop=finished.stop,
            reasoning=finished.reasoning,
            opaque=finished.opaque,
            usage=finished.usage,
            cost=model.cost(finished.usage),
            duration_ms=answer.duration_ms,
            first_text_ms=answer.first_text_ms,
        )

    async def _work_around(self, with_tools: bool) -> bool:
        """Some refusals would last for ever. A cure is kept only if it works."""
        agent, conversation = self.agent, self.session.conversation
        sent = agent.frame_for(conversation) if with_tools else agent.bare_frame
        if sent.settings.must_call and await self._tried(sent.with_tools(sent.tools), {}):
            return True
        frame = sent if agent.has_tools else agent.bare_frame
        if sent is not frame and await self._tried(frame, {}):
            self.services.without_tools.add(agent)
            log.warning("the model takes no tools, so it cannot recall", agent=agent.spec.name)
            return True
        suspects = [item for item in conversation.unanswered() if item.turn != self.turn.number]
        return bool(suspects) and await self._tried(
            frame, {item.seq: refused_stub(item) for item in suspects}
        )

    async def _tried(self, frame: Frame, hidden: Mapping[int, str]) -> bool:
        try:
            await self._reply(frame, hidden)
        except ProviderError:
            return False
        return True


def _flaw_of(reply: Reply, schema: dict[str, Any]) -> str:
    if json_or_text(reply.text) is not reply.text:
        return output_problem(schema, reply.text)
    return "it was cut short" if reply.stop == "length" else "it is not JSON"


def _with_distinct_ids(calls: Sequence[ToolCall], seq: int) -> tuple[ToolCall, ...]:
    """Results are paired by id, which some servers leave out or repeat."""
    distinct: dict[str, ToolCall] = {}
    for index, call in enumerate(calls):
        call_id = call.id if _USABLE_ID.fullmatch(call.id) else ""
        while not call_id or call_id in distinct:
            call_id, index = f"c{seq:05x}{index:03x}", index + len(calls)
        distinct[call_id] = replace(call, id=call_id)
    return tuple(distinct.values())
