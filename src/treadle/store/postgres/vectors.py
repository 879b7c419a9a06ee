"""A corpus's vectors on PostgreSQL. Everything here blocks."""

from array import array
from collections.abc import Mapping

import psycopg

from treadle.core.errors import Code, StartupError, TreadleError
from treadle.store.corpus import NEAREST_BY_SIGNS, Selection, Vector
from treadle.store.postgres.address import Address
from treadle.store.postgres.connection import connect
from treadle.store.sql import Connection, Listed

_ROWS_A_COMMIT = 500
_HOME = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"
_FIX = (
    "Install pgvector on the database's host and have a superuser run CREATE EXTENSION vector, "
    "or set embedding.enabled: false."
)


def require_pgvector(address: Address) -> None:
    """Raises StartupError."""
    try:
        with connect(address) as db, db.transaction():
            db.execute("SELECT pg_advisory_xact_lock(hashtextextended('pgvector', 0))")
            db.execute("CREATE EXTENSION IF NOT EXISTS vector")
            db.execute(f"SELECT '[1]'::{db.execute(_HOME).fetchall()[0][0]}.vector")
    except psycopg.Error as error:
        raise StartupError(
            f"embedding needs pgvector in {address}: {address.said(error)}. {_FIX}"
        ) from None


def put(db: Connection, table: str, vectors: Mapping[int, Vector]) -> None:
    """Unless a row was erased or got one meanwhile."""
    query = (
        f"WITH signed AS (UPDATE {table}_signs SET signs = ?::varbit "
        "WHERE id = ? AND signs IS NULL RETURNING id, owner) "
        f"INSERT INTO {table}_vectors SELECT id, owner, ?::real[] FROM signed"
    )
    db.executemany(query, [(_signs(each), row, _numbers(each)) for row, each in vectors.items()])


def drop_some(db: Connection, table: str) -> bool:
    """False if there was none."""
    some = f"SELECT id FROM {table}_vectors LIMIT {_ROWS_A_COMMIT}"
    query = (
        f"WITH dropped AS (DELETE FROM {table}_vectors WHERE id IN ({some}) RETURNING id) "
        f"UPDATE {table}_signs SET signs = NULL WHERE id IN (SELECT id FROM dropped)"
    )
    return db.execute(query).rowcount > 0


def nearest(
    db: Connection, among: Selection, vector: Vector, limit: int
) -> list[tuple[int, float]]:
    if not (found := db.execute(_HOME).fetchall()):
        raise TreadleError(Code.FAILED_PRECONDITION, f"pgvector was removed. {_FIX}")
    home, table, signs = found[0][0], among.corpus.table, _signs(vector)
    near = (
        f"SELECT id FROM {table}_signs WHERE id BETWEEN ? AND ? "
        f"AND ({among.condition.format(id=f'{table}_signs.id')}) AND length(signs) = ? "
        "ORDER BY bit_count(signs # (SELECT ?::varbit)) LIMIT ?"
    )
    query = (  # both have length 1, so this is the cosine
        f"SELECT id, {home}.inner_product(vector::{home}.vector, (SELECT ?::real[]::{home}.vector))"
        f" FROM {table}_vectors WHERE id = ANY(ARRAY({near})) ORDER BY 2 DESC, id LIMIT ?"
    )
    chosen = *among.span, *among.values, len(signs), signs, max(NEAREST_BY_SIGNS, limit)
    return db.execute(query, (_numbers(vector), *chosen, limit)).fetchall()


def _signs(vector: Vector) -> str:
    return "".join("01"[number > 0] for number in array("f", vector))


def _numbers(vector: Vector) -> Listed:
    return Listed(f"{number:.9g}" for number in array("f", vector))
