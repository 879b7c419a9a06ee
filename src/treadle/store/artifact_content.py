"""What the store derives from an artifact's bytes. It blocks."""

import codecs
import mimetypes
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from treadle.core.artifacts import Draft
from treadle.core.records import digest_of
from treadle.store.passages import passages

CHUNK_BYTES = 1024 * 1024  # in one commit, which turns have to wait for
_INDEXED_BYTES = 128 * 1024
_MORE_TYPES = {
    ".gz": "application/gzip",
    ".jsonl": "application/jsonl",
    ".md": "text/markdown",
    ".parquet": "application/vnd.apache.parquet",
    ".sql": "application/sql",
    ".tgz": "application/gzip",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}


class Derived(NamedTuple):
    content_type: str
    is_text: bool
    checksum: str
    text: str  # for the index


def derive(draft: Draft) -> Derived:
    text = leading_text(draft.content)
    suffix = posixpath.splitext(draft.name)[1].lower()
    known = _MORE_TYPES.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0]
    content_type = known or ("application/octet-stream" if text is None else "text/plain")
    return Derived(content_type, text is not None, digest_of(draft.content), indexed(text or ""))


def about(name: str, purpose: str, tags: Sequence[str]) -> str:
    return indexed(" ".join([name, purpose, *tags]))


def indexed(text: str) -> str:
    return "\n".join(passages(text))


def leading_text(content: bytes) -> str | None:
    start = content[:_INDEXED_BYTES]
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start, len(start) == len(content))
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
