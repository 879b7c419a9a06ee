"""Turns and approvals, over a connection that may break."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, Unpack

import grpc

from treadle import events
from treadle._proto.treadle.v1 import approvals_pb2
from treadle._proto.treadle.v1 import turns_pb2 as pb
from treadle.client.requests import decide_request, start_request
from treadle.client.values import Approval, Decision, Turn, TurnOptions
from treadle.client.wire import approval_of, event_of, turn_of
from treadle.connection import CallError, Connection, Tls, paged
from treadle.connection.channel import CLOSED, LOST
from treadle.core.tasks import cancel_and_wait

T = TypeVar("T")
_AWAY = (LOST, "suspended", "unavailable")  # the causes of a server that stops or has stopped
_UNHEARD = (*_AWAY, CLOSED)  # after which a turn may go on
_UNCONFIRMED = "The server did not confirm that the turn is cancelled, so it may go on."
_PAUSE_SECONDS = 0.1, 0.3
_CANCEL_SECONDS, _OVERTAKEN_SECONDS = 3, 0.25


class Client(Connection):
    """Make it inside a running event loop. Its methods raise CallError.

    A call that loses the server, or is rate-limited, tries again for `reconnect_seconds`, and
    repeats nothing.
    """

    def __init__(
        self,
        server: str = "",
        *,
        user: str = "",
        token: str | None = None,
        tls: Tls | bool | None = None,
        reconnect_seconds: float = 30,
    ) -> None:
        super().__init__(server, user=user, token=token, tls=tls)
        self.reconnect_seconds = reconnect_seconds
        self._withdrawals: set[asyncio.Task[bool]] = set()

    async def ask(self, text: str, **options: Unpack[TurnOptions]) -> Turn:
        """Take a turn, and return it once it has completed."""
        async with self.taking(text, **options) as started:
            turn = await self.wait(started.id)
        if turn.error:
            raise turn.error
        return turn

    @asynccontextmanager
    async def taking(self, text: str, **options: Unpack[TurnOptions]) -> AsyncIterator[Turn]:
        """Start a turn that is cancelled if the block raises, unless the caller has its key."""
        request = start_request(text, options)
        await self.connect()
        try:
            turn = await self._start(request)
        except asyncio.CancelledError as error:
            if not options.get("key"):
                await self._withdraw(request.idempotency_key, error)
            raise
        try:
            yield turn
        except BaseException as error:
            if (
                isinstance(error, CallError)
                and error.cause in _UNHEARD
                and error.turn_id == turn.id
            ):
                error.key = request.idempotency_key
            elif not options.get("key"):
                await self._withdraw(request.idempotency_key, error)
            raise

    async def start(self, text: str, **options: Unpack[TurnOptions]) -> Turn:
        """Returns once the message is on disk. The turn goes on whatever becomes of the caller."""
        return await self._start(start_request(text, options))

    async def watch(self, turn_id: str, cursor: str = "") -> AsyncGenerator[events.Event, None]:
        """The turn's events after `cursor`, old and new, up to Ended."""
        await self.connect()
        request, lost_at = pb.WatchTurnRequest(id=turn_id, cursor=cursor), None
        while True:
            call, has_begun = None, False
            try:
                with self._explaining():
                    call = self.turns.WatchTurn(request)
                    await call.wait_for_connection()
                    has_begun = True
                    async for response in call:
                        request.cursor, lost_at = response.cursor, None
                        if event := event_of(response):
                            yield event
                        if isinstance(event, events.Ended):
                            return
                return
            except CallError as raised:
                error = raised
                if error.code != "NOT_FOUND":
                    error.turn_id = turn_id
            finally:
                if call:
                    call.cancel()
            if has_begun and error.cause == LOST:  # a new loss, even if no event came between
                lost_at = None
            if lost_at is None and error.cause in _AWAY:
                yield events.Note("reconnecting", error.message, cursor=request.cursor)
            lost_at = await self._pause(error, lost_at)

    async def wait(self, turn_id: str) -> Turn:
        """Returns once the turn has ended, in whatever way."""
        async with aclosing(self.watch(turn_id)) as watched:
            async for event in watched:
                if isinstance(event, events.Ended):
                    return event.turn
        return await self.get_turn(turn_id)

    async def get_turn(self, turn_id: str = "", *, key: str = "") -> Turn:
        request = pb.GetTurnRequest(id=turn_id, idempotency_key=key)
        return turn_of((await self._call(self.turns.GetTurn, request)).turn)

    async def cancel(self, turn_id: str = "", *, key: str = "") -> Turn:
        """Returns once the turn has ended. One that had ended stays as it is."""
        request = pb.CancelTurnRequest(id=turn_id, idempotency_key=key)
        return turn_of((await self._call(self.turns.CancelTurn, request)).turn)

    async def list_turns(
        self,
        *,
        session: str = "",
        only_open: bool = False,
        all_users: bool = False,
        limit: int = 50,
    ) -> list[Turn]:
        """The newest first, with their texts shortened. A limit of 0 lists all."""
        request = pb.ListTurnsRequest(session_id=session, only_open=only_open, all_users=all_users)
        listed, _ = await paged(partial(self._call, self.turns.ListTurns), request, "turns", limit)
        return list(map(turn_of, listed))

    async def list_approvals(
        self, *, session: str = "", only_open: bool = True, all_users: bool = False, limit: int = 50
    ) -> list[Approval]:
        """The newest first. A limit of 0 lists all."""
        request = approvals_pb2.ListApprovalsRequest(
            session_id=session, include_decided=not only_open, all_users=all_users
        )
        rpc = partial(self._call, self.approvals.ListApprovals)
        listed, _ = await paged(rpc, request, "approvals", limit)
        return list(map(approval_of, listed))

    async def decide(
        self, approval_id: str, verdict: Decision, text: str = "", *, all_users: bool = False
    ) -> Approval:
        """`text` is for the model: a reason, an answer, or the result of a call that is done."""
        request = decide_request(approval_id, verdict, text, all_users)
        return approval_of((await self._call(self.approvals.DecideApproval, request)).approval)

    async def aclose(self) -> None:
        try:
            await cancel_and_wait(self._withdrawals)
        finally:
            await super().aclose()

    async def _start(self, request: pb.StartTurnRequest) -> Turn:
        try:
            return turn_of((await self._call(self.turns.StartTurn, request)).turn)
        except CallError as error:
            if error.cause in _UNHEARD:  # the message may have arrived all the same
                error.key = request.idempotency_key
            raise

    async def _withdraw(self, key: str, why: BaseException) -> None:
        """The caller waits briefly. A server that is away is told when it is back."""

        async def cancel() -> bool:
            for pause in (0, _OVERTAKEN_SECONDS):  # it may overtake a start that was cut short
                await asyncio.sleep(pause)
                try:
                    await self.cancel(key=key)
                    break
                except CallError as error:
                    if error.code != "NOT_FOUND":
                        return False
            return True

        task = asyncio.create_task(cancel())
        self._withdrawals.add(task)
        task.add_done_callback(self._withdrawals.discard)
        await asyncio.wait([task], timeout=_CANCEL_SECONDS)
        if not task.done() or task.cancelled() or not task.result():
            why.add_note(_UNCONFIRMED)

    async def _call(self, rpc: "grpc.aio.UnaryUnaryMultiCallable[Any, T]", request: Any) -> T:
        await self.connect()
        lost_at = None
        while True:
            try:
                with self._explaining():
                    call = rpc(request)
                    try:
                        return await call
                    finally:
                        call.cancel()  # an interceptor may not pass the caller's cancellation on
            except CallError as raised:
                error = raised
            lost_at = await self._pause(error, lost_at)

    async def _pause(self, error: CallError, lost_at: float | None) -> float:
        """Before the next try, or raises `error` if there is none. Returns when the loss began."""
        lost_at = lost_at or time.monotonic()
        is_late = time.monotonic() + error.retry_after - lost_at >= self.reconnect_seconds
        if is_late or not (error.cause in _AWAY or error.retry_after):
            raise error
        await asyncio.sleep(error.retry_after + random.uniform(*_PAUSE_SECONDS))
        return lost_at
