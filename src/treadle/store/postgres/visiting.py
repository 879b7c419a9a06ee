"""A command's own connection to the store, beside any servers. Everything here blocks."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from treadle.core.errors import StartupError
from treadle.spec.settings import Settings
from treadle.store.finding import no_store
from treadle.store.keys import DatabaseKey, find_key
from treadle.store.opening import FILE_NAME
from treadle.store.postgres.address import Address, address_of
from treadle.store.postgres.connection import PostgresConnection
from treadle.store.postgres.migrating import MIGRATIONS, explained, format_of, unlocked
from treadle.store.postgres.sealing import Sealer


@contextmanager
def transaction(address: Address) -> Iterator[PostgresConnection]:
    """For all users, with no time limit, and with no data key yet. Raises StartupError."""
    with explained(address):
        db = PostgresConnection(address, Sealer())
        with closing(db.raw):  # which rolls back, also in the middle of a statement
            db.act_for(None)
            db.raw.execute("SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0")
            db.raw.execute("BEGIN")
            yield db
            db.raw.execute("COMMIT")


def stored_format(settings: Settings) -> int:
    """0 if there is no store. Raises StartupError."""
    address = address_of(settings.spec.storage.postgres)
    with transaction(address) as db:
        return format_of(db.raw, address)


def try_key(settings: Settings) -> None:
    """On a store that exists. Raises StartupError."""
    address = address_of(settings.spec.storage.postgres)
    with transaction(address) as db:
        unlocked(db.raw, address, key_of(settings))


def key_of(settings: Settings) -> DatabaseKey:
    """It makes none. Raises StartupError."""
    path = settings.data / FILE_NAME
    key = find_key(settings.spec.storage.sqlite, settings.environ, path, may_make=False)
    assert key is not None
    return key


@contextmanager
def snapshot(settings: Settings) -> Iterator[PostgresConnection]:
    """Of a store that exists. It migrates nothing, and cannot write. Raises StartupError."""
    address = address_of(settings.spec.storage.postgres)
    with transaction(address) as db:
        db.raw.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if not (version := format_of(db.raw, address)):
            raise no_store(settings)
        db.sealer = unlocked(db.raw, address, key_of(settings))
        if version < len(MIGRATIONS):
            raise StartupError(
                f"{address} has the format of an earlier Treadle. Start a server of this version "
                "once, which migrates it."
            )
        yield db


def rewrap(settings: Settings, new_key: DatabaseKey) -> None:
    """Puts the data key of a store that exists under another key. Raises StartupError."""
    address = address_of(settings.spec.storage.postgres)
    with transaction(address) as db:
        db.raw.execute("SELECT FROM data_key FOR UPDATE")  # of two at once, one has the wrong key
        sealer = unlocked(db.raw, address, key_of(settings))
        db.raw.execute("UPDATE data_key SET wrapped = $1", [sealer.wrapped(new_key)])
