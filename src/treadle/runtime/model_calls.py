"""Calling models: the one place, so what they were sent and how they fare is always known."""

import re
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from weakref import WeakSet

from msgspec.structs import replace

from treadle.context.frame import Frame
from treadle.core.entries import Reply
from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Delta, Finished, Message, ToolCall, Waiting
from treadle.providers.selection import Model
from treadle.runtime.turn import Turn
from treadle.store.agents import SqliteAgentStore

_USABLE_ID = re.compile(r"[!-~]{1,64}")


@dataclass(frozen=True, slots=True)
class LastCall:
    at: float
    seconds: float
    problem: str


class ModelCalls:
    def __init__(self, store: SqliteAgentStore) -> None:
        self._store = store
        self._stored: WeakSet[Frame] = WeakSet()
        self.last_calls: dict[str, LastCall] = {}  # by the model's label

    async def call(
        self,
        model: Model,
        frame: Frame,
        l2: str,
        messages: Sequence[Message],
        turn: Turn | None,
        intact_from: int = 0,
    ) -> Finished:
        """`turn` is told of the text as it comes."""
        if frame not in self._stored:  # first, so that a reply's hash always leads somewhere
            await self._store.save_blobs(frame.blobs)
            self._stored.add(frame)
        request = frame.request(
            l2, messages, watched=bool(turn and turn.watched), intact_from=intact_from
        )
        began, finished = time.time(), None
        try:
            async with aclosing(model.provider.stream(request)) as events:
                async for event in events:
                    match event:
                        case Delta(text) if turn:
                            turn.add_text(text)
                        case Waiting() if turn:
                            turn.announce(event)
                        case Finished():
                            finished = event
        except ProviderError as error:
            if error.fault not in (Fault.BAD_REQUEST, Fault.OVERFLOW):
                self.last_calls[model.label] = LastCall(began, time.time() - began, error.problem)
            raise
        self.last_calls[model.label] = LastCall(began, time.time() - began, "")
        assert finished is not None, "a provider ends with Finished or raises"
        return finished


def as_reply(
    finished: Finished, model: Model, frame: Frame, seen: int, *, with_calls: bool
) -> Reply:
    return Reply(
        provider=model.settings.provider,
        model=model.settings.model,
        frame=frame.digest,
        seen=seen,
        text=finished.text,
        calls=_with_distinct_ids(finished.calls, seen) if with_calls else (),
        stop=finished.stop,
        reasoning=finished.reasoning,
        opaque=finished.opaque,
        usage=finished.usage,
        cost=model.cost(finished.usage),
    )


def _with_distinct_ids(calls: Sequence[ToolCall], seq: int) -> tuple[ToolCall, ...]:
    """Results are paired by id, which some servers leave out or repeat."""
    distinct: dict[str, ToolCall] = {}
    for index, call in enumerate(calls):
        call_id = call.id if _USABLE_ID.fullmatch(call.id) else ""
        while not call_id or call_id in distinct:
            call_id, index = f"c{seq:05x}{index:03x}", index + len(calls)
        distinct[call_id] = replace(call, id=call_id)
    return tuple(distinct.values())
