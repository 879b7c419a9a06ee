"""A pool of connections, each used by a thread for one piece of work at a time."""

import asyncio
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from typing import TypeVar

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus

from treadle.core.errors import Code, TreadleError
from treadle.spec.storage import PostgresSpec
from treadle.store.database import Database
from treadle.store.postgres.address import address_of
from treadle.store.postgres.connection import STATEMENT_SECONDS, PostgresConnection
from treadle.store.postgres.fleet import PostgresFleet
from treadle.store.postgres.migrating import KeyFor, prepare
from treadle.store.scope import acting_user, is_patient
from treadle.store.sql import Work

T = TypeVar("T")
# Of two that insert a key which both found missing, the loser may get a UniqueViolation.
_CONFLICTS = (errors.SerializationFailure, errors.DeadlockDetected, errors.UniqueViolation)
_TRIES = 50
_PATIENCE_SECONDS, _PAUSE_SECONDS = 300, 0.2
_WAIT_SECONDS = 2 * STATEMENT_SECONDS


class _InDoubt(TreadleError):
    """The connection broke during COMMIT, so doing the work again might do it twice."""


class PostgresDatabase(Database):
    is_encrypted = True
    fleet: PostgresFleet

    def __init__(self, spec: PostgresSpec, key_for: KeyFor) -> None:
        """Blocks while it migrates. Raises StartupError."""
        self.address = address_of(spec)
        self.sealer = prepare(self.address, key_for)
        self.location, self.indexes_words = str(self.address), spec.search_indexes
        self.fleet = PostgresFleet(self.address, self.sealer, self)
        self._threads = ThreadPoolExecutor(spec.pool.max_connections, "store")
        self._idle: list[PostgresConnection] = []
        self._retrying = threading.Lock()  # so that conflicts within a replica come to an end
        self._is_closed = False

    @property
    def problem(self) -> str:
        return self.fleet.problem

    async def write(self, work: Work[T]) -> T:
        return await self.run(partial(self._transact, work))

    async def read(self, work: Work[T]) -> T:
        return await self.run(work)

    async def run(self, work: Callable[[PostgresConnection], T], *, is_scoped: bool = True) -> T:
        """With no transaction around it. It must do no harm if it is run again.

        Work that is not `is_scoped` tells the database for whom it acts, in its own statement.
        """
        job = partial(self._run, work, acting_user.get(), is_scoped)
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                if self._is_closed or self.problem:
                    message = self.problem or "The server is shutting down."
                    raise TreadleError(Code.UNAVAILABLE, message, "store_failed")
                async with asyncio.timeout(_WAIT_SECONDS):
                    return await loop.run_in_executor(self._threads, job)
            except TimeoutError:
                message = f"The database gave no answer within {_WAIT_SECONDS} s."
                raise TreadleError(Code.UNAVAILABLE, message, "store_failed") from None
            except TreadleError as error:
                may_wait = (
                    not self._is_closed and time.monotonic() < deadline and is_patient.get()()
                )
                if error.cause != "store_failed" or isinstance(error, _InDoubt) or not may_wait:
                    raise
            await asyncio.sleep(_PAUSE_SECONDS)

    async def version(self) -> int:
        query = "SELECT max(version) FROM migrations"
        return int(await self.read(lambda db: db.execute(query).fetchone()[0]))

    async def aclose(self) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._close_idle()
        await self.fleet.leave()

    def _run(self, work: Callable[[PostgresConnection], T], user: str | None, is_scoped: bool) -> T:
        while True:
            db, was_idle = self._connection()
            try:
                if is_scoped:
                    db.act_for(user)
                return work(db)
            except errors.ProgramLimitExceeded:
                message = "A name or a key is too long for the database's index. Shorten it."
                raise TreadleError(Code.INVALID_ARGUMENT, message) from None
            except psycopg.Error as error:
                is_away = isinstance(
                    error, psycopg.OperationalError | errors.ReadOnlySqlTransaction
                )
                if not (is_away or db.raw.closed):
                    raise
                if not (db.raw.closed and was_idle):
                    db.raw.close()  # it may lead to a server that is a standby by now
                    raise self.address.failure(error) from None
                self._close_idle()  # the database may have been restarted since they were made
            finally:
                if db.raw.info.transaction_status == TransactionStatus.IDLE and not self._is_closed:
                    self._idle.append(db)
                else:
                    db.raw.close()

    def _connection(self) -> tuple[PostgresConnection, bool]:
        with suppress(IndexError):
            return self._idle.pop(), True
        try:
            return PostgresConnection(self.address, self.sealer), False
        except psycopg.Error as error:
            raise self.address.failure(error) from None

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().raw.close()

    def _transact(self, work: Work[T], db: PostgresConnection) -> T:
        for tried in count(1):
            try:
                with self._retrying if tried > 1 else nullcontext():
                    return self._once(work, db)
            except _CONFLICTS:
                if tried == _TRIES:
                    raise
                time.sleep(random.random() * min(0.002 * tried, 0.05))
        raise AssertionError

    def _once(self, work: Work[T], db: PostgresConnection) -> T:
        db.raw.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
        try:
            result = work(db)
        except BaseException:
            with suppress(psycopg.Error):
                db.raw.execute("ROLLBACK", prepare=False)
            raise
        try:
            db.raw.execute("COMMIT")
        except psycopg.Error as error:
            if not db.raw.closed:
                raise
            failure = self.address.failure(error)
            raise _InDoubt(failure.code, failure.message, failure.cause) from None
        return result
