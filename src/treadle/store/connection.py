"""Connecting to a database file, and saying why that failed."""

from pathlib import Path
from typing import TYPE_CHECKING

from treadle.store.keys import DatabaseKey
from treadle.store.sql import Connection, is_postgres

if TYPE_CHECKING:  # sqlcipher3 has the standard module's interface, and no types
    import sqlite3 as sqlite
else:
    import sqlcipher3 as sqlite

SqliteConnection = sqlite.Connection
SqliteError = sqlite.Error
BUSY_SECONDS = 5
WHEN_DAMAGED = "`treadle db verify` says more, and `treadle db restore` puts a backup in its place."
_PLAIN_HEADER = b"SQLite format 3\0"


def connect(path: Path, key: DatabaseKey | None, *, read_only: bool) -> SqliteConnection:
    """The one way to connect, so every connection has every setting. It creates no file."""
    connection = sqlite.connect(
        uri_of(path, read_only=read_only),
        uri=True,
        timeout=BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        connection.execute("PRAGMA cipher_log_level = NONE")
        if key:
            connection.execute(key.pragma)
        for setting in (
            "synchronous = FULL",
            "foreign_keys = ON",
            "secure_delete = ON",
            "temp_store = MEMORY",  # temporary files would not be encrypted
            "journal_size_limit = 67108864",
        ):
            connection.execute(f"PRAGMA {setting}")
    except BaseException:
        connection.close()
        raise
    return connection


def uri_of(path: Path, *, read_only: bool) -> str:
    return f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rw'}"


def wal_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def size_of(path: Path) -> int:
    """0 if there is no such file."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def schema_version(connection: Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def require_sound_reads(db: Connection, schema: str = "main") -> None:
    """SQLCipher hands out the damaged last page of a long value as zeros, and fails only the next
    read from disk. So this makes one."""
    if is_postgres(db):
        return
    db.execute("PRAGMA shrink_memory")
    db.execute(f"SELECT count(*) FROM {schema}.migrations").fetchall()


def is_plain(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_PLAIN_HEADER)) == _PLAIN_HEADER


def is_damage(error: Exception) -> bool:
    return "malformed" in str(error) or "not a database" in str(error)


def diagnose(path: Path, key: DatabaseKey | None, error: Exception) -> str:
    if "locked" in str(error):
        return f"{path} is locked by another program. Close that program, and try again."
    if "readonly" in str(error) and size_of(Path(f"{path.resolve()}-journal")):
        return (
            f"A change to {path} was cut short. `treadle serve` or `treadle db compact` undoes it."
        )
    if "malformed" in str(error):
        return f"{path} is damaged: {error}. {WHEN_DAMAGED}"
    if "not a database" not in str(error):
        return f"Cannot open {path}: {error}."
    if key is None:
        return f"{path} is encrypted or damaged. Remove storage.sqlite.encrypt: false."
    if is_plain(path):
        return f"{path} is not encrypted. To use it so, set storage.sqlite.encrypt: false."
    return (
        f"Wrong key: the one from {key.origin} does not open {path}, or the file is damaged. "
        "Set TREADLE_DB_KEY or TREADLE_DB_KEY_FILE to the key that it was made with."
    )
