"""What PostgreSQL can tell of the store as a whole."""

from treadle.store.sql import Connection

_SIZE = """
    SELECT coalesce(sum(pg_total_relation_size(oid)), 0) FROM pg_class
    WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r'
"""
# A bigint key is shown in two halves, of which the first is the same for all of a schema's.
LIVE_REPLICAS = """
    FROM pg_locks
    WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND granted AND objsubid = 1
        AND classid::bigint = replica_lock(0) >> 32
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


def size_in_bytes(db: Connection) -> int:
    return int(db.execute(_SIZE).fetchone()[0])


def live_replicas(db: Connection) -> int:
    return int(db.execute(f"SELECT count(*) {LIVE_REPLICAS}").fetchone()[0])
