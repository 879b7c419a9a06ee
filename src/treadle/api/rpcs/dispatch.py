"""Every RPC that is served, and the one way in which a transport calls one."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from msgspec import Struct

from treadle._proto.loom.v1 import admin_pb2, graph_memory_pb2, loom_pb2, task_pb2
from treadle._proto.treadle.v1 import (
    access_pb2,
    agents_pb2,
    approvals_pb2,
    councils_pb2,
    deployments_pb2,
    documents_pb2,
    library_pb2,
    memories_pb2,
    runs_pb2,
    schedules_pb2,
    sessions_pb2,
    status_pb2,
    store_pb2,
    turns_pb2,
    usage_pb2,
)
from treadle.api.access.gate import Gate, authorise
from treadle.api.access.rules import Rule, rule_of
from treadle.api.rpcs.calls import Call

_FILES = (
    loom_pb2,
    admin_pb2,
    graph_memory_pb2,
    task_pb2,
    access_pb2,
    agents_pb2,
    approvals_pb2,
    documents_pb2,
    library_pb2,
    memories_pb2,
    sessions_pb2,
    status_pb2,
    store_pb2,
    turns_pb2,
    usage_pb2,
    runs_pb2,
    councils_pb2,
    schedules_pb2,
    deployments_pb2,
)
SERVICES = tuple(
    service for file in _FILES for service in file.DESCRIPTOR.services_by_name.values()
)


class Rpc(Struct, frozen=True):
    method: MethodDescriptor
    rule: Rule
    request_type: type[Message]
    _serve: Callable[..., Any]
    _gate: Gate

    async def answer(self, request: Message, call: Call) -> Any:
        """For a call that the gate has admitted. Raises TreadleError."""
        async with self._watching(request, call):
            return await self._serve(request, call)

    async def stream(self, request: Message, call: Call) -> AsyncGenerator[Any, None]:
        async with self._watching(request, call), aclosing(self._serve(request, call)) as replies:
            async for reply in replies:
                await self._gate.confirm(call, self.rule)
                yield reply

    def _watching(self, request: Message, call: Call) -> AbstractAsyncContextManager[None]:
        authorise(call.caller, self.rule)  # a route that was admitted under its own rule may call
        return self._gate.audit.watching(call, self.rule, request)


def rpcs_of(parts: Iterable[object], gate: Gate) -> dict[str, Rpc]:
    """By name. Each is the method of the same name, taking (request, call), on one of `parts`."""
    served = {name: getattr(part, name) for part in parts for name in dir(part)}
    return {
        method.name: Rpc(
            method,
            rule_of(method),
            message_factory.GetMessageClass(method.input_type),
            served[method.name],
            gate,
        )
        for service in SERVICES
        for method in service.methods
    }
