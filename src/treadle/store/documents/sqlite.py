"""Passages in the server's own encrypted store."""

from collections.abc import Sequence
from functools import partial

from treadle.store.corpus import as_json
from treadle.store.database import Database
from treadle.store.documents.corpus import DocumentCorpus, DocumentSelection
from treadle.store.documents.holder import VERSION_SHIFT, Holder, Row, Scope, span_of
from treadle.store.sql import Connection

_ROWS_A_COMMIT = 100  # turns wait for the same writer
_LISTED = "(SELECT value FROM json_each(?))"


class SqliteHolder(Holder):
    corpus: DocumentCorpus

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._database, self.corpus = database, DocumentCorpus(database)

    def among(self, scope: Scope) -> DocumentSelection:
        if not scope.listed:
            return DocumentSelection(self.corpus, span=scope.span)
        test = f"({{id}} >> {VERSION_SHIFT}) {'IN' if scope.are_wanted else 'NOT IN'} {_LISTED}"
        return DocumentSelection(self.corpus, test, [as_json(scope.listed)], scope.span)

    async def places(self, ids: Sequence[int]) -> dict[int, str]:
        query, listed = f"SELECT rowid, place FROM chunks WHERE rowid IN {_LISTED}", as_json(ids)
        return dict(await self._database.read(lambda db: db.execute(query, [listed]).fetchall()))

    async def count_vectors(self, scope: Scope) -> int:
        among = self.among(scope)
        test, given = among.condition.format(id="id"), (*among.span, *among.values)
        query = f"SELECT count(*) FROM chunks_signs WHERE id BETWEEN ? AND ? AND {test}"
        return int(await self._database.read(lambda db: db.execute(query, given).fetchall()[0][0]))

    async def _open(self) -> dict[int, int]:
        query = f"SELECT id >> {VERSION_SHIFT}, count(*) FROM chunks_docsize GROUP BY 1"
        return dict(await self._database.read(lambda db: db.execute(query).fetchall()))

    async def _add(self, rows: Sequence[Row]) -> None:
        for start in range(0, len(rows), _ROWS_A_COMMIT):
            await self._database.write(partial(_insert, rows[start : start + _ROWS_A_COMMIT]))
        self.corpus.note(min(row.id for row in rows), max(row.id for row in rows))

    async def _remove(self, versions: Sequence[int]) -> None:
        done = 0
        while done < len(versions):
            some = versions[done : done + _ROWS_A_COMMIT]
            done += await self._database.write(partial(_delete_some, some))
        await self.corpus.forget(list(map(span_of, versions)))


def _insert(rows: Sequence[Row], db: Connection) -> None:
    db.executemany("INSERT INTO chunks (rowid, text, place) VALUES (?, ?, ?)", rows)


def _delete_some(versions: Sequence[int], db: Connection) -> int:
    """Returns how many of the versions are gone."""
    query, room = "SELECT id FROM chunks_docsize WHERE id BETWEEN ? AND ? LIMIT ?", _ROWS_A_COMMIT
    for done, version in enumerate(versions):
        ids = db.execute(query, (*span_of(version), room)).fetchall()
        db.executemany("DELETE FROM chunks WHERE rowid = ?", ids)
        db.executemany("DELETE FROM chunks_signs WHERE id = ?", ids)
        if not (room := room - len(ids)):
            return done
    return len(versions)
