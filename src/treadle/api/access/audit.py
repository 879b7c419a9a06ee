"""Recording who changed what, and who was refused."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from google.protobuf.message import Message
from msgspec.structs import asdict, replace

from treadle._proto.loom.v1.agent_pb2 import AgentConfig
from treadle._proto.loom.v1.mcp_pb2 import AddMCPServerRequest
from treadle._proto.treadle.v1.access_pb2 import CreateKeyRequest, RevokeKeyRequest
from treadle._proto.treadle.v1.store_pb2 import EraseUserRequest, ExportUserRequest
from treadle.api.access.keyring import id_in, without_tokens
from treadle.api.access.rules import Rule
from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code, TreadleError
from treadle.core.identity import MAX_USER_BYTES, AuditEvent, Caller, alias_of
from treadle.core.logs import log
from treadle.core.rates import Bucket
from treadle.core.tasks import uninterrupted
from treadle.core.text import shorten
from treadle.store.audit import AuditStore

# The fields of a request that name things, and hold no content or secret.
_NAMING = (
    "agent",
    "agent_id",
    "server_name",
    "session_id",
    "question_id",
    "id",
    "memory_id",
    "task_id",
    "user",
    "name",
    "config_path",
)
_OUR_ID = re.compile(r"(sess|apr)_[0-9a-f]+(/\d+)?|[0-9a-f-]{32,36}")
_OF_OPERATORS = (CreateKeyRequest, AddMCPServerRequest)
_REFUSALS_A_SECOND, _REFUSALS_AT_ONCE = 1, 100


class Audit:
    def __init__(self, store: AuditStore) -> None:
        self._store = store
        # Apart, so that strangers cannot crowd out the refusals of known callers.
        self._room = {
            known: Bucket(_REFUSALS_A_SECOND, _REFUSALS_AT_ONCE) for known in (True, False)
        }
        self._left_out = 0

    @asynccontextmanager
    async def watching(self, call: Call, rule: Rule, request: Message) -> AsyncIterator[None]:
        """Around an admitted call. One that is not recorded anyway is recorded if it is denied."""
        if _is_audited(call.caller, rule, request):
            async with self._recording(call, rule.action, request):
                yield
            return
        try:
            yield
        except TreadleError as error:
            if error.code is Code.PERMISSION_DENIED:
                await self.refused(call, rule.action, error)
            raise

    @asynccontextmanager
    async def _recording(self, call: Call, action: str, request: Message) -> AsyncIterator[None]:
        """An operator's event is stored before the action, so that a crash cannot hide it.

        Anyone else's is stored after it, and counts as a refusal if nothing came of it.
        """
        event, outcome = _event(call, action, _target(request), "begun"), "internal"
        if is_operator := call.caller.has("operator"):
            event = await self._store_event(event)
        try:
            yield
            outcome = call.facts.get("cause", "ok")
        except TreadleError as error:
            outcome = error.code.value
            raise
        except (asyncio.CancelledError, GeneratorExit):
            outcome = "cancelled"
            raise
        finally:
            target = " ".join(filter(None, (event.target, call.target)))
            event = replace(event, outcome=outcome, target=target)
            await uninterrupted(self._settle(event) if is_operator else self._add(event))

    async def refused(self, call: Call, action: str, error: TreadleError) -> None:
        await self._add(_event(call, action, call.target, error.cause))

    async def _add(self, event: AuditEvent) -> None:
        """Anyone can cause failures, so only so many are kept. The next says how many were not."""
        if event.outcome != "ok":
            if self._room[bool(event.user)].try_to_take(1, time.monotonic()):
                self._left_out += 1
                return
            if left_out := self._left_out:
                note = f"({left_out} refusals before this one are left out)"
                event, self._left_out = replace(event, target=f"{event.target} {note}".strip()), 0
        _log(await self._store_event(event))

    async def _store_event(self, event: AuditEvent) -> AuditEvent:
        """On a full disk the log alone has it, or nobody could delete anything to make room."""
        try:
            return replace(event, number=await self._store.add(event))
        except TreadleError as error:
            log.error("cannot store an audit event", action=event.action, why=error.loggable)
            return event

    async def _settle(self, event: AuditEvent) -> None:
        _log(event)
        try:
            await self._store.settle(event)
        except TreadleError as error:
            log.error("cannot store an audit event", action=event.action, why=error.loggable)


def _is_audited(caller: Caller, rule: Rule, request: Message) -> bool:
    if rule.is_audited or caller.acting_as:
        return True
    return caller.via != "open" and caller.has("operator") and getattr(request, "all_users", False)


def _event(call: Call, action: str, target: str, outcome: str) -> AuditEvent:
    who = call.admitted
    names = (who.user, who.key_id, who.acting_as) if who else ("", "", "")
    return AuditEvent(0, time.time(), *names, action, target, outcome, call.peer())


def _log(event: AuditEvent) -> None:
    """Without the target: a session's id is whatever its user chose."""
    fields = {k: v for k, v in asdict(event).items() if v and k not in ("at", "target")}
    log.info("audit", **fields)


def _target(request: Message) -> str:
    parts = []
    for field, value in request.ListFields():
        if field.name in _NAMING:
            parts.append(f"{field.name}={_shown(request, field.name, value)}")
        elif field.enum_type and (named := field.enum_type.values_by_number.get(value)):
            parts.append(f"{field.name}={named.name.rpartition('_')[2].lower()}")
        elif field.name == "config" and isinstance(value, AgentConfig):
            parts.append(f"name={shorten(value.name, 200)}")
        elif value is True:
            parts.append(field.name)
    return " ".join(parts)


def _shown(request: Message, field: str, value: str) -> str:
    """The log outlives a purge, so it has no name that a purge promises to remove."""
    if isinstance(request, RevokeKeyRequest):
        return id_in(value)
    is_chosen = field in (
        "session_id",
        "name",
        "id",
        "memory_id",
        "task_id",
    ) and not _OUR_ID.fullmatch(value)
    if isinstance(request, EraseUserRequest | ExportUserRequest) or (
        is_chosen and not isinstance(request, _OF_OPERATORS)
    ):
        return alias_of(value)
    return shorten(without_tokens(value[:1000]), MAX_USER_BYTES)
