"""Loom's AdminService."""

from treadle._proto.loom.v1 import admin_pb2 as pb
from treadle.api.rpcs.calls import Call, page_of, page_size
from treadle.api.rpcs.sessions import session_message
from treadle.runtime.engine import Engine
from treadle.store.sessions import SessionFilter

_MOST_USERS = 10_000


class AdminRpcs:
    def __init__(self, engine: Engine) -> None:
        self._store, self._registry = engine.sessions.store, engine.registry

    async def ListAllSessions(
        self, request: pb.ListAllSessionsRequest, call: Call
    ) -> pb.ListAllSessionsResponse:
        limit = page_size(request.limit, request.offset)
        records, total = await self._store.page(SessionFilter(""), request.offset, limit)
        sessions = [
            session_message(each, self._registry.name_of(each.agent_id)) for each in records
        ]
        for session, record in zip(sessions, records, strict=True):
            session.metadata["user_id"] = record.owner
        return pb.ListAllSessionsResponse(sessions=page_of(sessions), total_count=total)

    async def CountSessionsByUser(
        self, request: pb.CountSessionsByUserRequest, call: Call
    ) -> pb.CountSessionsByUserResponse:
        counts = await self._store.counts_by_owner(_MOST_USERS)
        return pb.CountSessionsByUserResponse(user_counts=counts)

    async def GetSystemStats(
        self, request: pb.GetSystemStatsRequest, call: Call
    ) -> pb.GetSystemStatsResponse:
        totals = await self._store.totals()
        return pb.GetSystemStatsResponse(
            total_sessions=totals.sessions,
            total_users=totals.users,
            total_messages=totals.messages,
            total_tool_executions=totals.tool_calls,
            total_tokens=totals.tokens,
            total_cost_usd=totals.cost,
        )
