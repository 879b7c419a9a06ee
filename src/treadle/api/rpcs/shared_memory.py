"""Loom's RPCs for shared memory."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from treadle._proto.loom.v1 import messaging_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import REPLY_BYTES, Call, require_not_negative
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, digest_of
from treadle.core.tasks import in_daemon_thread
from treadle.runtime.engine import Engine
from treadle.store.messaging.shared import Space, Value, Write, run_number
from treadle.teams.messaging.bounds import pattern_in, require_name
from treadle.teams.messaging.bus import matches
from treadle.teams.messaging.keeper import MessagingKeeper
from treadle.teams.messaging.memory import OF_A_RUN

_NAMESPACES = {
    number: name.rpartition("_")[2].lower()
    for name, number in pb.SharedMemoryNamespace.items()
    if number
}
_MOST_LISTED = REPLY_BYTES // 260


class SharedMemoryRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._keeper = engine, engine.knowledge.keeper(MessagingKeeper)

    async def PutSharedMemory(
        self, request: pb.PutSharedMemoryRequest, call: Call
    ) -> pb.PutSharedMemoryResponse:
        require_not_negative(expected_version=request.expected_version)
        space = await self._space(call, request.namespace, request.agent_id)
        if request.compress:
            call.warn("compress has no effect: a value is stored as it is")
        by, expected = require_name("agent_id", request.agent_id), request.expected_version or None
        write = Write(request.key, request.value, by, dict(request.metadata), expected)
        version = await self._keeper.memory.put(space, write)
        return pb.PutSharedMemoryResponse(
            version=version,
            checksum=digest_of(request.value),
            created=version == 1,
            size_bytes=len(request.value),
        )

    async def GetSharedMemory(
        self, request: pb.GetSharedMemoryRequest, call: Call
    ) -> pb.GetSharedMemoryResponse:
        space = await self._space(call, request.namespace, request.agent_id)
        found = await self._keeper.memory.get(space, request.key)
        value = _message(found, request.namespace) if found else None
        return pb.GetSharedMemoryResponse(value=value, found=bool(found))

    async def DeleteSharedMemory(
        self, request: pb.DeleteSharedMemoryRequest, call: Call
    ) -> pb.DeleteSharedMemoryResponse:
        require_not_negative(expected_version=request.expected_version)
        space = await self._space(call, request.namespace, request.agent_id)
        had = await self._keeper.memory.delete(space, request.key, request.expected_version or None)
        return pb.DeleteSharedMemoryResponse(deleted=bool(had), deleted_version=had)

    async def WatchSharedMemory(
        self, request: pb.WatchSharedMemoryRequest, call: Call
    ) -> AsyncGenerator[pb.SharedMemoryValue, None]:
        memory, pattern = self._keeper.memory, pattern_in("key_pattern", request.key_pattern)
        space = await self._space(call, request.namespace, request.agent_id)
        cursor = 0 if request.include_initial else await memory.store.last_number(space)
        with memory.watching(space):
            await call.begin()  # nothing is missed from here on
            async with aclosing(memory.follow(space, cursor)) as values:
                async for value in values:
                    if matches(pattern, value.key):
                        yield _message(value, request.namespace)

    async def ListSharedMemoryKeys(
        self, request: pb.ListSharedMemoryKeysRequest, call: Call
    ) -> pb.ListSharedMemoryKeysResponse:
        pattern = pattern_in("key_pattern", request.key_pattern)
        space = await self._space(call, request.namespace, request.agent_id)
        every = await self._keeper.memory.store.keys(space)
        keys = await in_daemon_thread(lambda: [key for key in every if matches(pattern, key)])
        if len(keys) > _MOST_LISTED:
            call.warn(f"only the first {_MOST_LISTED} keys are listed; narrow key_pattern")
        return pb.ListSharedMemoryKeysResponse(keys=keys[:_MOST_LISTED], total_count=len(keys))

    async def GetSharedMemoryStats(
        self, request: pb.GetSharedMemoryStatsRequest, call: Call
    ) -> pb.SharedMemoryStats:
        memory, space = self._keeper.memory, await self._space(call, request.namespace, None)
        keys, size = await memory.store.totals(space)
        counts = memory.presence.counts(call.owner, (space.run, space.namespace))
        return pb.SharedMemoryStats(
            namespace=request.namespace,
            key_count=keys,
            total_bytes=size,
            read_count=counts["reads"],
            write_count=counts["writes"],
            conflict_count=counts["conflicts"],
            watcher_count=sum(each[:3] == space[:3] for each in memory.watched),
            last_access_at=counts["at_ms"],
        )

    async def _space(
        self, call: Call, number: "pb.SharedMemoryNamespace.ValueType", agent: str | None
    ) -> Space:
        if (namespace := _NAMESPACES.get(number)) is None:
            message = "Give a namespace, such as SHARED_MEMORY_NAMESPACE_GLOBAL."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        if (run := str(call.metadata.get("run-id", ""))) and namespace in OF_A_RUN:
            return Space(call.owner, await self._run(call.owner, run), namespace)
        if run:
            call.warn("run-id has no effect on this namespace")
        if namespace != "agent" or agent is None:
            return Space(call.owner, 0, namespace)
        reference = await agent_for(self._engine, call, require_name("agent_id", agent))
        return Space(call.owner, 0, namespace, self._engine.registry.name_of(reference))

    async def _run(self, owner: str, run: str) -> int:
        """By the id of a team's session, or of a turn."""
        sessions, memory = self._engine.sessions.store, self._keeper.memory
        if record := await sessions.get(SessionKey(owner, run)):
            if memory.is_team(record.agent_id):
                return run_number(record.number, 0)
        else:
            session, _, digits = run.rpartition("/")
            turn = int(digits) if digits.isdecimal() and len(digits) < 10 else 0
            record = await sessions.get(SessionKey(owner, session))
            if record and await memory.store.agent_of_turn(owner, record.number, turn):
                return await memory.run_of(owner, record.number, turn)
        message = "There is no such run. In run-id, give a turn's id or a team's session id."
        raise TreadleError(Code.NOT_FOUND, message)


def _message(value: Value, namespace: "pb.SharedMemoryNamespace.ValueType") -> pb.SharedMemoryValue:
    return pb.SharedMemoryValue(
        key=value.key,
        value=value.value,
        version=value.version,
        checksum=digest_of(value.value),
        metadata=value.metadata,
        created_by=value.created_by,
        created_at=int(value.created_at * 1000),
        updated_by=value.updated_by,
        updated_at=int(value.updated_at * 1000),
        namespace=namespace,
    )
