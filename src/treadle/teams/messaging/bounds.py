"""The bounds on what callers and models put into messages and shared memory."""

from collections.abc import Mapping

from treadle.core.errors import Code, TreadleError

MESSAGE_BYTES = 1024 * 1024
_NAME_BYTES, _METADATA_BYTES = 256, 16_000


def require_name(field: str, text: str) -> str:
    if not (text.strip() and text.isprintable() and len(text.encode()) <= _NAME_BYTES):
        message = f"{field} needs 1 to {_NAME_BYTES} bytes of printable text."
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    return text


def require_size(field: str, size: int, most: int) -> None:
    if size > most:
        message = f"{field} has {size:,} bytes, and may have {most:,}. Shorten or split it."
        raise TreadleError(Code.INVALID_ARGUMENT, message)


def require_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    size = sum(len(key.encode()) + len(value.encode()) + 4 for key, value in metadata.items())
    require_size("metadata", size, _METADATA_BYTES)
    return dict(metadata)


def pattern_in(field: str, pattern: str) -> str:
    return pattern and require_name(field, pattern)
