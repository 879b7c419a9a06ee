"""Looking at a database that may be in use, without making or changing any file. It blocks."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.core.errors import StartupError
from treadle.store.connection import SqliteConnection, SqliteError, diagnose, wal_of
from treadle.store.keys import DatabaseKey
from treadle.store.opening import check_version, require_file

if TYPE_CHECKING:
    import sqlite3 as sqlite
else:
    import sqlcipher3 as sqlite

_STEPS_BETWEEN_LOOKS = 1_000


class Untouched:
    """One snapshot. `open_for_reading` leaves -wal and -shm files behind, but is never outdated."""

    def __init__(self, path: Path, key_pragma: str = "") -> None:
        """Raises SqliteError or OSError."""
        self._path = path.resolve()
        self._wal, index = wal_of(path), Path(f"{self._path}-shm")
        has_wal = self._wal.exists() and self._wal.stat().st_size > 0
        self._holds_lock, self._stamp = self._wal.exists() and index.exists(), self._stamp_now()
        how = (
            "readonly_shm=1" if self._holds_lock else "vfs=unix-none" if has_wal else "immutable=1"
        )
        self.db: SqliteConnection = sqlite.connect(
            f"{self._path.as_uri()}?mode=ro&{how}", uri=True, isolation_level=None
        )
        try:
            self.db.execute("PRAGMA cipher_log_level = NONE")
            self.db.execute(key_pragma)
            if not self._holds_lock:  # which keeps the WAL's index in memory
                self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self.db.execute("PRAGMA temp_store = MEMORY")
            self.db.execute("BEGIN")
            self.db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        except BaseException:
            self.db.close()
            raise

    @property
    def is_outdated(self) -> bool:
        """Its owner was not running at first, and has since written under the snapshot."""
        return not self._holds_lock and self._stamp_now() != self._stamp

    def damage(self, seconds: float) -> str | None:
        """The first fault that SQLite's quick check finds, or None if it runs out of time."""
        deadline = time.monotonic() + seconds
        self.db.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_LOOKS)
        try:
            (verdict,) = self.db.execute("PRAGMA quick_check(1)").fetchone()
        except SqliteError as error:
            verdict = str(error)
        finally:
            self.db.set_progress_handler(None, 0)
        if verdict == "ok":
            return ""
        return None if time.monotonic() > deadline or self.is_outdated else str(verdict)

    def close(self) -> None:
        self.db.close()

    def _stamp_now(self) -> list[tuple[int, int]]:
        stamps = []
        for file in (self._path, self._wal):
            with suppress(FileNotFoundError):
                stamps.append(((status := file.stat()).st_size, status.st_mtime_ns))
        return stamps


def look_at_store(path: Path, key: DatabaseKey | None) -> Untouched:
    """Raises the StartupError that a server would."""
    try:
        require_file(path)
        store = Untouched(path, key.pragma if key else "")
    except (SqliteError, OSError) as error:
        raise StartupError(diagnose(path, key, error)) from None
    try:
        check_version(store.db, path)
    except BaseException:
        store.close()
        raise
    return store


def is_locked(folder: Path) -> bool:
    try:
        with (folder / "treadle.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
