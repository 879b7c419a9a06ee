"""A turn, and an error, in OpenAI's shapes."""

from urllib.parse import quote

from starlette.responses import Response

from treadle.api.http.adapters.wire import as_json, failure, warnings_of
from treadle.api.rpcs.calls import Call
from treadle.core.records import digest_of
from treadle.runtime.turn import Turn

Json = dict[str, object]
_FINISH = {"end": "stop", "length": "length", "blocked": "content_filter"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def completion(turn: Turn, model: str) -> Json:
    message = {"role": "assistant", "content": turn.progress.answer, "refusal": None}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason(turn)}
    return _envelope(turn, model, "chat.completion") | {"choices": [choice], "usage": _usage(turn)}


def chunk(turn: Turn, model: str, delta: Json, finish: str | None = None) -> Json:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return _envelope(turn, model, "chat.completion.chunk") | {"choices": [choice]}


def usage_chunk(turn: Turn, model: str) -> Json:
    return _envelope(turn, model, "chat.completion.chunk") | {"choices": [], "usage": _usage(turn)}


def finish_reason(turn: Turn) -> str:
    return _FINISH[reply.stop if (reply := turn.progress.last_reply) else "end"]


def error_reply(error: Exception, call: Call) -> tuple[int, Json]:
    status, message = failure(error, call)
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    body = {"message": message, "type": kind, "param": None, "code": call.facts["cause"]}
    return status, {"error": body}


def refuse(error: Exception, call: Call) -> Response:
    """Once a turn has begun, a retry could repeat what its tools did."""
    status, reply = error_reply(error, call)
    facts = call.facts
    is_safe = "session_id" not in facts or facts["cause"] == "suspended"
    should_retry = is_safe and facts["retryable"] == "true"
    return as_json(reply, status, headers_of(call) | {"x-should-retry": str(should_retry).lower()})


def headers_of(call: Call) -> dict[str, str]:
    session_id = call.facts.get("session_id")
    named = {"x-session-id": quote(session_id, safe=":/@")} if session_id else {}
    return named | warnings_of(call)


def _envelope(turn: Turn, model: str, kind: str) -> Json:
    began = turn.progress.began_at
    name = digest_of(repr((turn.session, turn.number, began)).encode())[:24]
    return {"id": f"chatcmpl-{name}", "object": kind, "created": int(began), "model": model}


def _usage(turn: Turn) -> Json:
    usage = turn.progress.usage
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.total,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read},
    }
