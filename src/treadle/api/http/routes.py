"""What a route is. Each states its rule, and is handed only calls that the gate has admitted."""

from collections.abc import Awaitable, Callable

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.json_format import MessageToDict
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from treadle.api.access.rules import Rule
from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code, TreadleError

# By gRPC's numbers, as grpc-gateway maps them.
HTTP_STATUS = {
    1: 499,
    3: 400,
    4: 504,
    5: 404,
    6: 409,
    7: 403,
    8: 429,
    9: 400,
    10: 409,
    12: 501,
    14: 503,
    16: 401,
}


class Refusal(TreadleError):
    """One for which HTTP has a better status than its code maps to."""

    def __init__(self, status: int, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(code, message)
        self.status = status


def as_status(error: Exception, call: Call) -> Response:
    status = call.status_of(error)
    return JSONResponse(MessageToDict(status), HTTP_STATUS.get(status.code, 500))


class Route(Struct, frozen=True):
    method: str
    path: str  # with {names}, whose values are in request.path_params
    rule: Rule
    # It may read the body, which is bounded in size and time. It may raise TreadleError.
    handle: Callable[[Request, Call], Awaitable[ASGIApp]]
    refuse: Callable[[Exception, Call], Response] = as_status  # also for the gate's refusals
    rpc: MethodDescriptor | None = None  # whose messages it carries
    is_linkable: bool = False  # from another site. Only for a page that holds no data
