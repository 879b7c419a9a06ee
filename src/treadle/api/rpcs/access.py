"""The RPCs about callers, keys and the audit log."""

from msgspec.structs import asdict

from treadle._proto.treadle.v1 import access_pb2 as pb
from treadle.api.access.desk import KeyDesk
from treadle.api.access.keyring import KeyRing
from treadle.api.access.rules import role_number
from treadle.api.rpcs.calls import Call, page_size
from treadle.store.api_keys import KeyStore
from treadle.store.audit import AuditStore
from treadle.store.database import Database


class AccessRpcs:
    def __init__(self, database: Database, ring: KeyRing) -> None:
        self._desk, self._audit, self._ring = (
            KeyDesk(KeyStore(database)),
            AuditStore(database),
            ring,
        )

    async def GetCaller(self, request: pb.GetCallerRequest, call: Call) -> pb.GetCallerResponse:
        fields = asdict(call.caller)
        fields["role"] = role_number(call.caller.role)
        return pb.GetCallerResponse(**fields)

    async def CreateKey(self, request: pb.CreateKeyRequest, call: Call) -> pb.CreateKeyResponse:
        made = await self._desk.CreateKey(request)
        call.target = f"key={made.key.id}"
        await self._ring.freshen(at_once=True)
        return made

    async def ListKeys(self, request: pb.ListKeysRequest, call: Call) -> pb.ListKeysResponse:
        return await self._desk.ListKeys(request)

    async def RevokeKey(self, request: pb.RevokeKeyRequest, call: Call) -> pb.RevokeKeyResponse:
        revoked = await self._desk.RevokeKey(request)
        await self._ring.freshen(at_once=True)
        return revoked

    async def ListAuditEvents(
        self, request: pb.ListAuditEventsRequest, call: Call
    ) -> pb.ListAuditEventsResponse:
        limit = page_size(request.limit, 0)
        events = await self._audit.page(
            request.user, request.before, limit + 1, only_refused=request.only_refused
        )
        return pb.ListAuditEventsResponse(
            events=[pb.AuditEvent(**asdict(event)) for event in events[:limit]],
            next_before=events[limit - 1].number if len(events) > limit else 0,
        )
