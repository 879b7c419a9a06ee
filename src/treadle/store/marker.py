"""The note that a data folder's store is in a database elsewhere.

Without it, a command that is not told of the database would make a SQLite store there, or use the
one that was left behind.
"""

import os
from contextlib import suppress
from pathlib import Path

from treadle.core.errors import StartupError
from treadle.spec.settings import Settings

_NAME = "store-is-elsewhere"


def mark(folder: Path, location: str) -> None:
    """Blocks. Raises StartupError."""
    try:
        (folder / _NAME).write_text(f"{location}\n", errors="replace")
    except OSError as error:
        raise StartupError(f"Cannot write in {folder}: {error.strerror}.") from None


def is_marked(folder: Path) -> bool:
    return os.path.exists(folder / _NAME)


def require_named_store(settings: Settings) -> None:
    """Blocks. Raises StartupError."""
    if settings.spec.storage.is_postgres or not is_marked(settings.data):
        return
    file, location = settings.data / _NAME, ""
    with suppress(OSError):
        location = file.read_text(errors="replace").strip()
    raise StartupError(
        f"The store of {settings.data} is in {location or 'a database'}. Name it with --database, "
        f"TREADLE_DATABASE or storage.postgres. To use SQLite there, delete {file}."
    )
