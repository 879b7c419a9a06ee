"""Opening the database. Whatever is wrong with it is reported, and nothing is repaired."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.store.connection import (
    WHEN_DAMAGED,
    SqliteConnection,
    SqliteError,
    connect,
    diagnose,
    schema_version,
    size_of,
    wal_of,
)
from treadle.store.copying import Damaged, copy_checked
from treadle.store.drafts import dated_name, discard_drafts, draft_of, publish
from treadle.store.keys import DatabaseKey
from treadle.store.migrations import MIGRATIONS

FILE_NAME = "treadle.db"


class FolderLocked(StartupError):
    pass


def lock_folder(folder: Path) -> IO[str]:
    """The lock lasts while the file is open, so a killed server leaves none behind."""
    try:
        is_new = not folder.exists()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_new:
            (folder / ".gitignore").write_text("*\n")
        lock = (folder / "treadle.lock").open("a")
    except OSError as error:
        raise StartupError(
            f"Cannot use {folder} as the data folder: {error.strerror}. Choose another with --data."
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise FolderLocked(
            f"The data folder {folder} is locked: another server is already running on it. "
            "Stop that one, or choose another folder with --data."
        ) from None
    return lock


def is_unmade(path: Path) -> bool:
    """Nothing of a store is there, so the first start makes one."""
    wal = wal_of(path)
    return not (os.path.lexists(path) or (os.path.isfile(wal) and size_of(wal)))


def require_file(path: Path) -> None:
    """Refuses what SQLite would take for a new store. Raises StartupError or OSError."""
    if is_unmade(path):
        raise StartupError(f"There is no store at {path}. Name its folder with --data.")
    if path.is_symlink() and not path.exists():
        raise StartupError(
            f"{path} is a link to {path.readlink()}, which is missing. Put that back, or run "
            "`treadle db restore`. To start with an empty store, remove the link."
        )
    if not path.exists():
        raise StartupError(
            f"{path} is missing, but its WAL is there. Put the file back, or run "
            f"`treadle db restore`. To start with an empty store, remove {wal_of(path)}."
        )
    if not size_of(path):  # SQLite would delete its WAL
        raise StartupError(f"{path} is damaged: the file is empty. {WHEN_DAMAGED}")


def undo_cut_change(path: Path, key: DatabaseKey | None) -> None:
    """A kill as the file enters or leaves WAL mode leaves a journal, which stops every reader
    until a writer has played it back. Only for whoever holds the folder's lock."""
    if size_of(path) and size_of(Path(f"{path.resolve()}-journal")):
        with suppress(SqliteError), closing(connect(path, key, read_only=False)) as connection:
            schema_version(connection)  # if this fails, so does the reader, which says why


@contextmanager
def open_for_reading(path: Path, key: DatabaseKey | None) -> Iterator[SqliteConnection]:
    """A store that exists, in a format that this version knows. Raises StartupError."""
    try:
        require_file(path)
        with closing(connect(path, key, read_only=True)) as connection:
            check_version(connection, path)
            yield connection
    except (SqliteError, OSError) as error:
        raise StartupError(f"{diagnose(path, key, error)} Nothing was changed.") from None


def open_for_writing(path: Path, key: DatabaseKey | None) -> SqliteConnection:
    """Creates the store, or brings it to the current format. Raises StartupError."""
    try:
        if is_unmade(path):
            _create(path, key)
        undo_cut_change(path, key)
        # Closing a writable connection would fold the WAL in, even after a refusal.
        with open_for_reading(path, key) as probe:
            version = schema_version(probe)
        discard_drafts(path)
        with _backed_up(path, key, version):
            connection = connect(path, key, read_only=False)
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                _migrate(connection)
            except BaseException:
                connection.close()
                raise
    except (SqliteError, OSError) as error:
        raise StartupError(f"{diagnose(path, key, error)} Nothing was changed.") from None
    return connection


def open_as_guest(path: Path, key: DatabaseKey | None) -> SqliteConnection:
    """For a small write while a server holds the folder's lock. Raises StartupError."""
    with open_for_reading(path, key) as probe:
        if schema_version(probe) != len(MIGRATIONS):
            raise StartupError(
                f"An older Treadle is running on {path}. Restart it as this version."
            )
        return connect(path, key, read_only=False)


def _create(path: Path, key: DatabaseKey | None) -> None:
    """Whole or not at all, so that an empty file is never a new store."""
    with draft_of(path) as draft:
        with closing(connect(draft, key, read_only=False)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            _migrate(connection)
        publish(draft, path, replace=False)


@contextmanager
def _backed_up(path: Path, key: DatabaseKey | None, version: int) -> Iterator[None]:
    """Around a migration, if one is due."""
    if version == len(MIGRATIONS):
        yield
        return
    backup = dated_name(path.parent, f"format-{version}")
    refusal = f"{path} needs a new format, and the backup that comes first failed"
    try:
        with draft_of(path) as draft:
            copy_checked(path, key, draft, key)
            publish(draft, backup, replace=False)
    except Damaged as sign:
        raise StartupError(f"{refusal}, as it is damaged: {sign}. {WHEN_DAMAGED}") from None
    except (SqliteError, OSError) as error:
        raise StartupError(
            f"{refusal}: {error}. It needs {size_of(path):,} free bytes in {path.parent}. "
            "Nothing was changed."
        ) from None
    try:
        yield
    except SqliteError:  # rolled back; a server that is restarted in a loop must not fill the disk
        backup.unlink()
        raise
    log.info("migrated the store", format=len(MIGRATIONS), backup=str(backup))


def check_version(connection: SqliteConnection, path: Path) -> None:
    version = schema_version(connection)
    if version > len(MIGRATIONS):
        raise StartupError(
            f"{path} was written by a newer Treadle: its format is {version}, and this one reads "
            f"up to {len(MIGRATIONS)}. Upgrade Treadle. Nothing was changed."
        )
    marks = "SELECT count(*) FROM sqlite_master WHERE name IN ('migrations', 'entries')"
    if version < 1 or connection.execute(marks).fetchall() != [(2,)]:
        raise StartupError(f"{path} is not a Treadle database. Nothing was changed.")


def _migrate(connection: SqliteConnection) -> None:
    """All steps or none. Takes the write lock even with nothing to do, to find out who holds it."""
    done = schema_version(connection)
    script = [
        f"{statements}; INSERT INTO migrations VALUES ({version}, '{name}', {time.time()});"
        f"PRAGMA user_version = {version};"
        for version, (name, statements) in enumerate(MIGRATIONS[done:], done + 1)
    ]
    connection.executescript(f"BEGIN IMMEDIATE; {' '.join(script)} COMMIT;")
