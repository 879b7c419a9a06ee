"""Making the store agree with `search_indexes`, whatever it was before.

During a rolling change replicas disagree. Those that use the indexes say so in `index_users`, and
the others remove nothing while one of them lives.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.core.tasks import all_of
from treadle.store.database import Database
from treadle.store.postgres import vectors
from treadle.store.postgres.artifact_search import index_artifacts
from treadle.store.postgres.corpus import index_words
from treadle.store.postgres.session_indexer import SessionIndexer
from treadle.store.sql import Connection

_LASTING = ("memory_texts", "chunks")  # corpora whose texts stay when the indexes go
_DERIVED = ("indexed_sessions", "passages", "artifact_terms")
_REMAINS = " UNION ALL ".join(
    [
        *(f"(SELECT 1 FROM {table} LIMIT 1)" for table in _DERIVED),
        *(f"(SELECT 1 FROM {table}_vectors LIMIT 1)" for table in _LASTING),
        *(f"(SELECT 1 FROM {t} WHERE words IS NOT NULL ORDER BY rowid LIMIT 1)" for t in _LASTING),
    ]
)
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5, 300
_REST = 50  # times as long as a look took
_ROWS_A_COMMIT = 500


async def keep(database: Database, sessions: SessionIndexer) -> None:
    """Runs until cancelled."""

    async def fill() -> None:
        await sessions.catch_up()
        await index_artifacts(database)
        for table in _LASTING:
            await index_words(database, table)

    if database.indexes_words:
        filling = database.fleet.alone("filling the indexes", partial(_regularly, fill))
        await all_of([filling, _regularly(partial(claim, database))])
    else:
        await _regularly(partial(_remove, database))


async def claim(database: Database) -> None:
    number, query = [database.fleet.number], "SELECT 1 FROM index_users WHERE replica = ?"

    def write(db: Connection) -> None:
        db.execute("DELETE FROM index_users WHERE NOT is_alive(replica)")
        db.execute("INSERT INTO index_users VALUES (?) ON CONFLICT DO NOTHING", number)

    if not await database.read(lambda db: db.execute(query, number).fetchall()):
        await database.write(write)


async def _regularly(chore: Callable[[], Awaitable[None]]) -> None:
    problem = ""
    while True:
        began = time.monotonic()
        try:
            await chore()
            problem = ""
        except TreadleError as error:
            if error.loggable != problem:
                log.error("cannot update the search indexes; will try again", why=error.loggable)
            problem = error.loggable
        rest = min((time.monotonic() - began) * _REST, _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(_PAUSE_SECONDS if problem else max(rest, _PAUSE_SECONDS))


async def _remove(database: Database) -> None:
    if await database.read(_may_remove):
        while await database.write(_remove_some):
            pass
        log.info("removed search indexes, as storage.postgres.search_indexes is false")


def _may_remove(db: Connection) -> bool:
    is_used = "SELECT 1 FROM index_users WHERE is_alive(replica)"
    return bool(db.execute(_REMAINS).fetchall()) and not db.execute(is_used).fetchall()


def _remove_some(db: Connection) -> bool:
    if not _may_remove(db):
        return False
    for table in _LASTING:
        some = f"SELECT rowid AS id FROM {table} WHERE words IS NOT NULL LIMIT {_ROWS_A_COMMIT}"
        query = f"UPDATE {table} SET words = NULL, size = 0 WHERE rowid IN ({some})"
        if db.execute(query).rowcount or vectors.drop_some(db, table):
            return True
    db.execute("SET LOCAL lock_timeout = '1s'")  # behind a backup, it would hold up purges
    db.execute(f"TRUNCATE {', '.join(_DERIVED)} CASCADE")
    return True
