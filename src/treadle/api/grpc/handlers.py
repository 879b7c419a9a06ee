"""Carrying calls between gRPC and the RPCs."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_reflection.v1alpha import reflection

from treadle.api.access.gate import Gate
from treadle.api.access.rules import Rule
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.dispatch import Rpc
from treadle.core.errors import Code, TreadleError

Context = grpc.aio.ServicerContext[Any, Any]
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_REFLECTION = Rule("ServerReflectionInfo", "caller")


def handler_for(rpc: Rpc, gate: Gate) -> Any:
    async def admitted(data: bytes, call: Call) -> Message:
        await gate.admit(call, rpc.rule)
        try:
            return rpc.request_type.FromString(data)
        except DecodeError:
            problem = f"The request is no valid {rpc.method.input_type.name}. Is its text UTF-8?"
            raise TreadleError(Code.INVALID_ARGUMENT, problem) from None

    async def unary(data: bytes, context: Context) -> bytes:
        call = _call_of(context)
        try:
            reply: Message = await rpc.answer(await admitted(data, call), call)
        except Exception as error:
            await _fail(context, call, error)
        _finish(context, call)
        return reply.SerializeToString()

    async def streaming(data: bytes, context: Context) -> None:
        call = _call_of(context)
        try:
            async with aclosing(rpc.stream(await admitted(data, call), call)) as replies:
                async for reply in replies:
                    await context.write(reply.SerializeToString())
        except grpc.aio.BaseError:
            return  # the client has gone
        except Exception as error:
            await _fail(context, call, error)
        _finish(context, call)

    if rpc.method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(streaming)
    return grpc.unary_unary_rpc_method_handler(unary)


class GuardedReflection:
    def __init__(self, names: list[str], gate: Gate) -> None:
        self._servicer: Any = reflection.aio.ReflectionServicer(names)
        self._gate = gate

    async def ServerReflectionInfo(self, requests: Any, context: Context) -> AsyncIterator[Any]:
        call = _call_of(context)
        try:
            await self._gate.admit(call, _REFLECTION)
        except Exception as error:
            await _fail(context, call, error)
        async for reply in self._servicer.ServerReflectionInfo(requests, context):
            yield reply


def _call_of(context: Context) -> Call:
    def peer() -> str:
        return f"grpc {unquote(context.peer() or '').removeprefix('ipv4:').removeprefix('ipv6:')}"

    return Call(dict(context.invocation_metadata() or ()), peer, context.send_initial_metadata)


def _finish(context: Context, call: Call) -> None:
    if call.trailers:
        context.set_trailing_metadata(tuple(call.trailers))


async def _fail(context: Context, call: Call, error: Exception) -> NoReturn:
    status = call.status_of(error)
    trailers = (*call.trailers, ("grpc-status-details-bin", status.SerializeToString()))
    await context.abort(_CODES[status.code], status.message, trailers)
