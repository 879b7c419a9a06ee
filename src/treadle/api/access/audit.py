"""Recording who changed what, and who was refused."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from google.protobuf.message import Message
from msgspec.structs import asdict, replace

from treadle._proto.loom.v1.agent_pb2 import AgentConfig
from treadle.api.access.keyring import PREFIX, id_in
from treadle.api.rpcs.calls import Call
from treadle.core.errors import TreadleError
from treadle.core.identity import AuditEvent
from treadle.core.logs import log
from treadle.core.rates import Bucket
from treadle.core.tasks import uninterrupted
from treadle.core.text import shorten
from treadle.store.audit import AuditStore

# The fields of a request that name things, and hold no content or secret.
_NAMING = (
    "agent_id",
    "server_name",
    "session_id",
    "question_id",
    "id",
    "user",
    "name",
    "config_path",
)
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
    async def recording(self, call: Call, action: str, request: Message) -> AsyncIterator[None]:
        """The event is stored before the action, so that a crash cannot hide one."""
        event = await self._store_event(_event(call, action, _target(request), "begun"))
        outcome = "ok"
        try:
            yield
        except BaseException as error:
            is_cut = isinstance(error, asyncio.CancelledError | GeneratorExit)
            outcome = (
                error.code
                if isinstance(error, TreadleError)
                else "cancelled"
                if is_cut
                else "internal"
            )
            raise
        finally:
            target = " ".join(filter(None, (event.target, call.target)))
            await uninterrupted(self._settle(replace(event, outcome=str(outcome), target=target)))

    async def refused(self, call: Call, action: str, error: TreadleError) -> None:
        """Anyone can cause these, so only so many are kept. The next says how many were not."""
        room = self._room[call.admitted is not None]
        if room.try_to_take(1, time.monotonic()):
            self._left_out += 1
            return
        left_out, self._left_out = self._left_out, 0
        note = f"({left_out} refusals before this one are left out)" if left_out else ""
        target = " ".join(filter(None, (call.target, note)))
        _log(await self._store_event(_event(call, action, target, error.cause)))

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
            shown = id_in(value) if value.startswith(PREFIX) else shorten(value, 200)
            parts.append(f"{field.name}={shown}")
        elif field.enum_type and (named := field.enum_type.values_by_number.get(value)):
            parts.append(f"{field.name}={named.name.rpartition('_')[2].lower()}")
        elif field.name == "config" and isinstance(value, AgentConfig):
            parts.append(f"name={shorten(value.name, 200)}")
        elif value is True:
            parts.append(field.name)
    return " ".join(parts)
