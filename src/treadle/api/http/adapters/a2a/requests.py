"""The parameters of A2A 1.0's methods."""

import base64
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct

from treadle.core.errors import invalid
from treadle.core.images import as_image

_Count = Annotated[int, Meta(ge=0)]
_OWN_DATA = ("data", "metadata")
_TAKEN = "The agent takes text, JSON data, and PNG, JPEG, GIF or WebP images."


class Envelope(Struct):
    jsonrpc: Literal["2.0"]
    id: str | int
    method: str
    params: dict[str, Any] = {}


class Part(Struct, rename="camel"):
    text: str | None = None
    raw: str | None = None
    url: str | None = None
    data: Any = UNSET
    media_type: str = ""


class Message(Struct, rename="camel"):
    message_id: Annotated[str, Meta(min_length=1)]
    role: Literal["ROLE_USER"]
    parts: Annotated[list[Part], Meta(min_length=1, max_length=1000)]
    context_id: str = ""
    task_id: str = ""
    reference_task_ids: list[str] = []
    metadata: dict[str, Any] | None = None


class Configuration(Struct, rename="camel"):
    accepted_output_modes: list[str] = []
    task_push_notification_config: dict[str, Any] | None = None
    history_length: _Count | None = None
    return_immediately: bool = False


class Send(Struct):
    message: Message
    configuration: Configuration | None = None
    metadata: dict[str, Any] | None = None


class OneTask(Struct, rename="camel"):
    id: str
    history_length: _Count | None = None


class ManyTasks(Struct, rename="camel"):
    context_id: str = ""
    status: str = "TASK_STATE_UNSPECIFIED"
    page_size: Annotated[int, Meta(ge=1, le=100)] = 50
    page_token: Annotated[str, Meta(pattern=r"^[0-9]{0,9}\Z")] = ""
    history_length: _Count | None = None
    status_timestamp_after: str | None = None
    include_artifacts: bool = False


def content_of(message: Message) -> tuple[str, list[bytes]]:
    """Its text, and its images."""
    pieces = list(map(_read, message.parts))
    text = "\n".join(piece for piece in pieces if isinstance(piece, str))
    return text, [piece for piece in pieces if isinstance(piece, bytes)]


def _read(part: Part) -> str | bytes:
    if part.text is not None:
        return part.text
    if part.data is not UNSET:
        return msgspec.json.encode(part.data, order="sorted").decode()
    if part.url is not None:
        message = "The server fetches no URL. Send the file's bytes in raw."
        raise invalid(message, "content_type_not_supported")
    if part.raw is None:
        raise invalid("A part needs text, data or raw.")
    try:  # protobuf's JSON takes both alphabets, padded or not
        padded = part.raw + "=" * (-len(part.raw) % 4)
        data = base64.b64decode(padded.replace("-", "+").replace("_", "/"), validate=True)
        if part.media_type.startswith(("text/", "application/json")):
            return data.decode()
    except ValueError:
        raise invalid("raw must be base64, and a text file in it UTF-8.") from None
    if as_image(data) is None:
        raise invalid(_TAKEN, "content_type_not_supported")
    return data


def without_nulls(value: Any, depth: int = 5) -> Any:
    """In protobuf's JSON, null means unset. A caller's own data is left as it is."""
    if depth and isinstance(value, list):
        return [without_nulls(each, depth - 1) for each in value]
    if not (depth and isinstance(value, dict)):
        return value
    return {
        key: each if key in _OWN_DATA else without_nulls(each, depth - 1)
        for key, each in value.items()
        if each is not None
    }
