"""One folder's index, kept in step with its files."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.tasks import in_daemon_thread
from treadle.knowledge.documents.globs import Globs
from treadle.knowledge.documents.intake import Intake
from treadle.knowledge.documents.scanning import Scan, Scanner
from treadle.knowledge.documents.source import Source
from treadle.spec.problems import Place
from treadle.store.documents.catalogue import Catalogue, Document
from treadle.store.documents.holder import Holder, Row
from treadle.tools.documents.process import Parsers
from treadle.tools.files.folder import Folder
from treadle.tools.host import Host

_SETTLE_SECONDS = 0.25  # for which a file must stay as it is
_PATIENCE = 20  # looks, after which a file that keeps changing is no longer waited for
_REST = 20  # times as long as a look took
RETRY_SECONDS = 5
_OPEN_SECONDS = 30
_BATCH_FILES, _BATCH_ROWS, _BATCH_SECONDS = 200, 2_000, 1
_MAX_LOGGED = 100


class Index:
    holder: Holder  # once it is open

    def __init__(self, source: Source, host: Host, catalogue: Catalogue, parsers: Parsers) -> None:
        self.source, self._host, self._catalogue = source, host, catalogue
        folder = Folder(host.guard, source.path, writable=False)
        self._scanner = Scanner(host.guard, folder, Globs(source.include), Globs(source.exclude))
        self._intake = Intake(folder, source.cutter, parsers)
        self.documents: dict[str, Document] = {}
        self.changes = 0  # of `documents`
        self.problems: list[str] = []
        self.failure = ""  # of the store, which keeps the whole index from being current
        self.is_current = False
        self.unread = 0  # files that are new or have changed
        self.is_live = True  # whether some agent names it
        self._scan = Scan()
        self._restless: dict[str, int] = {}  # for how many looks each file has kept changing
        self._waste: set[int] = set()
        self._searches: set[asyncio.Event] = set()
        self._is_open = self._is_forced = self._is_untidy = False
        self._tried, self._wake = asyncio.Event(), asyncio.Event()

    @property
    def files(self) -> int:
        return len(self.documents.keys() | self._scan.signatures.keys())

    def look_again(self, *, force: bool = False) -> None:
        """Broken files are read again, and with `force` all."""
        self._is_forced |= force
        self.is_current, self.failure = False, ""
        self._wake.set()
        if not self._is_open:
            self._tried.clear()

    async def opened(self) -> None:
        """Raises TreadleError."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPEN_SECONDS):
                await self._tried.wait()
        if not self._is_open:
            message = self.failure or "The index is still being opened. Try again shortly."
            raise TreadleError(Code.UNAVAILABLE, message)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Meanwhile, the passages of the documents as they are now stay in the holder."""
        self._searches.add(done := asyncio.Event())
        try:
            yield
        finally:
            self._searches.remove(done)
            done.set()

    async def follow(self, open_holder: Callable[[], Awaitable[Holder]]) -> None:
        """Runs until cancelled."""
        is_asked = True
        while True:
            self._wake.clear()
            try:
                if not self._is_open:
                    await self._open(await open_holder())
                if is_asked:
                    self._forget_signatures()
                pause, self.failure = await self._catch_up(), ""
            except Exception as error:
                pause = RETRY_SECONDS
                self._fail(error)
            self._tried.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause if self.is_live or self.unread else None):
                    await self._wake.wait()
            is_asked = self._wake.is_set()

    async def _open(self, holder: Holder) -> None:
        self.holder, documents = holder, await self._catalogue.documents(self.source.key)
        for path, each in documents.items():
            if holder.sizes.get(each.version, 0) != each.passages:  # LanceDB is in no backup
                self._waste.add(each.version)
                documents[path] = Document(path)
        self.documents, self._is_open = documents, True
        self._tried.set()

    def _forget_signatures(self) -> None:
        for path, each in self.documents.items():
            if self._is_forced:
                self.documents[path] = replace(each, signature="", digest="")
            elif each.problem:  # its cause may lie outside the file, as with a missing extra
                self.documents[path] = replace(each, signature="")
        self._is_forced = False

    async def _catch_up(self) -> float:
        """One look. Returns the pause until the next."""
        began, before = time.monotonic(), self._scan
        self._scan, differing = await in_daemon_thread(self._look)
        took, now = time.monotonic() - began, self._scan.signatures
        # Two looks must agree, also that a file is gone: editors delete one to save it.
        settled = {p for p in differing if before.signatures.get(p) == now.get(p)}
        settled -= {p for p in settled if p not in now and not before.lacks(p)}
        self._restless = {p: self._restless.get(p, 0) + 1 for p in differing if p not in settled}
        self.unread = sum(path in now for path in differing)
        if any(self._restless.get(path, 0) <= _PATIENCE for path in differing):
            self.is_current = False
        gone = sorted(path for path in settled if path not in now)
        for start in range(0, len(gone), _BATCH_FILES):
            await self._publish([], {}, gone[start : start + _BATCH_FILES])
        await self._read(sorted(path for path in settled if path in now))
        is_waiting = any(looks <= _PATIENCE for looks in self._restless.values())
        await self._clear_away()
        self._report(await in_daemon_thread(self._find_problems))
        self.is_current = not (is_waiting or self._wake.is_set())
        if is_waiting:
            return max(_SETTLE_SECONDS, took)
        self.unread = 0
        return max(self._host.settings().spec.server.poll_seconds, _SETTLE_SECONDS, took * _REST)

    def _look(self) -> tuple[Scan, list[str]]:
        scan, known = self._scanner.scan(), self.documents
        changed = (
            path
            for path, signature in scan.signatures.items()
            if path not in known or known[path].signature != signature
        )
        return scan, [*changed, *filter(scan.lacks, known)]

    async def _read(self, paths: Sequence[str]) -> None:
        saved: list[Document] = []
        versions: dict[int, list[Row]] = {}
        began, size = time.monotonic(), 0
        for count, path in enumerate(paths, 1):
            old = self.documents.get(path) or Document(path)
            if read := await self._intake.read(old, self._scan.signatures[path], self.holder):
                saved.append(read[0])
                versions[read[0].version], size = read[1], size + len(read[1])
            else:
                self._restless[path] = 1
            is_full = len(saved) >= _BATCH_FILES or size >= _BATCH_ROWS
            if is_full or count == len(paths) or time.monotonic() - began > _BATCH_SECONDS:
                await self._publish(saved, {v: rows for v, rows in versions.items() if rows})
                self.unread -= len(saved)
                saved, versions, began, size = [], {}, time.monotonic(), 0

    async def _publish(
        self, saved: Sequence[Document], versions: dict[int, list[Row]], gone: Sequence[str] = ()
    ) -> None:
        """Passages are written first, unseen, and one commit then switches to them."""
        self._waste |= versions.keys()  # unless all of this succeeds
        await self.holder.add(versions)
        await self._catalogue.change(self.source.key, saved, gone)
        for path in (*gone, *(each.path for each in saved)):
            if old := self.documents.pop(path, None):
                self._waste.add(old.version)
        self.documents |= {each.path: each for each in saved}
        self.changes += 1
        self._waste -= {each.version for each in saved}
        self._is_untidy |= bool(versions or self._waste)

    async def _clear_away(self) -> None:
        if self._waste:
            for search in list(self._searches):
                await search.wait()
            await self.holder.remove(self._waste)
            self._waste.clear()
        if self._is_untidy:
            await self.holder.tidy()
            self._is_untidy = False

    def _find_problems(self) -> list[tuple[Place, str]]:
        shown = self.source.shown
        found = [(Place(shown(path), 0), why) for path, why in self._scan.problems.items()]
        for path, looks in self._restless.items():
            if looks > _PATIENCE:
                found.append((Place(shown(path), 0), "it keeps changing, and is not read."))
        for each in self.documents.values():
            if each.problem or each.note:
                found.append((Place(shown(each.path), each.line), trouble_of(each)))
        return sorted(found)

    def _report(self, found: Sequence[tuple[Place, str]]) -> None:
        known, self.problems = set(self.problems), [f"{place}: {why}" for place, why in found]
        new = [place for place, why in found if f"{place}: {why}" not in known]
        for place in new[:_MAX_LOGGED]:  # without the reason, which may quote the file
            log.warning("a document has a problem; see `treadle documents status`", at=str(place))

    def _fail(self, error: Exception) -> None:
        is_known = isinstance(error, TreadleError)
        failure = str(error) if is_known else "A bug in Treadle stopped the indexing. See its log."
        if failure != self.failure and is_known:
            log.error("cannot index; will try again", folder=self.source.label, why=failure)
        elif failure != self.failure:
            log_bug("indexing failed", error)
        self.failure, self.is_current = failure, False


def trouble_of(document: Document) -> str:
    if not document.problem:
        return document.note
    outcome = "Its last good version stays." if document.version else "It is skipped."
    return f"{document.problem} {outcome}"
