"""Making the schema, or bringing it up to date. Everything here blocks.

A step only adds, so a replica of an earlier version goes on working beside a later one.
"""

import time
from collections.abc import Callable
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
MIGRATIONS = tuple(
    (file.name[3:].removesuffix(".sql").replace("_", " "), file.read_text("utf-8"))
    for file in sorted((resources.files(__package__) / "schema").iterdir(), key=lambda f: f.name)
    if file.name.endswith(".sql")
)


def prepare(address: Address, key_for: KeyFor) -> Sealer:
    """All steps or none. Of replicas that start together, one migrates. Raises StartupError."""
    try:
        with connect(address, idle_in_transaction_session_timeout=60_000) as db, db.transaction():
            _check_server(db)
            db.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", [address.schema])
            done = _version(db, address)
            sealer = _unlocked(db, address, key_for(False)) if done else Sealer()
            _migrate(db, address, done)
            if not done:
                db.execute("INSERT INTO data_key VALUES ($1)", [sealer.wrapped(key_for(True))])
            return sealer
    except psycopg.errors.InsufficientPrivilege as error:
        fix = (
            f"Give the user CREATE on the schema {address.schema}, or make it the database's owner."
        )
        raise StartupError(f"Cannot use {address}: {address.said(error)}. {fix}") from None
    except psycopg.Error as error:
        raise StartupError(f"Cannot use {address}: {address.said(error)}.") from None


def _check_server(db: psycopg.Connection[Any]) -> None:
    if db.info.server_version < _OLDEST_SERVER * 10_000:
        raise StartupError(f"Treadle needs PostgreSQL {_OLDEST_SERVER} or later. Upgrade it.")
    if db.info.parameter_status("server_encoding") != "UTF8":
        raise StartupError("The database's encoding is not UTF8. Make one WITH ENCODING 'UTF8'.")
    is_unbound = "SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user"
    if db.execute(is_unbound).fetchall() == [(True,)]:
        log.warning("row-level security does not bind the database's user; use an ordinary one")


def _version(db: psycopg.Connection[Any], address: Address) -> int:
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


def _unlocked(db: psycopg.Connection[Any], address: Address, key: DatabaseKey) -> Sealer:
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
