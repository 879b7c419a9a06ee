"""JSON-RPC 2.0 errors, for MCP and A2A."""

from collections.abc import Mapping

from starlette.responses import Response

from treadle.api.http.adapters.wire import as_json, failure
from treadle.api.rpcs.calls import Call

RequestId = str | int | None
_SERVER_ERROR = -32000
_BY_CAUSE = {
    "malformed_json": -32700,
    "invalid_request": -32600,
    "method_not_found": -32601,
    "invalid_argument": -32602,
    "key_conflict": -32602,
    "internal": -32603,
}


def error_reply(
    error: Exception, call: Call, request_id: RequestId, codes: Mapping[str, int] = {}
) -> tuple[int, dict[str, object]]:
    """With its HTTP status. `codes` are a protocol's own, by cause."""
    status, message = failure(error, call)
    cause = call.facts["cause"]
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": cause.upper(),
        "domain": "a2a-protocol.org" if cause in codes else "treadle",
        "metadata": call.facts,
    }
    code = codes.get(cause) or _BY_CAUSE.get(cause, _SERVER_ERROR)
    body = {"code": code, "message": message, "data": [info]}
    return status, {"jsonrpc": "2.0", "id": request_id, "error": body}


def refuse(error: Exception, call: Call) -> Response:
    """Before any method is called, so the HTTP status tells too."""
    status, reply = error_reply(error, call, None)
    return as_json(reply, status)
