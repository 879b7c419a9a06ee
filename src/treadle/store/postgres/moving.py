"""Copying a SQLite store to PostgreSQL. It blocks, and raises StartupError.

The schema, the rows and their check are one transaction, so the target has all of it or nothing.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle.core.entries import Entry
from treadle.core.errors import StartupError, TreadleError
from treadle.store.connection import SqliteError, diagnose, require_sound_reads, schema_version
from treadle.store.keys import DatabaseKey
from treadle.store.migrations import MIGRATIONS
from treadle.store.postgres.address import Address
from treadle.store.postgres.catalogue import streamed
from treadle.store.postgres.connection import PostgresConnection
from treadle.store.postgres.migrating import bring_up, format_of, lock_schema
from treadle.store.postgres.moving_plan import Table, plan
from treadle.store.postgres.visiting import transaction
from treadle.store.rows import WHOLE, read_page
from treadle.store.sql import Connection, Secret
from treadle.store.untouched import look_at_store

Progress = Callable[[str, int, int], None]  # what it does, the rows so far, and all of them
Compile = Callable[[Iterable[Entry]], bytes]  # a journal's context
_BATCH_ROWS, _BATCH_BYTES = 1_000, 4 * 2**20
_SESSIONS_COMPILED = 20


class Moved(NamedTuple):
    rows: dict[str, int]  # of each table
    compiled: int  # sessions whose contexts were compared


@dataclass
class _Tally:
    """Of rows in any order, as encrypted keys sort differently."""

    rows: int = 0
    digest: int = 0
    largest: int = 1

    def add(self, row: Sequence[Any]) -> int:
        """Returns its size."""
        hashed, size = hashlib.sha256(), 0
        for value in row:
            value = value + 0.0 if isinstance(value, float) else value  # which makes -0 a 0
            data = b"b" + value if isinstance(value, bytes) else repr(value).encode()
            hashed.update(b"%d:" % len(data))
            hashed.update(data)
            size += len(data)
        self.rows, self.largest = self.rows + 1, max(self.largest, size)
        self.digest += int.from_bytes(hashed.digest())
        return size


def move(
    path: Path, key: DatabaseKey, address: Address, compile_context: Compile, progress: Progress
) -> Moved:
    """Inside `without_server`. The source is only read, and the target gets its key."""
    with closing(look_at_store(path, key)) as store, transaction(address) as target:
        if schema_version(store.db) < len(MIGRATIONS):
            raise StartupError(
                f"{path} has the format of an earlier Treadle. Start a server of this version on "
                "it once, which migrates it."
            )
        _make_store(target, address, key)
        try:
            rows = _copy_tables(store.db, target, progress)
            compiled = _compare_contexts(store.db, target, compile_context)
            require_sound_reads(store.db)
        except (SqliteError, TreadleError) as error:
            why = error.message if isinstance(error, TreadleError) else diagnose(path, key, error)
            raise StartupError(f"{why} Nothing was copied.") from None
        if store.is_outdated:
            raise StartupError(f"Another program has written to {path}. Nothing was copied.")
        return Moved(rows, compiled)


def _make_store(target: PostgresConnection, address: Address, key: DatabaseKey) -> None:
    lock_schema(target.raw, address)
    if format_of(target.raw, address):
        raise StartupError(
            f"{address} is not empty: it holds a store. Nothing was changed. Name another "
            "database, or set storage.postgres.schema."
        )
    target.sealer = bring_up(target.raw, address, lambda is_new: key)


def _copy_tables(source: Connection, target: Connection, progress: Progress) -> dict[str, int]:
    tables, written = plan(source, target), {}
    total = sum(source.execute(f"SELECT count(*) FROM {t.rows}").fetchone()[0] for t in tables)
    done = 0
    for table in tables:
        written[table.name] = tally = _Tally()
        for _ in _write(source, target, table, tally):
            progress("Copying", done + tally.rows, total)
        done += tally.rows
    done = 0
    for table in tables:
        wanted, read = written[table.name], _Tally()
        at_once = min(max(_BATCH_BYTES // wanted.largest, 1), _BATCH_ROWS)
        query = f"SELECT {', '.join(table.types)} FROM {table.name}"
        for row in streamed(target, query, rows=at_once):
            read.add(row)
            progress("Verifying", done := done + 1, total)
        if (read.rows, read.digest) != (wanted.rows, wanted.digest):
            raise _mismatch(f"The table {table.name}")
    return {name: tally.rows for name, tally in written.items()}


def _write(source: Connection, target: Connection, table: Table, tally: _Tally) -> Iterator[None]:
    """Yields after each batch."""
    marks = ", ".join("?" * len(table.types))
    insert = f"INSERT INTO {table.name} ({', '.join(table.types)}) VALUES ({marks})"
    for constraint in table.self_references:
        target.execute(f"ALTER TABLE {table.name} DROP CONSTRAINT {constraint}")
    batch, size = [], 0
    for row in source.execute(f"SELECT {', '.join(table.expressions)} FROM {table.rows}"):
        batch.append(values := list(map(_sendable, row, table.types.values())))
        size += tally.add(values)
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            target.executemany(insert, batch)
            batch, size = [], 0
            yield
    target.executemany(insert, batch)
    for constraint, text in table.self_references.items():
        target.execute(f"ALTER TABLE {table.name} ADD CONSTRAINT {constraint} {text}")
    if table.identity:
        _continue_numbers(source, target, table)
    target.execute(f"ANALYZE {table.name}")
    yield


def _sendable(value: Any, kind: str) -> Any:
    if kind == "bytea" and isinstance(value, str):
        return Secret(value)
    return bool(value) if kind == "boolean" and value is not None else value


def _continue_numbers(source: Connection, target: Connection, table: Table) -> None:
    """Past those of rows that were deleted too, as something may still name them."""
    (last,) = source.execute(
        f"SELECT max(last) FROM (SELECT max({table.identity}) AS last FROM {table.name} "
        "UNION ALL SELECT seq FROM sqlite_sequence WHERE name = ?)",
        [table.name],
    ).fetchone()
    if last:
        query = "SELECT setval(pg_get_serial_sequence(?, ?), ?)"
        target.execute(query, (table.name, table.identity, last))


def _compare_contexts(source: Connection, target: Connection, compile_context: Compile) -> int:
    """Of the latest sessions, read as a server reads them."""
    sessions = source.execute(
        f"SELECT number, id, restore_from, last_seq FROM sessions WHERE {WHOLE} "
        f"ORDER BY updated_at DESC LIMIT {_SESSIONS_COMPILED}"
    ).fetchall()
    for number, name, first, last in sessions:
        before, after = (
            compile_context(_entries(db, number, first, last)) for db in (source, target)
        )
        if before != after:
            raise _mismatch(f'The context of the session "{name}"')
    return len(sessions)


def _entries(db: Connection, session: int, first: int, last: int) -> Iterator[Entry]:
    while entries := read_page(db, session, first, last, messages=False):
        yield from entries
        first = entries[-1].seq + 1


def _mismatch(what: str) -> StartupError:
    return StartupError(
        f"{what} did not read back as it was written, so nothing was copied. "
        "If `treadle db verify` finds no fault in the source, report this."
    )
