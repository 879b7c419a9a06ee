"""All the indexes of a server: starting them, sharing them, and dropping those that are unused."""

import asyncio
import time
from collections.abc import Collection, Coroutine
from contextvars import Context
from functools import partial
from typing import Any

from treadle.core.logs import log, log_bug
from treadle.core.tasks import cancel_and_wait
from treadle.core.units import DAY
from treadle.knowledge.documents.index import Index
from treadle.knowledge.documents.source import Source
from treadle.knowledge.faculty import Site
from treadle.store.documents.catalogue import Catalogue
from treadle.store.documents.holder import Holder
from treadle.store.documents.lance import LanceHolder, delete_folder
from treadle.store.documents.sqlite import SqliteHolder
from treadle.tools.documents.process import Parsers

GRACE_SECONDS = DAY  # so that a slip in an agent's file does not cost its vectors
NOT_ENCRYPTED = "The index of documents is in LanceDB, where it is not encrypted."


class Indexes:
    def __init__(self, site: Site) -> None:
        self._site, self._parsers = site, Parsers()
        self.running: dict[str, Index] = {}
        self._holders: dict[str, Holder] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by the key of an index, or a holder
        self._changing = asyncio.Lock()

    @property
    def _catalogue(self) -> Catalogue:
        return Catalogue(self._site.database)

    def of(self, source: Source) -> Index:
        if not (index := self.running.get(source.key)):
            index = self.running[source.key] = self._new_index(source)
            self._start(source.key, index.follow(partial(self._admit, source)))
        return index

    def keep(self, live: Collection[Source]) -> None:
        """The others are no longer kept current."""
        wanted = {self.of(source) for source in live}
        for index in self.running.values():
            if index in wanted and not index.is_live:
                index.look_again()
            index.is_live = index in wanted

    async def sweep(self) -> None:
        async with self._changing:
            now, catalogue = time.time(), self._catalogue
            if live := {k: each.source.holder for k, each in self.running.items() if each.is_live}:
                await catalogue.touch(live, now)
            for key, kind in (await catalogue.unused(now - GRACE_SECONDS)).items():
                if not ((index := self.running.get(key)) and index.is_live):
                    await self._drop(key, kind)

    def shortfalls(self, searched: Collection[Index]) -> list[str]:
        """What the server's settings keep a search of these from doing."""
        return []

    async def aclose(self) -> None:
        await cancel_and_wait(self._tasks.values())

    def _new_index(self, source: Source) -> Index:
        return Index(source, self._site.host, self._catalogue, self._parsers)

    async def _drop(self, key: str, kind: str) -> None:
        catalogue = self._catalogue
        self.running.pop(key, None)
        await self._stop(key)
        versions = {each.version for each in (await catalogue.documents(key)).values()}
        await catalogue.drop(key)
        log.info("dropped an index of documents that no agent has used for a day")
        if kind == "lancedb" and not await catalogue.has_any(kind):
            self._holders.pop(kind, None)
            await self._stop(kind)
            await delete_folder(self._site.database)
        else:
            holder = await self._holder(kind)
            await holder.remove(versions)
            await holder.tidy()

    async def _admit(self, source: Source) -> Holder:
        async with self._changing:
            await self._catalogue.touch({source.key: source.holder}, time.time())
            holder = await self._holder(source.holder)
            if source.holder not in self._tasks:
                self._start(source.holder, self._site.search.keep_embedded(holder.corpus))
            return holder

    async def _holder(self, kind: str) -> Holder:
        if kind not in self._holders:
            holder = (LanceHolder if kind == "lancedb" else SqliteHolder)(self._site.database)
            await holder.open(await self._catalogue.versions(kind))
            self._holders[kind] = holder
            if kind == "lancedb":
                log.warning("the index of documents is in LanceDB, where it is not encrypted")
        return self._holders[kind]

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        # In no caller's context, as a turn may be the first to ask for an index.
        self._tasks[name] = asyncio.create_task(work, context=Context())
        self._tasks[name].add_done_callback(_log_end)

    async def _stop(self, name: str) -> None:
        await cancel_and_wait(filter(None, [self._tasks.pop(name, None)]))


def _log_end(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and isinstance(error := task.exception(), Exception):
        log_bug("the upkeep of documents stopped", error)
