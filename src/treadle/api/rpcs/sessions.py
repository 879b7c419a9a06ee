"""The session RPCs."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from treadle._proto.loom.v1 import session_pb2 as pb
from treadle._proto.loom.v1 import weave_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import (
    PIECE_BYTES,
    REPLY_BYTES,
    Call,
    fitted,
    page_of,
    page_size,
    require_not_negative,
)
from treadle.api.rpcs.progress import cost_info
from treadle.core.entries import Entry, Reply, ToolResult
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionRecord
from treadle.core.speech import spoken, time_of
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.runtime.managing.exports import journal_pieces
from treadle.store.sessions import SessionFilter

_MAX_UNPAGED = 50_000  # more than ever fit in one reply
_MAX_CREATE_BYTES = 64 * 1024
_TITLE_CHARACTERS = 200


class SessionRpcs:
    def __init__(self, engine: Engine) -> None:
        self._sessions, self._registry = engine.sessions, engine.registry
        self._engine, self._artifacts = engine, engine.artifacts

    async def CreateSession(self, request: pb.CreateSessionRequest, call: Call) -> pb.Session:
        if request.ByteSize() > _MAX_CREATE_BYTES:
            message = f"A session's name and metadata may take {_MAX_CREATE_BYTES:,} bytes."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        if request.config:
            call.warn("config has no effect")
        reference = await agent_for(self._engine, call, request.agent_id)
        agent_id, _ = await self._registry.ready(reference)
        return self._session(
            await self._sessions.create(
                call.owner, agent_id, request.name, request.backend, dict(request.metadata)
            )
        )

    async def GetSession(self, request: pb.GetSessionRequest, call: Call) -> pb.Session:
        record = await self._sessions.get(call.session(request.session_id))
        counts = await self._artifacts.counts_by_session(call.owner, [record.id])
        return self._session(record, counts.get(record.id, 0))

    async def ListSessions(
        self, request: pb.ListSessionsRequest, call: Call
    ) -> pb.ListSessionsResponse:
        require_not_negative(offset=request.offset, limit=request.limit)
        if {request.state, request.metadata_status} - {"", "active"}:
            return pb.ListSessionsResponse()
        is_paged = request.limit or request.offset
        limit = page_size(request.limit, request.offset) if is_paged else _MAX_UNPAGED
        agent_id = self._registry.id_of(request.agent_id)
        wanted = SessionFilter(call.owner, agent_id, request.backend, request.project_id)
        records, total = await self._sessions.store.page(wanted, request.offset, limit)
        counts = await self._artifacts.counts_by_session(call.owner, [each.id for each in records])
        sessions = (self._session(each, counts.get(each.id, 0)) for each in records)
        return pb.ListSessionsResponse(sessions=page_of(sessions), total_count=total)

    async def PreviewSessions(
        self, request: sessions_pb2.PreviewSessionsRequest, call: Call
    ) -> sessions_pb2.PreviewSessionsResponse:
        owner = call.everyone_if(request.all_users, "operator")
        records, total = await self._sessions.store.page(
            SessionFilter(owner or "", self._registry.id_of(request.agent)),
            request.offset,
            page_size(request.limit, request.offset),
        )
        previews = [
            sessions_pb2.SessionPreview(
                id=record.id,
                user=record.owner,
                agent=self._registry.name_of(record.agent_id),
                title=shorten(record.name or await self._opening(record), _TITLE_CHARACTERS),
                messages=record.messages,
                updated_at=record.updated_at,
            )
            for record in records
        ]
        following = request.offset + len(previews)
        return sessions_pb2.PreviewSessionsResponse(
            sessions=previews, next_offset=following if following < total else 0
        )

    async def DeleteSession(
        self, request: pb.DeleteSessionRequest, call: Call
    ) -> pb.DeleteSessionResponse:
        is_finished = await self._sessions.delete(call.session(request.session_id))
        days = self._sessions.keep_deleted_days
        fate = f"deleted, and can be restored for {days:g} days" if days else "purged"
        message = f"The session is {fate if is_finished else 'gone, and is being purged'}."
        return pb.DeleteSessionResponse(success=True, message=message)

    async def GetConversationHistory(
        self, request: pb.GetConversationHistoryRequest, call: Call
    ) -> pb.ConversationHistory:
        require_not_negative(offset=request.offset, limit=request.limit)
        store, record = (
            self._sessions.store,
            await self._sessions.get(call.session(request.session_id)),
        )
        history, size = pb.ConversationHistory(session_id=record.id, total_count=record.messages), 0
        if first := await store.seq_of_message(record, request.offset):
            async for entry in store.entries(record, first, messages=True):
                message = _message(entry)
                if (size := size + message.ByteSize() + 8) > REPLY_BYTES and history.messages:
                    break
                history.messages.append(message)
                if len(history.messages) == request.limit:
                    break
        return history

    async def SubscribeToSession(
        self, request: pb.SubscribeToSessionRequest, call: Call
    ) -> AsyncGenerator[pb.SessionUpdate, None]:
        key = call.session(request.session_id)
        record = await self._sessions.get(key)
        await call.begin()  # says that an empty session is followed
        update = pb.SessionUpdate(
            session_id=key.id, agent_id=self._registry.name_of(record.agent_id)
        )
        async with aclosing(self._sessions.follow(key)) as entries:
            async for entry in entries:
                update.timestamp = int(time.time())
                update.new_message.CopyFrom(_new_message(entry))
                yield update
        update.status_change.status = "deleted"
        yield update

    async def ExportSession(
        self, request: sessions_pb2.ExportSessionRequest, call: Call
    ) -> AsyncGenerator[sessions_pb2.ExportSessionResponse, None]:
        record = await self._sessions.get(call.session(request.session_id))
        async for piece in journal_pieces(self._sessions.store, record, PIECE_BYTES):
            yield sessions_pb2.ExportSessionResponse(data=piece)

    async def _opening(self, record: SessionRecord) -> str:
        store = self._sessions.store
        if first := await store.seq_of_message(record, 0):
            async for entry in store.entries(record, first, first):
                return said[1] if (said := spoken(entry)) else ""
        return ""

    def _session(self, record: SessionRecord, artifacts: int = 0) -> pb.Session:
        return session_message(record, self._registry.name_of(record.agent_id), artifacts)


def session_message(record: SessionRecord, agent: str, artifacts: int = 0) -> pb.Session:
    return pb.Session(
        id=record.id,
        name=record.name,
        backend=record.backend,
        metadata=record.metadata,
        created_at=int(record.created_at),
        updated_at=int(record.updated_at),
        started_at=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created_at)),
        state="active",
        metadata_status="active",
        total_cost_usd=record.cost,
        conversation_count=record.messages,
        artifact_count=artifacts,
        agent_id=agent,
        agent_name=agent,
    )


def _message(entry: Entry) -> pb.Message:
    said, body, half = spoken(entry), entry.body, REPLY_BYTES // 2
    assert said is not None
    calls = body.calls[:1000] if isinstance(body, Reply) else ()
    message = pb.Message(
        id=str(entry.seq),
        role=said[0],
        content=fitted(said[1], half if calls else REPLY_BYTES),
        timestamp=int(time_of(entry)),
        cost=_cost(entry),
    )
    for call in calls:
        arguments = fitted(call.arguments, half // len(calls))
        message.tool_calls.add(name=shorten(call.name, 64), args_json=arguments)
    if isinstance(body, ToolResult):
        message.tool_calls.add(
            name=shorten(body.name, 64),
            success=body.outcome == "ok",
            error="" if body.outcome == "ok" else shorten(body.text, 1000),
            duration_ms=body.duration_ms,
        )
    return message


def _new_message(entry: Entry) -> pb.NewMessageUpdate:
    message = _message(entry)
    return pb.NewMessageUpdate(
        role=message.role,
        content=message.content,
        message_timestamp=message.timestamp,
        tool_name=message.tool_calls[0].name if message.role == "tool" else "",
        cost=_cost(entry),
    )


def _cost(entry: Entry) -> weave_pb2.CostInfo | None:
    reply = entry.body
    return cost_info(reply, reply.usage, reply.cost or 0) if isinstance(reply, Reply) else None
