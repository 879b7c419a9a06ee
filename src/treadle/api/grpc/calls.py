"""What every RPC has in common: who calls, how errors read, how large a reply may be."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any, NoReturn, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf import any_pb2, message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2

from treadle.core.advice import advice_for
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log_bug
from treadle.core.records import DEFAULT_OWNER, SessionKey
from treadle.core.text import clip_bytes, well_formed

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]
REPLY_BYTES = 3_800_000  # gRPC clients refuse more than 4 MiB unless told otherwise
_STATUS_BYTES = 1_400  # and more than 8 KiB of metadata, where it stands twice, escaped
PIECE_BYTES = 1024 * 1024  # of a streamed file
_DEFAULT_PAGE, _MAX_PAGE = 50, 500
_MAX_ID_BYTES = 1_024
_MAX_USER_BYTES = 256
_CUT = "\n[Cut to fit a gRPC reply. `treadle sessions export` has all of it.]"


class Call:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.metadata: dict[str, str | bytes] = dict(context.invocation_metadata() or ())
        self.facts: dict[str, str] = {}  # go into the details of an error
        self._trailers: list[tuple[str, str]] = []

    @property
    def owner(self) -> str:
        user = str(self.metadata.get("x-user-id") or DEFAULT_OWNER)
        if not user.isprintable() or len(user.encode()) > _MAX_USER_BYTES:
            message = f"x-user-id must be printable text of at most {_MAX_USER_BYTES} bytes."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        return user

    @property
    def idempotency_key(self) -> str:
        return str(self.metadata.get("idempotency-key", ""))

    def session(self, session_id: str) -> SessionKey:
        if not 0 < len(session_id.encode()) <= _MAX_ID_BYTES:
            raise TreadleError(
                Code.INVALID_ARGUMENT, f"session_id needs 1 to {_MAX_ID_BYTES} bytes."
            )
        return SessionKey(self.owner, session_id)

    def warn(self, text: str) -> None:
        """For a part of the request that has no effect."""
        self._trail("warning", text)

    def note_unpriced(self, models: Iterable[str]) -> None:
        """Loom's messages have no way to say that a cost is unknown."""
        for model in sorted(models):
            self._trail("unpriced", quote(model, safe="/:@"))

    def _trail(self, key: str, value: str) -> None:
        self._trailers.append((key, value))
        self.context.set_trailing_metadata(tuple(self._trailers))

    async def fail(self, error: Exception) -> NoReturn:
        if not isinstance(error, TreadleError):
            log_bug("call failed", error)
            error = TreadleError(Code.INTERNAL, "A bug in Treadle failed the call. See its log.")
        code = grpc.StatusCode[error.code.name]
        message = clip_bytes(well_formed(error.message), _STATUS_BYTES)
        retryable, advice = advice_for(error.cause)
        self.facts |= {"cause": error.cause, "retryable": str(retryable).lower(), "advice": advice}
        details = any_pb2.Any()
        details.Pack(
            error_details_pb2.ErrorInfo(reason=code.name, domain="treadle", metadata=self.facts)
        )
        status = status_pb2.Status(code=code.value[0], message=message, details=[details])
        trailers = (*self._trailers, ("grpc-status-details-bin", status.SerializeToString()))
        await self.context.abort(code, message, trailers)


def fitted(text: str, limit: int = REPLY_BYTES) -> str:
    if len(text) * 4 <= limit or len(kept := clip_bytes(text, limit - len(_CUT))) == len(text):
        return text
    return kept + _CUT


def page_of(messages: Iterable[M]) -> Iterator[M]:
    """As many as fit in one reply, and at least one."""
    size = 0
    for index, message in enumerate(messages):
        if (size := size + message.ByteSize() + 8) > REPLY_BYTES and index:
            return
        yield message


def require_not_negative(**numbers: int) -> None:
    for name, number in numbers.items():
        if number < 0:
            raise TreadleError(Code.INVALID_ARGUMENT, f"{name} cannot be negative.")


def page_size(limit: int, offset: int) -> int:
    require_not_negative(limit=limit, offset=offset)
    return min(limit or _DEFAULT_PAGE, _MAX_PAGE)


def handlers(service: ServiceDescriptor, parts: Iterable[object]) -> dict[str, Any]:
    """Each RPC is the method of the same name, taking (request, call), on one of `parts`."""
    methods = {name: getattr(part, name) for part in parts for name in dir(part)}
    return {method.name: _handler(method, methods[method.name]) for method in service.methods}


def _handler(method: MethodDescriptor, serve: Callable[..., Any]) -> Any:
    request_type = message_factory.GetMessageClass(method.input_type)

    def parse(data: bytes) -> Message:
        try:
            return request_type.FromString(data)
        except DecodeError:
            problem = f"The request is no valid {method.input_type.name}. Is its text UTF-8?"
            raise TreadleError(Code.INVALID_ARGUMENT, problem) from None

    async def unary(data: bytes, context: Context) -> bytes:
        call = Call(context)
        try:
            reply: Message = await serve(parse(data), call)
        except Exception as error:
            await call.fail(error)
        return reply.SerializeToString()

    async def streaming(data: bytes, context: Context) -> None:
        call = Call(context)
        try:
            stream: AsyncGenerator[Message, None] = serve(parse(data), call)
            async with aclosing(stream) as replies:
                async for reply in replies:
                    await context.write(reply.SerializeToString())
        except grpc.aio.BaseError:
            pass  # the client has gone
        except Exception as error:
            await call.fail(error)

    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(streaming)
    return grpc.unary_unary_rpc_method_handler(unary)
