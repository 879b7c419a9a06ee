"""Giving agents their documents, and keeping the indexes of the live ones current."""

import asyncio
import os
import time
from contextlib import suppress
from importlib.util import find_spec

from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.knowledge.documents.faculty import DocumentFaculty
from treadle.knowledge.documents.indexes import Indexes
from treadle.knowledge.documents.shared import SharedIndexes
from treadle.knowledge.documents.shelf import Shelf
from treadle.knowledge.faculty import Blueprint, Faculty, Keeper, Site, World
from treadle.spec.problems import Place, rejected
from treadle.store.documents.lance import INSTALL_EXTRA
from treadle.tools.files.folder import Folder
from treadle.tools.files.guard import real

_TICK_SECONDS = 0.5
_SWEEP_SECONDS = 3600
_NO_LANCE = (
    "LanceDB is in one server's data folder, which replicas on PostgreSQL do not share. Remove "
    "this key to keep the index in PostgreSQL."
)


class DocumentKeeper(Keeper):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._is_shared = site.host.settings().spec.storage.is_postgres
        self._indexes = (SharedIndexes if self._is_shared else Indexes)(site)
        self._is_needed = False

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        definition = blueprint.definition
        if not (spec := definition.spec.knowledge):
            return None
        for number, folder in enumerate(spec.folders):
            self._check(folder.path, definition.place("knowledge", "folders", number), blueprint)
        if spec.index == "lancedb" and self._is_shared:
            raise rejected(definition.place("knowledge", "index"), _NO_LANCE)
        if spec.index == "lancedb" and not find_spec("lancedb"):
            blueprint.report.warn(definition.place("knowledge", "index"), INSTALL_EXTRA)
        self._is_needed = True
        return DocumentFaculty(Shelf(spec, self._indexes, self.site.search), self.site.host.threads)

    async def run(self, world: World) -> None:
        sweep_at = time.monotonic()
        try:
            while True:
                if self._is_needed:
                    live = (each for each in world.faculties() if isinstance(each, DocumentFaculty))
                    self._indexes.keep({source for each in live for source in each.shelf.sources})
                if time.monotonic() >= sweep_at:
                    sweep_at = time.monotonic() + _SWEEP_SECONDS
                    await self._sweep()
                await asyncio.sleep(_TICK_SECONDS)
        finally:
            await self._indexes.aclose()

    async def _sweep(self) -> None:
        try:
            await self._indexes.sweep()
        except TreadleError as error:
            log.error("cannot drop unused indexes of documents; will try again", why=error.loggable)

    def _check(self, written: str, place: Place, blueprint: Blueprint) -> None:
        guard = self.site.host.guard
        path = real(Folder(guard, written, writable=False).path)
        if guard.secrets().hold(path):
            raise rejected(place, "this folder is private to the server. Name another.")
        is_sent = blueprint.sources.variables.allowed is not None
        if is_sent and not path.is_relative_to(real(guard.root)):
            raise rejected(place, "an agent sent by RPC may only name a folder of the project.")
        if not os.path.isdir(path):
            why = "there is no such folder. Paths are relative to the project folder."
            blueprint.report.warn(place, why)
            with suppress(ValueError):
                blueprint.sources.exists(os.path.normpath(written))  # so it goes when that comes
