"""Whether the store that the settings name is there. It blocks, and raises StartupError."""

import re
from importlib.util import find_spec

from treadle.core.errors import StartupError
from treadle.spec.settings import Settings
from treadle.store.opening import FILE_NAME, is_unmade

_OTHER_SCHEME = re.compile(r"(?!postgres(?:ql)?:)([a-z][a-z0-9+.-]{0,39})://")


def other_scheme(settings: Settings) -> str:
    """That of a store from another package, or empty."""
    storage = settings.spec.storage
    found = storage.is_postgres and _OTHER_SCHEME.match(storage.postgres.dsn)
    return found[1] if found else ""


def is_in_postgres(settings: Settings) -> bool:
    return settings.spec.storage.is_postgres and not other_scheme(settings)


def require_psycopg() -> None:
    """Before anything of store/postgres is imported."""
    if not find_spec("psycopg"):
        raise StartupError(
            "PostgreSQL needs an extra. In Treadle's folder: pip install '.[postgres]'"
        )


def location_of(settings: Settings) -> str:
    if not settings.spec.storage.is_postgres:
        return str(settings.data / FILE_NAME)
    require_psycopg()
    from treadle.store.postgres.address import address_of

    return str(address_of(settings.spec.storage.postgres))


def has_store(settings: Settings) -> bool:
    if not settings.spec.storage.is_postgres:
        return not is_unmade(settings.data / FILE_NAME)
    if scheme := other_scheme(settings):
        raise StartupError(
            f"This opens only SQLite and postgresql://, not {scheme}://. Use that store's own "
            "programs, or a command that calls the server."
        )
    require_psycopg()
    from treadle.store.postgres.visiting import stored_format

    return stored_format(settings) > 0


def no_store(settings: Settings) -> StartupError:
    fix = "Name it with --dir or --data."
    if settings.spec.storage.is_postgres:
        fix = "Check the database's name and storage.postgres.schema."
    return StartupError(f"There is no store at {location_of(settings)}. {fix}")
