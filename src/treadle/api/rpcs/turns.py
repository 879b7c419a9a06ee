"""The treadle.v1 turn RPCs."""

import secrets
from collections.abc import AsyncGenerator

from treadle._proto.treadle.v1 import turns_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call, page_of, page_size
from treadle.api.rpcs.questions import checked, images_of, traceparent_of
from treadle.api.rpcs.turn_events import Cursor, Teller, turn_message
from treadle.core.entries import Question
from treadle.core.errors import Code, TreadleError
from treadle.core.records import TurnRecord, split_turn_id
from treadle.runtime.endings import CANCELLED
from treadle.runtime.engine import Engine
from treadle.runtime.lifecycle import OnBusy
from treadle.runtime.runtime import end_turns
from treadle.runtime.turn import Turn

_ON_BUSY: dict[int, OnBusy] = {
    pb.ON_BUSY_UNSPECIFIED: "queue",
    pb.ON_BUSY_QUEUE: "queue",
    pb.ON_BUSY_REJECT: "reject",
    pb.ON_BUSY_INTERRUPT: "interrupt",
}
_LISTED_BYTES = 2_000


class TurnRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._runtime = engine, engine.runtime

    async def StartTurn(self, request: pb.StartTurnRequest, call: Call) -> pb.StartTurnResponse:
        if request.on_busy not in _ON_BUSY:
            raise TreadleError(Code.INVALID_ARGUMENT, "on_busy is queue, reject or interrupt.")
        question = Question(
            request.text,
            dict(request.context) or None,
            reset=request.reset_context,
            max_rounds=request.max_rounds or None,
            timeout_seconds=request.timeout_seconds or None,
            images=images_of(request.images),
            key=request.idempotency_key or call.idempotency_key or secrets.token_hex(16),
            traceparent=traceparent_of(call),
        )
        turn = await self._runtime.submit(
            call.owner,
            request.session_id and call.session(request.session_id).id,
            await agent_for(self._engine, call, request.agent, request.session_id),
            checked(question, "text"),
            watched=True,
            on_busy=_ON_BUSY[request.on_busy],
        )
        await turn.require_stored()
        return pb.StartTurnResponse(turn=self._described(turn))

    async def WatchTurn(
        self, request: pb.WatchTurnRequest, call: Call
    ) -> AsyncGenerator[pb.WatchTurnResponse, None]:
        turn = await self._find(request.id, "", call)
        agent = self._engine.registry.name_of(turn.agent_id)
        teller = Teller(turn, agent, Cursor.parse(request.cursor, turn))
        await call.begin()
        async for event in turn.watch(self._engine.spec.server.heartbeat_seconds):
            for response in teller.tell(event):
                yield response
        if turn.failure and turn.failure.cause == "suspended":
            raise turn.failure
        for response in teller.finish(self._described(turn)):
            yield response

    async def GetTurn(self, request: pb.GetTurnRequest, call: Call) -> pb.GetTurnResponse:
        turn = await self._find(request.id, request.idempotency_key, call)
        return pb.GetTurnResponse(turn=self._described(turn))

    async def ListTurns(self, request: pb.ListTurnsRequest, call: Call) -> pb.ListTurnsResponse:
        limit, sessions = page_size(request.limit, request.offset), self._engine.sessions
        one = await sessions.get(call.session(request.session_id)) if request.session_id else None
        records = await sessions.store.turns.page(
            call.everyone_if(request.all_users, "operator"),
            one.number if one else 0,
            only_open=request.only_open,
            offset=request.offset,
            limit=limit + 1,
        )
        described = [
            self._described(turn, _LISTED_BYTES)
            for record in records[:limit]
            if (turn := await self._runtime.find(record))
        ]
        page = list(page_of(described))
        has_more = len(records) > limit or len(page) < len(described)
        return pb.ListTurnsResponse(turns=page, next_offset=has_more * (request.offset + len(page)))

    async def CancelTurn(self, request: pb.CancelTurnRequest, call: Call) -> pb.CancelTurnResponse:
        turn = await self._find(request.id, request.idempotency_key, call)
        await end_turns([turn], CANCELLED)
        if turn.failure and not turn.progress.ended:  # so the next start would take it up again
            raise turn.failure
        return pb.CancelTurnResponse(turn=self._described(turn))

    async def _find(self, name: str, key: str, call: Call) -> Turn:
        if key and not name:
            turn = await self._runtime.with_key(call.owner, key)
        elif not key and (named := split_turn_id(name)):
            turn = await self._runtime.find(TurnRecord(call.session(named[0]), named[1]))
        else:
            message = "Name a turn by its id, such as sess_1a2b3c4d/1, or by its idempotency key."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        if turn:
            await turn.wait_until_stored()
        if turn is None or not turn.number:
            raise TreadleError(Code.NOT_FOUND, f'There is no turn "{(name or key)[:200]}".')
        return turn

    def _described(self, turn: Turn, text_bytes: int | None = None) -> pb.Turn:
        return turn_message(turn, self._engine.registry.name_of(turn.agent_id), text_bytes)
