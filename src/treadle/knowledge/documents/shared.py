"""Indexes that replicas share.

One replica at a time keeps an index in step with its own copy of the folder. All of them, that one
too, serve what the store says.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING

from treadle.core.logs import log
from treadle.core.tasks import all_of, cancel_and_wait, in_daemon_thread
from treadle.knowledge.documents.index import RETRY_SECONDS, Index
from treadle.knowledge.documents.indexes import GRACE_SECONDS, Indexes
from treadle.knowledge.documents.scanning import Scan, changed_at
from treadle.knowledge.documents.source import Source
from treadle.knowledge.faculty import Site
from treadle.store.corpus import EVERYTHING
from treadle.store.documents.catalogue import Document
from treadle.store.documents.holder import Holder
from treadle.store.documents.shared import TOPIC, Report, SharedCatalogue, State
from treadle.store.word_index import MOST_IN_MEMORY
from treadle.tools.documents.process import Parsers

if TYPE_CHECKING:
    from treadle.store.postgres.chunks import Chunks, PostgresHolder

_LAG_SECONDS = 300  # by which a replica's copy of a folder may be behind another's
_REPORT_SECONDS, _WASTE_SECONDS = 0.1, 5


class SharedIndexes(Indexes):
    @cached_property
    def _corpus(self) -> "Chunks":
        from treadle.store.postgres.chunks import Chunks

        self._site.database.fleet.hear(TOPIC, self._hear)
        return Chunks(self._site.database)

    def shortfalls(self, searched: Collection[Index]) -> list[str]:
        if not searched or self._site.database.indexes_words:
            return []
        passages = sum(d.passages for index in searched for d in index.documents.values())
        too_many = (
            f"Only the newest {MOST_IN_MEMORY:,} of {passages:,} passages are searched. Set "
            "storage.postgres.search_indexes: true to search them all."
        )
        keywords_alone = self._site.search.shortfalls(self._site.database)
        return [*keywords_alone, *([too_many] if passages > MOST_IN_MEMORY else [])]

    def _hear(self, key: str | None) -> None:
        for index in self.running.values():
            if isinstance(index, SharedIndex) and key in (None, index.source.key):
                index.has_news.set()

    def _new_index(self, source: Source) -> Index:
        return SharedIndex(source, self._site, self._parsers, self._holder_of)

    def _holder_of(self, catalogue: SharedCatalogue) -> "PostgresHolder":
        from treadle.store.postgres.chunks import PostgresHolder

        return PostgresHolder(self._corpus, catalogue)

    async def _holder(self, kind: str) -> Holder:
        return self._holder_of(SharedCatalogue(self._site.database, ""))  # which writes nothing

    async def _drop(self, key: str, kind: str) -> None:
        self.running.pop(key, None)
        await self._stop(key)
        catalogue = SharedCatalogue(self._site.database, key)
        if await catalogue.drop_if_unused(time.time() - GRACE_SECONDS):
            log.info("dropped an index of documents that no agent has used for a day")
            await self._holder_of(catalogue).delete_waste()


class SharedIndex(Index):
    def __init__(
        self,
        source: Source,
        site: Site,
        parsers: Parsers,
        holder_of: Callable[[SharedCatalogue], "PostgresHolder"],
    ) -> None:
        self._shared = SharedCatalogue(site.database, source.key)
        super().__init__(source, site.host, self._shared, parsers)
        self._site, self._parsers, self._holder_of = site, parsers, holder_of
        self.has_news, self._refreshing = asyncio.Event(), asyncio.Lock()
        self._state = State()
        self._unsent: list[bool] = []  # requests to look again, and whether each is forced
        self._overtaken: dict[str, float] = {}  # when another replica last changed each document
        self._is_writing = False

    @property
    def files(self) -> int:
        return max(self._state.report.files, len(self.documents))

    def look_again(self, *, force: bool = False) -> None:
        self._unsent.append(force)
        self.is_current, self.failure = False, ""
        self.has_news.set()

    async def opened(self) -> None:
        """And as the store has it now, since notices are only hints."""
        await super().opened()
        if self._unsent or await self._shared.state() != self._state:
            await self._refresh()

    async def follow(self, open_holder: Callable[[], Awaitable[Holder]]) -> None:
        await all_of([self._watch(open_holder), self._write_in_turn()])

    async def _watch(self, open_holder: Callable[[], Awaitable[Holder]]) -> None:
        while True:
            self.has_news.clear()
            try:
                if not self._is_open:
                    self.holder = await open_holder()
                await self._refresh()
            except Exception as error:
                self._fail(error)
            self._tried.set()
            await self.has_news.wait()  # which the fleet also sets every few seconds

    async def _refresh(self) -> None:
        async with self._refreshing:
            if unsent := self._unsent[:]:
                await self._shared.ask(force=any(unsent))
                del self._unsent[: len(unsent)]
            state = await self._shared.state()
            if state.change != self._state.change:
                documents = await self._shared.updated(self.documents, self._state.change)
                if self._is_open and not self._is_writing:
                    self._overtaken = await in_daemon_thread(lambda: self._overtaken_by(documents))
                self.documents, self.changes = documents, self.changes + 1
                self.holder.corpus.note(*EVERYTHING)
            self._state, self._is_open, report = state, True, state.report
            is_heard = report.taken == state.asked and not self._unsent
            self.is_current, self.failure = (
                is_heard and report.is_current,
                report.failure * is_heard,
            )
            self.unread, self.problems = report.unread, list(report.problems)
            self._wake.set()

    def _overtaken_by(self, documents: dict[str, Document]) -> dict[str, float]:
        now, none = time.time(), Document("")
        recent = {path: at for path, at in self._overtaken.items() if at > now - _LAG_SECONDS}
        return recent | {
            path: now
            for path in documents.keys() | self.documents.keys()
            if documents.get(path, none).digest != self.documents.get(path, none).digest
        }

    @property
    def _has_work(self) -> bool:
        return self._is_open and (self.is_live or not self.is_current)

    async def _write_in_turn(self) -> None:
        while await self._wake.wait():
            self._wake.clear()
            if not self._has_work:
                continue
            try:
                async with self._site.database.fleet.holding(f"documents {self.source.key}"):
                    await self._refresh()
                    if self._has_work:
                        await self._write()
            except Exception as error:
                self._fail(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _write(self) -> None:
        """Until no agent here needs the index."""
        catalogue = SharedCatalogue(self._site.database, self.source.key)
        await (holder := self._holder_of(catalogue)).take_over()
        await self._refresh()
        writer = _Writer(self.source, self._host, catalogue, self._parsers)
        writer.overtaken, self._is_writing = dict(self._overtaken), True

        async def its_holder() -> Holder:
            return holder

        writing = asyncio.create_task(writer.follow(its_holder))
        try:
            taken, told, waste_at = self._state.answered, Report(), 0.0
            while self._has_work and (state := self._state).term == catalogue.term:
                if state.asked > taken:
                    writer.look_again(force=state.forced > taken)
                    taken = state.asked
                if (report := writer.report(taken)) != told:
                    await catalogue.tell(told := report)
                    self.has_news.set()
                if time.monotonic() > waste_at:
                    await holder.delete_waste()
                    waste_at = time.monotonic() + _WASTE_SECONDS
                await asyncio.sleep(_REPORT_SECONDS)
        finally:
            self._is_writing = False
            await cancel_and_wait([writing])


class _Writer(Index):
    """It does not undo what another replica has lately indexed from a newer copy of a file."""

    overtaken: dict[str, float]

    def report(self, taken: int) -> Report:
        return Report(taken, self.is_current, self.files, self.unread, self.failure, self.problems)

    def look_again(self, *, force: bool = False) -> None:
        if force:
            self.overtaken = {}
        super().look_again(force=force)

    def _look(self) -> tuple[Scan, list[str]]:
        (scan, differing), overtaken = super()._look(), self.overtaken
        for path, at in list(overtaken.items()):
            signature = scan.signatures.get(path)
            has_changed = changed_at(signature) > at if signature else path in self._scan.signatures
            if has_changed or time.time() > at + _LAG_SECONDS:
                del overtaken[path]
        return scan, [path for path in differing if path not in overtaken]
