"""Telling an image by its bytes."""

import re

from treadle.core.model import Image

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
NOT_AN_IMAGE = "is no PNG, JPEG, GIF or WebP file. Convert it to one of those."


def as_image(data: bytes) -> Image | None:
    found = (kind for kind, signature in _SIGNATURES.items() if signature.match(data))
    return Image(kind, data) if (kind := next(found, "")) else None
