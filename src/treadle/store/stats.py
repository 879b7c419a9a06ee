"""What a store holds, in figures."""

from dataclasses import dataclass
from pathlib import Path

from treadle.store.connection import schema_version, size_of, wal_of
from treadle.store.keys import DatabaseKey
from treadle.store.opening import open_for_reading
from treadle.store.rows import DELETED, WHOLE
from treadle.store.sql import Connection

# What is counted, from which format on, and how.
_COUNTS = (
    ("agents", 1, "count(*) FROM agents WHERE NOT retired"),
    ("sessions", 1, "count(*) FROM sessions WHERE {live}"),
    ("deleted_sessions", 3, f"count(*) FROM sessions WHERE {DELETED}"),
    ("sessions_being_purged_or_forked", 3, f"count(*) FROM sessions WHERE NOT {WHOLE}"),
    ("users", 1, "count(DISTINCT owner) FROM sessions WHERE {live}"),
    ("messages", 1, "sum(messages) FROM sessions WHERE {live}"),
    ("entries", 1, "sum(last_seq) FROM sessions WHERE {live}"),
    ("open_turns", 1, "count(*) FROM turns WHERE outcome IS NULL"),
    ("artifacts", 4, "count(id) FROM artifacts"),
    ("artifact_bytes", 4, "sum(size) FROM artifacts"),
)


@dataclass(frozen=True)
class Stats:
    path: str
    format: int
    key: str  # where it comes from; empty for plain text
    file_bytes: int
    wal_bytes: int
    free_bytes: int  # within the file
    counts: dict[str, int]
    oldest_change: float  # of the session that has been idle the longest
    copies: list[str]  # that migrations and restores left beside it


def stats_of(path: Path, key: DatabaseKey | None) -> Stats:
    """Raises StartupError."""
    with open_for_reading(path, key) as db:
        db.execute("BEGIN")
        version = schema_version(db)
        counts, oldest = counts_in(db, version)
        free = int(_value(db, "PRAGMA freelist_count") * _value(db, "PRAGMA page_size"))
    sizes, origin = (size_of(path), size_of(wal_of(path)), free), key.origin if key else ""
    return Stats(str(path), version, origin, *sizes, counts, oldest, copies_beside(path))


def counts_in(db: Connection, version: int) -> tuple[dict[str, int], float]:
    """And the oldest change. `version` is SQLite's format."""
    live = "deleted_at IS NULL" if version >= 3 else "TRUE"
    counts = {
        name: int(_value(db, f"SELECT {query.format(live=live)}")) if version >= since else 0
        for name, since, query in _COUNTS
    }
    return counts, _value(db, f"SELECT min(updated_at) FROM sessions WHERE {live}")


def copies_beside(path: Path) -> list[str]:
    found = (*path.parent.glob("format-*.db"), *path.parent.glob("replaced-*.db"))
    return sorted(copy.name for copy in found)


def _value(db: Connection, query: str) -> float:
    return float(db.execute(query).fetchone()[0] or 0)
