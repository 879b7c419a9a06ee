"""Making, listing and revoking keys: by RPC, or by a command on the store itself."""

import time

from msgspec.structs import asdict

from treadle._proto.treadle.v1 import access_pb2 as pb
from treadle.api.access.keyring import id_in, new_token
from treadle.api.access.rules import ROLES, role_number
from treadle.api.rpcs.calls import page_size, require_not_negative
from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.identity import MAX_USER_BYTES, ApiKey, is_user_name
from treadle.core.records import digest_of
from treadle.store.api_keys import KeyStore

_MAX_AGENTS = 100
_LAST_EXPIRY = 253_402_214_400  # in the year 9999


class KeyDesk:
    def __init__(self, store: KeyStore) -> None:
        self._store = store

    async def CreateKey(self, request: pb.CreateKeyRequest) -> pb.CreateKeyResponse:
        token, now, agents = new_token(), time.time(), tuple(dict.fromkeys(request.agents))
        role = ROLES.get(request.role) if request.role else "caller"
        require_not_negative(requests_per_minute=request.requests_per_minute)
        if not (is_user_name(request.user) and request.user == request.user.strip()):
            raise invalid(
                f"user is 1 to {MAX_USER_BYTES} printable bytes, with no space at its ends."
            )
        if not all(map(is_user_name, (request.name or "-", *agents))) or len(agents) > _MAX_AGENTS:
            raise invalid(f"A key has up to {_MAX_AGENTS} agents, and each name is one short line.")
        if role is None:
            raise invalid("role is caller, approver or operator.")
        if agents and role == "operator":
            raise invalid("An operator can make other keys, so cannot be kept to some agents.")
        if request.expires_at and not now < request.expires_at < _LAST_EXPIRY:
            raise invalid("The expiry is no time in the future.")
        is_first = not await self._store.page("", 0, 1)
        known = await self._store.agent_names()
        key = ApiKey(
            id=id_in(token),
            digest=digest_of(token.encode()),
            user=request.user,
            role=role,
            name=request.name,
            agents=agents,
            requests_per_minute=request.requests_per_minute,
            created_at=now,
            expires_at=request.expires_at or None,
            revoked_at=None,
        )
        await self._store.add(key)
        warnings = [f'There is no agent "{name}" yet.' for name in agents if name not in known]
        if is_first:
            warnings.append("This is the store's first key, which turns authentication on.")
        return pb.CreateKeyResponse(key=_message(key), token=token, warnings=warnings)

    async def ListKeys(self, request: pb.ListKeysRequest) -> pb.ListKeysResponse:
        limit = min(page_size(request.limit, request.offset), 100)  # which always fit a reply
        keys = await self._store.page(request.user, request.offset, limit + 1)
        more = request.offset + limit if len(keys) > limit else 0
        return pb.ListKeysResponse(keys=map(_message, keys[:limit]), next_offset=more)

    async def RevokeKey(self, request: pb.RevokeKeyRequest) -> pb.RevokeKeyResponse:
        if key := await self._store.revoke(id_in(request.id.strip()), time.time()):
            return pb.RevokeKeyResponse(key=_message(key))
        raise TreadleError(Code.NOT_FOUND, "There is no such key. `treadle keys list` has the ids.")


def _message(key: ApiKey) -> pb.Key:
    fields = asdict(key)
    fields.update(role=role_number(key.role), state=key.state(time.time()))
    del fields["digest"]
    return pb.Key(**fields)
