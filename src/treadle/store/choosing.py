"""Opening the database that the settings name."""

from treadle.core.logs import log
from treadle.spec.settings import Settings
from treadle.store.database import Database
from treadle.store.finding import require_psycopg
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
    require_psycopg()
    from treadle.store.postgres.database import PostgresDatabase
    from treadle.store.postgres.vectors import require_pgvector

    def key_for(is_new: bool) -> DatabaseKey:
        key = find_key(storage.sqlite, settings.environ, path, may_make=is_new)
        assert key is not None
        return key

    database, embedding = PostgresDatabase(storage.postgres, key_for), settings.spec.embedding
    if embedding.provider and embedding.enabled:
        if database.indexes_words:
            require_pgvector(database.address)
        else:
            log.warning(
                "embedding does not serve sessions, memories or documents, as "
                "storage.postgres.search_indexes is false; they are searched by keywords alone"
            )
    return database
