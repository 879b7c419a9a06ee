"""Files that users upload and agents make."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from treadle.core.errors import invalid
from treadle.core.text import shorten

MAX_DEPTH = 16
_NAME_BYTES, _PART_BYTES = 512, 255
_PURPOSE_CHARACTERS, _TAGS, _TAG_CHARACTERS = 2_000, 32, 128
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")

Clash = Literal["replace", "rename"]


class Shelf(NamedTuple):
    """Where names are unique: one session's workspace, or with no session the owner's uploads."""

    owner: str
    session_id: str = ""


class Artifact(Struct, frozen=True):
    number: int  # the store's key for this content; `id` outlives an overwrite
    id: str
    owner: str
    session_id: str
    name: str
    source: str
    agent: str
    purpose: str
    content_type: str
    is_text: bool
    size: int
    checksum: str
    tags: tuple[str, ...]
    created_at: float
    updated_at: float
    accessed_at: float
    access_count: int
    deleted_at: float | None


@dataclass(frozen=True)
class Draft:
    """An artifact to store. Raises TreadleError if it is not valid."""

    name: str
    content: bytes
    source: str = "agent"
    agent: str = ""
    purpose: str = ""
    tags: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_name(self.name)
        if len(self.purpose) > _PURPOSE_CHARACTERS:
            raise invalid(f"purpose may have {_PURPOSE_CHARACTERS:,} characters. Shorten it.")
        if len(self.tags) > _TAGS or any(len(tag) > _TAG_CHARACTERS for tag in self.tags):
            raise invalid(f"Give at most {_TAGS} tags, of up to {_TAG_CHARACTERS} characters.")


class Artifacts(Protocol):
    """Every method may raise TreadleError. A session sees its own files and its owner's uploads."""

    async def put(self, shelf: Shelf, draft: Draft, clash: Clash) -> Artifact: ...

    async def named(self, shelf: Shelf, name: str) -> Artifact | None:
        """The session's own file hides an upload of the same name."""

    async def visible(self, shelf: Shelf, limit: int) -> list[Artifact]:
        """The session's own first, and the newest first. No name comes twice."""

    async def search(self, shelf: Shelf, query: str, limit: int) -> list[Artifact]:
        """The best first. With no session, among all that the owner has."""

    async def content(self, artifact: Artifact, start: int = 0, size: int | None = None) -> bytes:
        """Raises NOT_FOUND if it was overwritten or purged meanwhile."""

    async def delete(self, artifact: Artifact, *, hard: bool) -> None: ...

    async def sweep(self) -> None:
        """Purges what was deleted long enough ago, and writes that never finished."""


def check_name(name: str) -> None:
    """A name is a relative path that is safe to create under any folder."""
    parts = name.split("/")
    if any(unicodedata.category(each) in _UNPRINTABLE for each in name[: _NAME_BYTES + 1]):
        problem = "it holds a control character"
    elif len(name) > _NAME_BYTES or len(name.encode()) > _NAME_BYTES:
        problem = f"it is over {_NAME_BYTES} bytes long"
    elif len(parts) > MAX_DEPTH or any(len(part.encode()) > _PART_BYTES for part in parts):
        problem = f"it has over {MAX_DEPTH} parts, or one of over {_PART_BYTES} bytes"
    elif "\\" in name or {"", ".", ".."} & {*parts}:
        problem = "it is empty or absolute, or holds a backslash or a part of . or .."
    else:
        return
    raise invalid(
        f"{shorten(name, 80)!r} cannot name a file: {problem}. Use a name like reports/may.csv."
    )
