"""Checking what a caller sends to begin a turn."""

import re
from collections.abc import Sequence

from treadle.api.grpc.calls import Call, require_not_negative
from treadle.core.entries import Question
from treadle.core.errors import Code, TreadleError
from treadle.core.model import Image
from treadle.core.trace_ids import parent_in

_KEY_BYTES = 256
_MAX_IMAGES = 20
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}


def checked(question: Question, text_field: str) -> Question:
    if not (question.text.strip() or question.images):
        raise TreadleError(Code.INVALID_ARGUMENT, f"{text_field} is empty. Put the message in it.")
    if len(question.key.encode()) > _KEY_BYTES:
        raise TreadleError(
            Code.INVALID_ARGUMENT, f"An idempotency key may take {_KEY_BYTES} bytes."
        )
    require_not_negative(
        max_rounds=question.max_rounds or 0, timeout_seconds=question.timeout_seconds or 0
    )
    return question


def traceparent_of(call: Call) -> str:
    """W3C Trace Context says to ignore a malformed one."""
    parent = parent_in(str(call.metadata.get("traceparent", "")).strip())
    return parent.header if parent else ""


def images_of(files: Sequence[bytes]) -> tuple[Image, ...]:
    if len(files) > _MAX_IMAGES:
        raise TreadleError(Code.INVALID_ARGUMENT, f"A message may have {_MAX_IMAGES} images.")
    return tuple(_image(number, data) for number, data in enumerate(files, 1))


def _image(number: int, data: bytes) -> Image:
    for media_type, signature in _SIGNATURES.items():
        if signature.match(data):
            return Image(media_type, data)
    message = f"Image {number} is no PNG, JPEG, GIF or WebP file. Convert it to one of those."
    raise TreadleError(Code.INVALID_ARGUMENT, message)
