"""Opening the database that the settings name."""

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.spec.settings import Settings
from treadle.store.database import Database
from treadle.store.finding import other_scheme, require_psycopg
from treadle.store.installed import StoreOptions, open_installed, require_offered
from treadle.store.keys import DatabaseKey, find_key
from treadle.store.opening import FILE_NAME
from treadle.store.sqlite import SqliteDatabase


def open_database(settings: Settings) -> Database:
    """Blocks while it makes or migrates it. Raises StartupError."""
    storage, path = settings.spec.storage, settings.data / FILE_NAME
    if not storage.is_postgres:
        key = find_key(storage.sqlite, settings.environ, path)
        if key is None:
            log.warning("the database is not encrypted, as storage.sqlite.encrypt is false")
        return SqliteDatabase(path, key)
    if scheme := other_scheme(settings):
        return _from_a_package(scheme, settings)
    require_psycopg()
    from treadle.store.postgres.database import PostgresDatabase
    from treadle.store.postgres.vectors import require_pgvector

    def key_for(is_new: bool) -> DatabaseKey:
        if is_new and path.exists():
            raise StartupError(
                f"The database is empty, and {path} holds a store. Move that in with "
                "`treadle db copy --to URL`, or name another folder with --data to begin anew."
            )
        key = find_key(storage.sqlite, settings.environ, path, may_make=is_new)
        assert key is not None
        return key

    database, embedding = PostgresDatabase(storage.postgres, key_for), settings.spec.embedding
    if embedding.is_on:
        if database.indexes_words:
            require_pgvector(database.address)
        else:
            log.warning(
                "embedding does not serve sessions, memories or documents, as "
                "storage.postgres.search_indexes is false; they are searched by keywords alone"
            )
    return database


def _from_a_package(scheme: str, settings: Settings) -> Database:
    storage = settings.spec.storage
    require_offered(scheme)
    if unused := storage.postgres.model_dump(exclude={"dsn"}, exclude_defaults=True, by_alias=True):
        raise StartupError(
            f"storage.postgres.{min(unused)} does not apply to {scheme}://. Drop it."
        )
    # Only the store knows whether it is new, and no key is made for one that is not.
    key = find_key(storage.sqlite, settings.environ, settings.data / FILE_NAME, may_make=False)
    assert key is not None
    return open_installed(scheme, StoreOptions(storage.postgres.dsn, key.secret))
