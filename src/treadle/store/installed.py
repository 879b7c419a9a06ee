"""Stores from other packages."""

from dataclasses import dataclass, field

from treadle.core import entry_points
from treadle.core.errors import Code, StartupError, TreadleError
from treadle.core.logs import log_bug
from treadle.store.database import Database
from treadle.store.migrations import MIGRATIONS


@dataclass(frozen=True)
class StoreOptions:
    url: str = field(repr=False)
    key: str = field(repr=False)  # the database key: 64 hex digits, or a passphrase
    # SQLite's scripts, to be run in order and once each. A later release only adds to them.
    schema: tuple[str, ...] = field(default=tuple(each for _, each in MIGRATIONS), repr=False)


class StoreError(TreadleError):
    """The database failed, or refused a statement. Callers and logs get the message."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.UNAVAILABLE, message, "store_failed")


def require_offered(scheme: str) -> None:
    """Blocks. Raises StartupError."""
    if scheme not in (offered := entry_points.offered(entry_points.STORES)):
        known = ", ".join(f"{each}://" for each in ("postgresql", *sorted(offered)))
        raise StartupError(
            f"No installed package offers a store for {scheme}://. Install one, use one of "
            f"{known}, or name no database to use SQLite."
        )


def open_installed(scheme: str, options: StoreOptions) -> Database:
    """Blocks. Raises StartupError."""
    try:
        database = entry_points.load(entry_points.STORES, scheme)(options)
    except StartupError:
        raise
    except (entry_points.PluginError, StoreError) as error:
        raise StartupError(str(error)) from None
    except Exception as error:  # whose message may quote the URL or the key
        log_bug("a store did not open", error)
        raise StartupError(
            f"The store for {scheme}:// did not open ({type(error).__name__}). See the log."
        ) from None
    if not isinstance(database, Database):
        raise StartupError(f"The entry point for {scheme}:// gave no treadle.plugins.Database.")
    return database
