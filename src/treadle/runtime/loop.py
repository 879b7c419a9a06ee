"""The turn loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import assert_never
from weakref import WeakSet

from msgspec.structs import replace

from treadle.context.frame import Frame
from treadle.context.stubs import refused_stub
from treadle.core.entries import Ended, Evicted
from treadle.core.errors import Fault, ProviderError
from treadle.core.logs import log
from treadle.core.model import ToolCall
from treadle.runtime.agent import Agent
from treadle.runtime.memory import Memory
from treadle.runtime.model_calls import ModelCalls, as_reply
from treadle.runtime.retrieval import Retrieval
from treadle.runtime.session import Draft, Session
from treadle.runtime.steps import CallModel, Record, RunTools, after_reply, next_step
from treadle.runtime.tool_call import Workshop
from treadle.runtime.tool_calls import ToolRunner
from treadle.runtime.turn import Calling, Turn
from treadle.runtime.weighing import page_size, result_limit
from treadle.spec.limits import Limits
from treadle.store.sessions import SessionStore
from treadle.store.tables import Tables
from treadle.tools.host import Host


@dataclass(frozen=True)
class Services:
    """What all turns share."""

    store: SessionStore
    models: ModelCalls
    memory: Memory
    tables: Tables
    limits: Limits
    host: Host
    without_tools: WeakSet[Agent] = field(default_factory=WeakSet)  # their models take none


@dataclass(frozen=True, slots=True)
class TurnLoop:
    session: Session
    turn: Turn
    agent: Agent
    services: Services

    async def run(self) -> Ended:
        while True:
            match step := next_step(self.turn.progress, self.agent.spec.config):
                case Ended():
                    return step
                case CallModel(with_tools):
                    await self._call_model(
                        with_tools and self.agent not in self.services.without_tools
                    )
                case RunTools(calls):
                    await self._run_tools(calls)
                case Record(bodies):
                    await self.session.append(self.turn, *bodies)
                case _:
                    assert_never(step)

    async def _call_model(self, with_tools: bool) -> None:
        session, turn, agent, memory = self.session, self.turn, self.agent, self.services.memory
        await memory.make_room(session, turn, agent)
        try:
            await self._reply(None if with_tools else agent.bare_frame)
        except ProviderError as error:
            if error.fault is Fault.OVERFLOW:
                await memory.make_more_room(session, turn, agent)
                await self._reply(None if with_tools else agent.bare_frame)
            elif not (error.fault is Fault.BAD_REQUEST and await self._work_around(with_tools)):
                raise

    async def _reply(self, frame: Frame | None, hidden: Mapping[int, str] = {}) -> None:
        """Stores the reply, in one commit with the turn's end if it asks for no tool."""
        session, turn, model = self.session, self.turn, self.agent.model
        turn.announce(Calling(turn.progress.model_calls + 1))
        async with session.viewing:
            conversation = session.conversation
            frame = frame or self.agent.frame_for(conversation)
            seen, messages = conversation.last_seq, conversation.messages(hidden)
            finished = await self.services.models.call(
                model,
                frame,
                conversation.l2,
                messages,
                turn,
                conversation.intact_from(frame.digest),
            )
            reply = as_reply(finished, model, frame, seen, with_calls=not turn.progress.wrapping_up)
            owed = self.agent.owed_call(turn.progress)
            stored: list[Draft] = (
                [Evicted(dict(hidden)), lambda seq: replace(reply, seen=seq - 1)]
                if hidden
                else [reply]
            )
            await session.append(turn, *stored, *after_reply(turn.progress, reply, owed))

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

    async def _run_tools(self, calls: Sequence[ToolCall]) -> None:
        session, agent, services = self.session, self.agent, self.services
        limit = await result_limit(session, agent, len(calls))
        assert session.record is not None
        question = self.turn.progress.question_seq
        retrieval = Retrieval(
            services.store, services.tables, session.record, question, page_size(agent, limit)
        )
        readers = retrieval.tools()
        tools = {
            **agent.kit.tools,
            **{each.name: readers[each.name] for each in agent.kit.retrieval},
        }
        shop = Workshop(session, self.turn, agent, services.host, tools)
        await ToolRunner(shop, services.limits.tool_result_bytes, limit).run(calls)
