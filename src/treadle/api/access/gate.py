"""The one check that every call passes, on every transport, before it is served."""

import hmac
import math
import time
from collections import OrderedDict
from typing import TYPE_CHECKING

from msgspec.structs import replace

from treadle.api.access.audit import Audit
from treadle.api.access.jwts import jwts_for
from treadle.api.access.keyring import PREFIX, KeyRing
from treadle.api.access.rules import Rule
from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code, TreadleError
from treadle.core.identity import MAX_USER_BYTES, Caller, is_user_name
from treadle.core.rates import Bucket
from treadle.core.records import DEFAULT_OWNER
from treadle.spec.settings import Settings
from treadle.store.scope import acting_user

if TYPE_CHECKING:
    from treadle.store.valkey.rates import Rates

_ANONYMOUS = "anonymous"  # not default-user, who has the sessions of a server's open days
_MAX_TOKEN = 16_384
_MAX_BUCKETS = 100_000
_HOW = 'Send it as "authorization: Bearer TOKEN", or give the command --token or TREADLE_TOKEN.'


class Gate:
    def __init__(
        self,
        settings: Settings,
        ring: KeyRing,
        audit: Audit,
        rates: "Rates | None",
        *,
        is_private: bool,
    ) -> None:
        """A private gate is that of an embedded server, whose one caller has the database key."""
        spec, environ = settings.spec.server.auth, settings.environ
        self._spec, self.ring, self.audit, self._is_private = spec, ring, audit, is_private
        self._jwts = None if is_private else jwts_for(spec, settings.root)
        self._admin_token = environ.get("LOOM_ADMIN_TOKEN", "").strip()
        self._rates = rates
        self._buckets: OrderedDict[tuple[str, str], Bucket] = OrderedDict()

    @property
    def is_open(self) -> bool:
        return self._is_private or not (self.ring.keys or self._jwts or self._spec.enabled)

    async def admit(self, call: Call, rule: Rule) -> None:
        """Raises TreadleError."""
        acting_user.set(None)
        if rule.role == "anyone":
            return
        await self.ring.freshen()
        try:
            call.admitted = self._admin(call, rule) or await self._identify(call)
            await self._count(call)
            authorise(call.caller, rule)
        except TreadleError as error:
            if error.code is not Code.INVALID_ARGUMENT:
                await self.audit.refused(call, rule.action, error)
            raise
        acting_user.set(None if call.caller.has("approver") else call.owner)

    async def confirm(self, call: Call, rule: Rule) -> None:
        """Before each message of a stream. Raises TreadleError if its caller has lost access."""
        await self.ring.freshen()
        caller = call.caller
        if caller.via == "key":
            if (state := self.ring.keys[caller.key_id].state(time.time())) != "active":
                raise _unknown(f"The key {caller.key_id} is {state}.")
        elif caller.via == "open" and not self.is_open:
            raise _unknown(f"The server now needs a token. {_HOW}")
        elif rule.is_endless and (caller.expires_at or math.inf) <= time.time():
            raise _unknown("The token has expired. Call again with a new one.")

    async def aclose(self) -> None:
        if self._jwts:
            await self._jwts.aclose()

    def _admin(self, call: Call, rule: Rule) -> Caller | None:
        """Loom's token for AdminService, which opens nothing else."""
        given = str(call.metadata.get("x-admin-token", ""))
        if not (rule.takes_admin_token and self._admin_token and (given or self.is_open)):
            return None
        if not hmac.compare_digest(given.encode(), self._admin_token.encode(errors="replace")):
            raise TreadleError(Code.PERMISSION_DENIED, "x-admin-token is missing or wrong.")
        return Caller("admin", "operator", "admin_token")

    async def _identify(self, call: Call) -> Caller:
        named = str(call.metadata.get("x-user-id", ""))
        if self.is_open:
            return Caller(_checked(named or DEFAULT_OWNER), "operator", "open")
        caller = await self._holder(call)
        if named in ("", caller.user):
            return caller
        if caller.has("operator"):
            return replace(caller, acting_as=_checked(named))
        call.warn("x-user-id has no effect: the token says who calls")
        return caller

    async def _holder(self, call: Call) -> Caller:
        header = str(call.metadata.get("authorization", "")).strip()
        if not header:
            if self._spec.mode == "optional":
                return Caller(_ANONYMOUS, "caller", "anonymous")
            raise _unknown(f"This server needs a token. {_HOW}")
        scheme, _, token = header.partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not (0 < len(token) <= _MAX_TOKEN and token.isascii()):
            raise _unknown(f"The token is malformed. {_HOW}")
        if self._jwts and not token.startswith(PREFIX):
            return await self._jwts.verify(token)
        if (key := self.ring.find(token)) is None:
            raise _unknown("The token is none of this server's. Check that it was copied whole.")
        if (state := key.state(time.time())) != "active":
            call.target = f"key={key.id}"
            raise _unknown(f"The key {key.id} is {state}. Ask an operator for another.")
        return Caller(key.user, key.role, "key", key.agents, key.id, key.expires_at)

    async def _count(self, call: Call) -> None:
        caller = call.caller
        own = self.ring.keys[caller.key_id].requests_per_minute if caller.key_id else 0
        if caller.via == "open" or not (limit := own or self._spec.requests_per_minute):
            return
        name = caller.via, caller.key_id or caller.user
        bucket = self._buckets.setdefault(name, Bucket(limit / 60, limit))
        self._buckets.move_to_end(name)
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)
        seconds = None
        if self._rates:
            seconds = await self._rates.take(f"caller {name}", [(bucket, 1)], only_now=True)
        if wait := math.ceil(
            bucket.try_to_take(1, time.monotonic()) if seconds is None else seconds
        ):
            call.facts["retry_after"] = str(wait)
            message = f"This token may make {limit} requests a minute. Try again in {wait} s."
            raise TreadleError(Code.RESOURCE_EXHAUSTED, message, "rate_limited")


def authorise(caller: Caller, rule: Rule) -> None:
    if rule.role == "nobody":
        raise TreadleError(Code.PERMISSION_DENIED, f"No rule lets anyone call {rule.action}.")
    if rule.role != "anyone" and not caller.has(rule.role):
        message = f"{rule.action} needs the role {rule.role}, and this token's is {caller.role}."
        raise TreadleError(Code.PERMISSION_DENIED, message)


def _checked(user: str) -> str:
    if not is_user_name(user):
        message = f"x-user-id must be printable text of at most {MAX_USER_BYTES} bytes."
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    return user


def _unknown(message: str) -> TreadleError:
    return TreadleError(Code.UNAUTHENTICATED, message)
