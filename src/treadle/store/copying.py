"""Copying a database as it is at one moment, and checking the pages of a file."""

from contextlib import closing
from pathlib import Path

from treadle.store.connection import (
    SqliteConnection,
    SqliteError,
    connect,
    is_damage,
    require_sound_reads,
    size_of,
    uri_of,
    wal_of,
)
from treadle.store.keys import DatabaseKey

MAX_PROBLEMS = 20


class Damaged(Exception):
    """The message is the first sign of it."""


def copy_checked(
    source: Path, key: DatabaseKey | None, draft: Path, draft_key: DatabaseKey | None
) -> None:
    """Fills the empty `draft` while others go on writing. Raises Damaged or SqliteError."""
    try:
        with closing(connect(draft, draft_key, read_only=False)) as db:
            _export(db, source, key)
    except SqliteError as error:
        if is_damage(error):
            raise Damaged(str(error)) from None
        raise
    with closing(connect(draft, draft_key, read_only=True)) as db:
        if problems := damage_in(db, draft):
            raise Damaged(problems[0])


def damage_in(db: SqliteConnection, path: Path) -> list[str]:
    """Of pages, tables and indexes, the full-text ones too. Leaves a read transaction open."""
    try:
        db.execute("BEGIN")
        db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        # The cipher's check reads the file behind SQLite's back, so it holds only with no WAL.
        # The other one authenticates each page that is in use, wherever it is.
        is_whole = not size_of(wal_of(path)) and db.execute("PRAGMA cipher_salt").fetchall()
        if is_whole and (pages := db.execute("PRAGMA cipher_integrity_check").fetchall()):
            return [line for (line,) in pages[:MAX_PROBLEMS]]
        found = db.execute(f"PRAGMA integrity_check({MAX_PROBLEMS})").fetchall()
        if found == [("ok",)]:
            require_sound_reads(db)
            return []
    except SqliteError as error:
        if not is_damage(error):
            raise
        return [str(error)]
    return [line for (text,) in found for line in text.splitlines() if not line.startswith("***")]


def _export(db: SqliteConnection, source: Path, key: DatabaseKey | None) -> None:
    """Row by row, unlike SQLite's backup: that drops free pages, and works between any keys."""
    for setting in ("journal_mode = OFF", "synchronous = OFF", "foreign_keys = OFF"):
        db.execute(f"PRAGMA {setting}")  # a draft is synced when it is published
    attach = "ATTACH ? AS source KEY ?"
    db.execute(attach, (uri_of(source, read_only=True), key.value if key else ""))
    db.execute("BEGIN")
    (version,) = db.execute("PRAGMA source.user_version").fetchone()
    db.execute("SELECT sqlcipher_export('main', 'source')").fetchall()
    db.execute(f"PRAGMA main.user_version = {version}")
    require_sound_reads(db, "source")
    db.execute("COMMIT")
