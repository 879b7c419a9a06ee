"""`treadle db stats` and `verify` on PostgreSQL. It blocks, and raises StartupError."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from treadle.core.errors import TreadleError
from treadle.spec.settings import Settings
from treadle.store.copying import MAX_PROBLEMS
from treadle.store.migrations import MIGRATIONS
from treadle.store.postgres.address import address_of
from treadle.store.postgres.catalogue import streamed, tables_in
from treadle.store.postgres.census import live_replicas, size_in_bytes
from treadle.store.postgres.visiting import key_of, snapshot
from treadle.store.sql import Connection
from treadle.store.stats import Stats, counts_in
from treadle.store.verifying import Findings, check_contents


def stats_of(settings: Settings) -> Stats:
    with snapshot(settings) as db:
        counts, oldest = counts_in(db, len(MIGRATIONS))
        counts["replicas"], size = live_replicas(db), size_in_bytes(db)
        (version,) = db.execute("SELECT max(version) FROM migrations").fetchone()
    location = str(address_of(settings.spec.storage.postgres))
    return Stats(location, version, key_of(settings).origin, size, 0, 0, counts, oldest, [])


def verify(settings: Settings) -> Findings:
    with snapshot(settings) as db:
        damage = list(islice(_damage_in(db), MAX_PROBLEMS))
        return Findings(damage) if damage else check_contents(db)


def _damage_in(db: Connection) -> Iterator[str]:
    """Reading an encrypted value authenticates it."""
    for table, columns in tables_in(db).items():
        for name in (name for name, column in columns.items() if column.type == "bytea"):
            try:
                deque(streamed(db, f"SELECT {name} FROM {table}"), 0)
            except TreadleError:
                yield f"A value of {table}.{name} does not decrypt."
