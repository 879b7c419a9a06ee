"""The RPCs that look after stored data."""

import math
import time
from collections.abc import AsyncGenerator

from treadle._proto.treadle.v1 import store_pb2 as pb
from treadle.api.rpcs.calls import PIECE_BYTES, Call
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.records import SessionKey
from treadle.core.units import DAY
from treadle.runtime.engine import Engine
from treadle.runtime.managing.exports import user_files
from treadle.runtime.managing.retention import Removed
from treadle.store.removal import Choice


class StoreRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._sessions = engine, engine.sessions

    async def RemoveSession(
        self, request: pb.RemoveSessionRequest, call: Call
    ) -> pb.RemoveSessionResponse:
        key = _key(request.user, request.session_id, call)
        found = await self._sessions.find(key, with_deleted=request.purge)
        removed = Removed(1, found.messages)
        if not request.dry_run:
            removed.is_unfinished = not await self._sessions.delete(key, purge=request.purge)
        return pb.RemoveSessionResponse(removal=self._removal(removed, purge=request.purge))

    async def ListDeletedSessions(
        self, request: pb.ListDeletedSessionsRequest, call: Call
    ) -> AsyncGenerator[pb.ListDeletedSessionsResponse, None]:
        choice = Choice(call.user(request.user), deleted_before=math.inf, root=0)
        async for found in self._sessions.store.removal.find(choice):
            assert found.deleted_at is not None
            yield pb.ListDeletedSessionsResponse(
                session_id=found.key.id,
                messages=found.messages,
                deleted_at=found.deleted_at,
                purge_at=found.deleted_at + self._sessions.keep_deleted_days * DAY,
            )

    async def RestoreSession(
        self, request: pb.RestoreSessionRequest, call: Call
    ) -> pb.RestoreSessionResponse:
        await self._sessions.restore(_key(request.user, request.session_id, call))
        return pb.RestoreSessionResponse()

    async def PruneSessions(
        self, request: pb.PruneSessionsRequest, call: Call
    ) -> pb.PruneSessionsResponse:
        owner, purge = request.user or None, request.purge or request.deleted
        if request.deleted:
            choice = Choice(owner, deleted_before=math.inf)
        elif 0 < request.idle_days < math.inf:
            choice = Choice(owner, idle_since=time.time() - request.idle_days * DAY)
        else:
            raise TreadleError(Code.INVALID_ARGUMENT, "Set idle_days to more than 0, or deleted.")
        removed = await self._engine.retention.remove(choice, purge=purge, dry_run=request.dry_run)
        if not request.dry_run:
            log.info("pruned", sessions=removed.sessions)
        return pb.PruneSessionsResponse(removal=self._removal(removed, purge=purge))

    async def ExportUser(
        self, request: pb.ExportUserRequest, call: Call
    ) -> AsyncGenerator[pb.ExportUserResponse, None]:
        is_empty = True
        async for path, data in user_files(self._engine, _named(request.user), PIECE_BYTES):
            is_empty, call.target = False, f"user={request.user}"
            yield pb.ExportUserResponse(path=path, data=data)
        if is_empty:
            raise TreadleError(Code.NOT_FOUND, f'Nothing is stored of the user "{request.user}".')

    async def EraseUser(self, request: pb.EraseUserRequest, call: Call) -> pb.EraseUserResponse:
        user = _named(request.user)
        removed = await self._engine.retention.erase_user(user, dry_run=request.dry_run)
        if not request.dry_run:
            log.info("erased a user", sessions=removed.sessions, artifacts=removed.artifacts)
        return pb.EraseUserResponse(removal=self._removal(removed, purge=True))

    def _removal(self, removed: Removed, *, purge: bool) -> pb.Removal:
        days = 0 if purge else self._sessions.keep_deleted_days
        return pb.Removal(restorable_days=days, **vars(removed))


def _key(user: str, session_id: str, call: Call) -> SessionKey:
    return call.session(session_id)._replace(owner=call.user(user))


def _named(user: str) -> str:
    if not user:
        message = 'Name the user. Calls with no x-user-id are those of "default-user".'
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    return user
