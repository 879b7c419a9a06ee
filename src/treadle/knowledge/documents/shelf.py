"""The documents of one agent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.knowledge.documents.globs import Globs
from treadle.knowledge.documents.index import Index
from treadle.knowledge.documents.indexes import NOT_ENCRYPTED, Indexes
from treadle.knowledge.documents.reading import MAX_BYTES, type_of
from treadle.knowledge.documents.source import Source
from treadle.knowledge.scene import Visit
from treadle.knowledge.search import Mode, Search
from treadle.spec.documents import MAX_RESULTS, KnowledgeSpec
from treadle.store.documents.catalogue import Document, Metadata
from treadle.store.documents.holder import VERSION_SHIFT

_MAX_FILTER = 1_024


class Entry(NamedTuple):
    """A document as one agent sees it."""

    source: Source
    labels: Metadata  # of its folder
    document: Document

    @property
    def path(self) -> str:
        return self.source.shown(self.document.path)

    @property
    def metadata(self) -> Metadata:
        return self.labels | self.document.metadata


class Passage(NamedTuple):
    entry: Entry
    place: str
    text: str
    score: float


@dataclass(frozen=True)
class Filter:
    path: str = ""
    type: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.type not in ("", *MAX_BYTES):
            raise TreadleError(Code.INVALID_ARGUMENT, f"type is one of: {', '.join(MAX_BYTES)}.")
        if len(self.path) > _MAX_FILTER or len(str(self.metadata)) > _MAX_FILTER:
            message = f"A filter's path and metadata have at most {_MAX_FILTER} characters each."
            raise TreadleError(Code.INVALID_ARGUMENT, message)

    def __bool__(self) -> bool:
        return bool(self.path or self.type or self.metadata)

    def passing(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        globs = Globs([self.path] if self.path else [])
        wanted = {(key.casefold(), value.casefold()) for key, value in self.metadata.items()}
        for entry in entries:
            path = entry.document.path
            if (
                (not self.type or type_of(path) == self.type)
                and (not globs or globs.match(entry.path) or globs.match(path))
                and (not wanted or wanted <= _pairs(entry.metadata))
            ):
                yield entry


class Progress(NamedTuple):
    files: int  # with those that are not read yet
    unread: int
    passages: int
    embedded: int | None  # None if there is no embedding model
    is_read: bool

    @property
    def is_done(self) -> bool:
        return self.is_read and self.embedded in (None, self.passages)


class Shelf:
    def __init__(self, spec: KnowledgeSpec, indexes: Indexes, search: Search) -> None:
        self.spec, self._indexes, self._search = spec, indexes, search
        self.sources = [Source.of(folder, spec) for folder in spec.folders]
        self._labels: list[Metadata] = [
            {key: (value,) for key, value in folder.metadata.items()} for folder in spec.folders
        ]
        self._every: tuple[object, dict[int, Entry]] = None, {}  # with the state that it is of

    async def find(
        self,
        query: str,
        visit: Visit | None,
        wanted: Filter,
        limit: int = 0,
        min_score: float | None = None,
        mode: Mode = "hybrid",
    ) -> list[Passage]:
        """Raises TreadleError."""
        if not query.strip():
            raise TreadleError(Code.INVALID_ARGUMENT, "The query is empty. Say what to look for.")
        indexes = await self.opened()
        with ExitStack() as stack:
            for index in indexes:
                stack.enter_context(index.held())
            by_version = await self._by_version(indexes, wanted)
            if not by_version:
                return []
            holder = indexes[0].holder
            matches = await self._search.find(
                holder.among(holder.scope(by_version.keys())),
                query,
                min(limit or self.spec.limit, MAX_RESULTS),
                min_score=self.spec.min_score if min_score is None else min_score,
                mode=mode,
                ranker=visit if self.spec.rerank else None,
            )
            places = await holder.places([match.id for match in matches])
        return [
            Passage(by_version[row >> VERSION_SHIFT], places[row], text, score)
            for row, text, score in matches
            if row >> VERSION_SHIFT in by_version and row in places
        ]

    async def entries(self, wanted: Filter) -> list[Entry]:
        """By path, with those that are broken."""
        entries = wanted.passing(self._entries(await self.opened()))
        return await in_daemon_thread(lambda: sorted(entries, key=lambda entry: entry.path))

    async def progress(self) -> Progress:
        """Raises TreadleError."""
        indexes = await self.opened()
        is_read, holder = all(each.is_current for each in indexes), indexes[0].holder
        unread, files = sum(each.unread for each in indexes), sum(each.files for each in indexes)
        sizes = {d.version: d.passages for each in indexes for d in each.documents.values()}
        passages = sum(sizes.values())
        embedded = passages if self._search.embeds(holder.corpus) else None
        if embedded and not holder.corpus.is_embedded:
            versions = {version for version, size in sizes.items() if size}
            embedded = await holder.count_vectors(holder.scope(versions))
        return Progress(files, unread, passages, embedded, is_read)

    async def caveat(self) -> str:
        """For the results of a search. Empty if the indexing is finished."""
        indexes = await self.opened()
        corpus = indexes[0].holder.corpus
        is_embedded = not self._search.embeds(corpus) or corpus.is_embedded
        if is_embedded and all(index.is_current for index in indexes):
            return ""
        if (now := await self.progress()).is_done:
            return ""
        state = (
            f"{now.embedded:,} of {now.passages:,} passages can be found by meaning"
            if now.is_read
            else f"{now.files - now.unread:,} of {now.files:,} files are read"
        )
        return f"Indexing is not finished ({state}), so passages may be missing."

    def look_again(self, *, force: bool) -> None:
        for source in self.sources:
            self._indexes.of(source).look_again(force=force)

    def obstacles(self) -> list[str]:
        """What keeps the indexing from being finished."""
        failures = (index.failure for index in self._running() if index.failure)
        return [*dict.fromkeys(failures), *self._search.problems()]

    def problems(self) -> list[str]:
        general = [*self.obstacles(), *([NOT_ENCRYPTED] if self.spec.index == "lancedb" else [])]
        general += self._indexes.shortfalls(self._running())
        return [*general, *(each for index in self._running() for each in index.problems)]

    def _running(self) -> list[Index]:
        running = self._indexes.running
        return [running[key] for key in {each.key: 0 for each in self.sources} if key in running]

    async def opened(self) -> list[Index]:
        indexes = list(dict.fromkeys(map(self._indexes.of, self.sources)))
        for index in indexes:
            await index.opened()
        return indexes

    async def _by_version(self, indexes: Sequence[Index], wanted: Filter) -> dict[int, Entry]:
        state = [(index, index.changes) for index in indexes]
        if state == self._every[0]:
            every = self._every[1]
        else:
            every = await in_daemon_thread(partial(_versioned, self._entries(indexes)))
            self._every = state, every
        if not wanted:
            return every
        return await in_daemon_thread(partial(_versioned, wanted.passing(every.values())))

    def _entries(self, indexes: Sequence[Index]) -> Iterator[Entry]:
        """As they are now, even if read later. Where folders overlap, the first counts."""
        documents = {index.source: list(index.documents.values()) for index in indexes}

        def entries() -> Iterator[Entry]:
            seen = set[str]()
            for source, labels in zip(self.sources, self._labels, strict=True):
                for document in documents[source]:
                    if (whole := f"{source.path}/{document.path}".removeprefix("./")) not in seen:
                        seen.add(whole)
                        yield Entry(source, labels, document)

        return entries()


def _versioned(entries: Iterable[Entry]) -> dict[int, Entry]:
    return {each.document.version: each for each in entries if each.document.passages}


def _pairs(metadata: Metadata) -> set[tuple[str, str]]:
    return {(key.casefold(), each.casefold()) for key, some in metadata.items() for each in some}
