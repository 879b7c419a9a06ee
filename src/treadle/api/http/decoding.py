"""Reading a request's message from its JSON body, its query and its path."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from starlette.requests import Request

from treadle.api.http.routes import Refusal
from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten

T = TypeVar("T")
WITH_BODY = ("POST", "PUT", "PATCH")
_SMALL_BYTES = 32 * 1024
_MAX_VALUES, _MAX_PARAMETERS = 200_000, 1_000
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]*+={0,2}")
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


async def by_size(size: int, work: Callable[[], T]) -> T:
    return work() if size <= _SMALL_BYTES else await in_daemon_thread(work)


async def read_json(request: Request) -> dict[str, Any]:
    """Whatever the content type says. No body is an empty object. Raises TreadleError."""
    body = await request.body()
    value = await by_size(len(body), lambda: decoded(body or b"{}"))
    if not isinstance(value, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return value


async def read_message(
    request: Request,
    call: Call,
    message: Message,
    adapt: Callable[[dict[str, Any], Call], None] | None = None,
) -> None:
    """Fills `message`. Raises TreadleError."""
    pairs = _pairs(request.scope["query_string"])
    if request.method in WITH_BODY:
        if pairs:
            call.warn(f"the query has no effect, as a {request.method} is read from its body")
        fields, size = await read_json(request), len(await request.body())
    else:
        fields, size = _from_query(pairs, message.DESCRIPTOR, call), 0
    if adapt:
        adapt(fields, call)
    await by_size(size, lambda: _fill(message, fields))
    for name, value in request.path_params.items():
        *outer, last = name.split(".")
        _fill(reduce(getattr, outer, message), {last: value})


def field_named(message: Any, name: str) -> FieldDescriptor | None:
    return next((field for field in message.fields if name in (field.name, field.json_name)), None)


def decoded(body: bytes) -> Any:
    """Raises TreadleError."""
    # The decoder holds the interpreter's lock, for a time that grows with the number of values.
    if _marks(body) > _MAX_VALUES:
        bare = body.replace(b"\\\\", b"").replace(b'\\"', b"")
        has_many_texts = bare.count(b'"') > 4 * _MAX_VALUES
        if has_many_texts or _marks(b"".join(bare.split(b'"')[::2])) > _MAX_VALUES:
            raise Refusal(413, f"The JSON has more than {_MAX_VALUES} values.")
    try:
        return msgspec.json.decode(body)
    except RecursionError:
        why = "The JSON is nested too deeply."
    except UnicodeDecodeError:
        why = "The JSON is not UTF-8."
    except msgspec.DecodeError as error:
        why = f"The body is not valid JSON: {shorten(str(error), 200)}."
    raise TreadleError(Code.INVALID_ARGUMENT, why, "malformed_json")


def _marks(text: bytes) -> int:
    return text.count(b",") + text.count(b"[") + text.count(b"{")


def _fill(message: Message, fields: dict[str, Any]) -> None:
    kind = message.DESCRIPTOR
    for field in kind.fields:
        if field.type == field.TYPE_BYTES:  # protobuf would skip what is not base64
            given = fields.get(field.name) or fields.get(field.json_name)
            for text in given if isinstance(given, list) else [given]:
                if isinstance(text, str) and not _BASE64.fullmatch(text):
                    raise Refusal(400, f"{field.json_name} must be base64, on one line.")
    try:
        json_format.ParseDict(fields, message, max_recursion_depth=64)
    except Exception as error:  # not every bad value comes as a ParseError
        why = " ".join(str(error)[:600].split())
        raise Refusal(400, f"The request is no valid {kind.name}: {why}") from None


def _pairs(query: bytes) -> list[tuple[str, str]]:
    try:
        return parse_qsl(query.decode(), True, errors="strict", max_num_fields=_MAX_PARAMETERS)
    except ValueError:
        problem = f"The query must be UTF-8, with at most {_MAX_PARAMETERS} parameters."
        raise Refusal(400, problem) from None


def _from_query(pairs: list[tuple[str, str]], kind: Descriptor | Any, call: Call) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, text in pairs:
        if (field := field_named(kind, name)) is None:
            call.warn(f"the parameter {name[:64]} has no effect")
            continue
        value = _BOOLEANS.get(text.lower(), text) if field.type == field.TYPE_BOOL else text
        if field.is_repeated:
            fields.setdefault(field.name, []).append(value)
        elif field.name in fields:
            raise Refusal(400, f"The query has {name} twice.")
        else:
            fields[field.name] = value
    return fields
