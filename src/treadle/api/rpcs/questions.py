"""Checking what a caller sends to begin a turn."""

from collections.abc import Sequence

from treadle.api.rpcs.calls import Call, require_not_negative
from treadle.core.entries import Question
from treadle.core.errors import Code, TreadleError
from treadle.core.images import NOT_AN_IMAGE, as_image
from treadle.core.model import Image
from treadle.core.trace_ids import parent_in

_KEY_BYTES = 256
_MAX_IMAGES = 20


def checked(question: Question, text_field: str) -> Question:
    if not (question.text.strip() or question.images):
        raise TreadleError(Code.INVALID_ARGUMENT, f"{text_field} is empty. Put the message in it.")
    require_usable(
        question.key,
        max_rounds=question.max_rounds or 0,
        timeout_seconds=question.timeout_seconds or 0,
    )
    return question


def require_usable(key: str, **numbers: int) -> None:
    if len(key.encode()) > _KEY_BYTES:
        raise TreadleError(
            Code.INVALID_ARGUMENT, f"An idempotency key may take {_KEY_BYTES} bytes."
        )
    require_not_negative(**numbers)


def traceparent_of(call: Call) -> str:
    """W3C Trace Context says to ignore a malformed one."""
    parent = parent_in(str(call.metadata.get("traceparent", "")).strip())
    return parent.header if parent else ""


def images_of(files: Sequence[bytes]) -> tuple[Image, ...]:
    if len(files) > _MAX_IMAGES:
        raise TreadleError(Code.INVALID_ARGUMENT, f"A message may have {_MAX_IMAGES} images.")
    return tuple(_image(number, data) for number, data in enumerate(files, 1))


def _image(number: int, data: bytes) -> Image:
    if image := as_image(data):
        return image
    raise TreadleError(Code.INVALID_ARGUMENT, f"Image {number} {NOT_AN_IMAGE}")
