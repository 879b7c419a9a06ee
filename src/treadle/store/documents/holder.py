"""What holds passages. They come and go in versions: all those of one reading of one file.

A search names the versions that it may see, so one that is half written is seen by none.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

from treadle.store.corpus import Corpus, Searchable, Span
from treadle.store.passages import prepared

VERSION_SHIFT = 20  # a passage's id is its version, shifted by this, plus a count


class Chunk(NamedTuple):
    text: str
    place: str  # such as "page 3"


class Row(NamedTuple):
    id: int
    text: str  # prepared
    place: str


class Scope(NamedTuple):
    """The passages in `span` whose versions are `listed`, or else those whose versions are not."""

    span: Span
    listed: Collection[int]
    are_wanted: bool


class Holder(ABC):
    corpus: Corpus  # to be kept embedded

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # of each version that may have passages here
        self._last_version = 0

    async def open(self, named: Set[int]) -> None:
        """Removes every version but these."""
        self.sizes = await self._open()
        # From the clock, so that a restored backup cannot name what is now another file's.
        self._last_version = max([time.time_ns() // 10**6, *self.sizes, *named])
        await self.remove(self.sizes.keys() - named)

    async def new_version(self) -> int:
        self._last_version += 1
        self.sizes[self._last_version] = 0  # so that no scope takes it in from now on
        return self._last_version

    async def add(self, versions: Mapping[int, Sequence[Row]]) -> None:
        self.sizes |= {version: len(rows) for version, rows in versions.items()}
        if rows := [row for some in versions.values() for row in some]:
            await self._add(rows)

    async def remove(self, versions: Collection[int]) -> None:
        if held := sorted(version for version in versions if version in self.sizes):
            await self._remove(held)
            for version in held:
                self.sizes.pop(version, None)

    def scope(self, versions: Set[int]) -> Scope:
        """Of at least one version. Mostly all are wanted, and then no row has to be tested."""
        first, last = min(versions), max(versions)
        others = [each for each in self.sizes.keys() - versions if first < each < last]
        span = span_of(first)[0], span_of(last)[1]
        if len(others) < len(versions):
            return Scope(span, others, are_wanted=False)
        return Scope(span, list(versions), are_wanted=True)

    async def tidy(self) -> None:  # noqa: B027
        """After a round of changes."""

    @abstractmethod
    def among(self, scope: Scope) -> Searchable: ...

    @abstractmethod
    async def places(self, ids: Sequence[int]) -> dict[int, str]: ...

    @abstractmethod
    async def count_vectors(self, scope: Scope) -> int: ...

    @abstractmethod
    async def _open(self) -> dict[int, int]:
        """The size of each version."""

    @abstractmethod
    async def _add(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    async def _remove(self, versions: Sequence[int]) -> None: ...


def rows_of(version: int, chunks: Sequence[Chunk]) -> list[Row]:
    """Blocks."""
    numbered = enumerate(chunks, version << VERSION_SHIFT)
    return [Row(number, prepared(chunk.text), chunk.place) for number, chunk in numbered]


def span_of(version: int) -> Span:
    return version << VERSION_SHIFT, ((version + 1) << VERSION_SHIFT) - 1
