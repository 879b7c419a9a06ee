"""Making the schema, or bringing it up to date. Everything here blocks.

A step only adds, so a replica of an earlier version goes on working beside a later one.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any

import psycopg

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.store.keys import DatabaseKey
from treadle.store.postgres.address import Address
from treadle.store.postgres.connection import connect
from treadle.store.postgres.sealing import Sealer, unwrapped

KeyFor = Callable[[bool], DatabaseKey]  # is told whether the store is new
_OLDEST_SERVER = 14
_FIXES = (  # libpq gives no code for a failure to connect
    ("password", "Check the user and the password, with @ : / ? # % escaped in a URL."),
    ("does not exist", "Check the name, or make it with createdb or createuser."),
    ("SSL", "Set sslmode in the URL, or storage.postgres.ssl_mode, to what the database offers."),
    ("sslmode", "It takes disable, allow, prefer, require, verify-ca or verify-full."),
    ("too many", "Raise the database's limit, or lower storage.postgres.pool.max_connections."),
)
_WHEN_AWAY = "Check that PostgreSQL runs there, has room, and lets this machine in."
MIGRATIONS = tuple(
    (file.name[3:].removesuffix(".sql").replace("_", " "), file.read_text("utf-8"))
    for file in sorted((resources.files(__package__) / "schema").iterdir(), key=lambda f: f.name)
    if file.name.endswith(".sql")
)


def prepare(address: Address, key_for: KeyFor) -> Sealer:
    """All steps or none. Of replicas that start together, one migrates. Raises StartupError."""
    with (
        explained(address),
        connect(address, idle_in_transaction_session_timeout=60_000) as db,
        db.transaction(),
    ):
        lock_schema(db, address)
        if is_unbound(db):
            log.warning("row-level security does not bind the database's user; use an ordinary one")
        return bring_up(db, address, key_for)


@contextmanager
def explained(address: Address) -> Iterator[None]:
    """Turns the database's errors into StartupError."""
    try:
        yield
    except psycopg.Error as error:
        said, fix = address.said(error), ""
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            fix = (
                f" Use the user that made the store. To make one, it needs CREATE on the schema "
                f"{address.schema}, as the database's owner has."
            )
        elif isinstance(error, psycopg.OperationalError):
            fix = " " + next((fix for sign, fix in _FIXES if sign in said), _WHEN_AWAY)
        raise StartupError(f"Cannot use {address}: {said}.{fix}") from None


def lock_schema(db: psycopg.Connection[Any], address: Address) -> None:
    """Until the transaction ends, no replica starts."""
    db.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", [address.schema])


def bring_up(db: psycopg.Connection[Any], address: Address, key_for: KeyFor) -> Sealer:
    """After `lock_schema`."""
    check_server(db)
    done = format_of(db, address)
    sealer = unlocked(db, address, key_for(False)) if done else Sealer()
    _migrate(db, address, done)
    if not done:
        db.execute("INSERT INTO data_key VALUES ($1)", [sealer.wrapped(key_for(True))])
    return sealer


def check_server(db: psycopg.Connection[Any]) -> None:
    if db.info.server_version < _OLDEST_SERVER * 10_000:
        raise StartupError(f"Treadle needs PostgreSQL {_OLDEST_SERVER} or later. Upgrade it.")
    if db.info.parameter_status("server_encoding") != "UTF8":
        raise StartupError("The database's encoding is not UTF8. Make one WITH ENCODING 'UTF8'.")


def is_unbound(db: psycopg.Connection[Any]) -> bool:
    query = "SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user"
    return db.execute(query).fetchall() == [(True,)]


def format_of(db: psycopg.Connection[Any], address: Address) -> int:
    query = "SELECT tablename FROM pg_tables WHERE schemaname = $1"
    tables = {name for (name,) in db.execute(query, [address.schema])}
    if {"migrations", "data_key"} <= tables:
        return int(db.execute("SELECT max(version) FROM migrations").fetchall()[0][0])
    if tables & {"migrations", "sessions", "agents", "artifacts", "tasks"}:
        raise StartupError(
            f"{address} holds another program's tables, such as Loom's. Nothing was changed. "
            "Name another database, or set storage.postgres.schema."
        )
    return 0


def unlocked(db: psycopg.Connection[Any], address: Address, key: DatabaseKey) -> Sealer:
    if sealer := unwrapped(db.execute("SELECT wrapped FROM data_key").fetchall()[0][0], key):
        return sealer
    raise StartupError(
        f"Wrong key: the one from {key.origin} does not open {address}. Every replica needs the "
        "key that the store was made with, in TREADLE_DB_KEY or TREADLE_DB_KEY_FILE."
    )


def _migrate(db: psycopg.Connection[Any], address: Address, done: int) -> None:
    if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = $1", [address.schema]).fetchall():
        db.execute(f'CREATE SCHEMA "{address.schema}"')
    for version, (name, statements) in enumerate(MIGRATIONS[done:], done + 1):
        db.execute(statements)
        db.execute("INSERT INTO migrations VALUES ($1, $2, $3)", [version, name, time.time()])
    if 0 < done < len(MIGRATIONS):
        log.info("migrated the store", format=len(MIGRATIONS))
