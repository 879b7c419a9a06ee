"""One writer with group commit, and a few readers, all off the event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread, settle
from treadle.store.connection import (
    BUSY_SECONDS,
    WHEN_DAMAGED,
    SqliteConnection,
    SqliteError,
    connect,
    is_damage,
    schema_version,
)
from treadle.store.database import Database
from treadle.store.keys import DatabaseKey
from treadle.store.opening import open_as_guest, open_for_writing
from treadle.store.sql import Connection, Work

T = TypeVar("T")
_READERS = 3
_MAX_BATCH = 256
_GATHER_SECONDS = 0.005
_GATHER_PASSES = 8  # of the event loop with no new write; an idle one takes microseconds
_READERS_WAIT_MS = 20  # at a checkpoint, while all writes wait too
_PROBE_BYTES = 64 * 1024


@dataclass(slots=True)
class _Job:
    work: Work[Any]
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


class SqliteDatabase(Database):
    def __init__(self, path: Path, key: DatabaseKey | None, *, is_guest: bool = False) -> None:
        """Blocks while it opens and migrates. A guest, beside a server, migrates nothing.

        Raises StartupError.
        """
        self.path, self._key = path, key
        self.location, self.is_encrypted = str(path), key is not None
        self._problem = ""  # empty once a write has succeeded
        self._writer = open_as_guest(path, key) if is_guest else open_for_writing(path, key)
        self._using_writer = threading.Lock()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._gathered: list[_Job] = []
        self._passes_left = 0
        self._closed = False
        self._thread = threading.Thread(target=self._write_until_closed, name="store", daemon=True)
        self._thread.start()
        self._reading = ThreadPoolExecutor(_READERS, "store-read")
        self._idle_readers: list[SqliteConnection] = []

    @property
    def problem(self) -> str:
        return self._problem

    async def write(self, work: Work[T]) -> T:
        return await self.begin_write(work)

    def begin_write(self, work: Work[T]) -> asyncio.Future[T]:
        if self._closed:
            raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.")
        loop = asyncio.get_running_loop()
        if not self._gathered:
            loop.call_soon(self._gather, time.monotonic() + _GATHER_SECONDS)
        self._passes_left = _GATHER_PASSES
        self._gathered.append(job := _Job(work, loop.create_future()))
        return job.future

    async def read(self, work: Work[T]) -> T:
        if self._closed:
            raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.")
        return await asyncio.get_running_loop().run_in_executor(self._reading, self._read, work)

    async def probe(self) -> None:
        """Find out whether there is room for a turn again. The answer is `problem`."""

        def write(db: Connection) -> None:
            db.execute("INSERT INTO blobs VALUES ('probe', zeroblob(?))", (_PROBE_BYTES,))
            db.execute("DELETE FROM blobs WHERE digest = 'probe'")

        with suppress(TreadleError):
            await self.write(write)

    async def empty_wal(self) -> bool:
        """Leaves no older version of any page on disk. False if a reader still needs some."""
        if self._closed:
            raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.")
        return await asyncio.get_running_loop().run_in_executor(self._reading, self._empty_wal)

    async def version(self) -> int:
        return await self.read(schema_version)

    async def aclose(self) -> None:
        self._closed = True
        self._hand_over()
        self._jobs.put(None)
        await in_daemon_thread(self._close)

    def _gather(self, deadline: float) -> None:
        """A commit costs far more than a write, so writes wait while the loop brings more."""
        self._passes_left -= 1
        if self._passes_left > 0 and time.monotonic() < deadline:
            asyncio.get_running_loop().call_soon(self._gather, deadline)
        else:
            self._hand_over()

    def _hand_over(self) -> None:
        for job in self._gathered:
            self._jobs.put(job)
        self._gathered.clear()

    def _close(self) -> None:
        self._thread.join()
        self._reading.shutdown()
        for connection in (*self._idle_readers, self._writer):
            connection.close()

    def _read(self, work: Work[T]) -> T:
        try:
            try:
                connection = self._idle_readers.pop()
            except IndexError:
                connection = connect(self.path, self._key, read_only=True)
            try:
                result = work(connection)
            except Exception:
                connection.close()  # after one damaged page, SQLCipher reads no other
                raise
            self._idle_readers.append(connection)
            return result
        except SqliteError as error:
            raise _translated("read", error) from None

    def _empty_wal(self) -> bool:
        with self._using_writer:
            try:
                self._writer.execute(f"PRAGMA busy_timeout = {_READERS_WAIT_MS}")
                try:
                    (outcome,) = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                finally:
                    self._writer.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}")
            except SqliteError as error:
                raise _translated("write to", error) from None
        return not outcome[0]

    def _write_until_closed(self) -> None:
        while job := self._jobs.get():
            batch = [job]
            while job and len(batch) < _MAX_BATCH and not self._jobs.empty():
                if job := self._jobs.get():
                    batch.append(job)
            with self._using_writer:
                self._commit(batch)
            batch[0].future.get_loop().call_soon_threadsafe(_report, batch)
            if job is None:
                return
            del batch, job  # which may hold a large result

    def _commit(self, batch: Sequence[_Job]) -> None:
        connection, begun = self._writer, False
        try:
            connection.execute("BEGIN IMMEDIATE")
            begun = True
            for job in batch:
                job.result = job.work(connection)
            connection.execute("COMMIT")
            self._problem = ""
        except Exception as raised:
            error = self._roll_back(raised)
            for job in batch:
                if begun and len(batch) > 1:  # one job's fault must not fail its neighbours
                    self._commit([job])
                else:
                    job.error = error

    def _roll_back(self, cause: Exception) -> Exception:
        try:
            self._writer.rollback()
        except SqliteError as error:
            cause = error
        if not isinstance(cause, SqliteError):
            return cause
        if is_damage(cause):  # after one damaged page, SQLCipher reads no other
            with suppress(SqliteError):
                spent, self._writer = self._writer, connect(self.path, self._key, read_only=False)
                spent.close()
        failure = _translated("write to", cause)
        self._problem = failure.message
        return failure


def _report(batch: Sequence[_Job]) -> None:
    for job in batch:
        settle(job.future, job.result, job.error)


def _translated(action: str, error: Exception) -> TreadleError:
    message = f"Cannot {action} the store: {error}."
    if is_damage(error):
        message = f"{message} It is damaged. {WHEN_DAMAGED}"
        return TreadleError(Code.DATA_LOSS, message, "store_damaged")
    code = Code.RESOURCE_EXHAUSTED if "is full" in str(error) else Code.UNAVAILABLE
    return TreadleError(code, message, "store_failed")
