"""The passages of documents on PostgreSQL."""

from collections.abc import Collection, Hashable, Sequence, Set
from functools import partial

from treadle.core.tasks import in_daemon_thread
from treadle.store.corpus import EVERYTHING, Selection
from treadle.store.database import Database
from treadle.store.documents.holder import VERSION_SHIFT, Holder, Row, Scope, span_of
from treadle.store.documents.shared import SharedCatalogue
from treadle.store.postgres.corpus import NewRow, PostgresCorpus
from treadle.store.sql import Connection, Listed, revealed

_ROWS_A_COMMIT = 200
_GRACE_SECONDS = 30  # for which a search may still use a version that was replaced
_WASTE = f"""
SELECT version FROM document_versions WHERE index_key IS NULL UNION ALL
SELECT version FROM document_versions
WHERE index_key = ? AND dropped_at < now() - interval '{_GRACE_SECONDS} seconds' LIMIT 1000
"""


class Chunks(PostgresCorpus):
    def __init__(self, database: Database) -> None:
        super().__init__(database, "chunks")

    def _home(self, among: Selection) -> Hashable:
        return None  # spans change with every file


class PostgresHolder(Holder):
    """It searches any index, and writes that of its catalogue."""

    corpus: Chunks

    def __init__(self, corpus: Chunks, catalogue: SharedCatalogue) -> None:
        super().__init__()
        self.corpus, self._database, self._catalogue = corpus, corpus.database, catalogue

    async def take_over(self) -> None:
        """What the last writer left unfinished is waste."""
        await self._catalogue.take_over()
        self.sizes = await self._open()
        await self._remove([])

    async def new_version(self) -> int:
        query = "SELECT nextval('document_numbers')"
        return int(await self._database.read(lambda db: db.execute(query).fetchone()[0]))

    def scope(self, versions: Set[int]) -> Scope:
        """It names them all, as another replica may have written any others."""
        span = span_of(min(versions))[0], span_of(max(versions))[1]
        return Scope(span, list(versions), are_wanted=True)

    def among(self, scope: Scope) -> Selection:
        test = f"({{id}}) >> {VERSION_SHIFT} IN (SELECT unnest(?::bigint[]))"
        return Selection(self.corpus, test, [Listed(scope.listed)], scope.span)

    async def places(self, ids: Sequence[int]) -> dict[int, str]:
        query = "SELECT rowid, place FROM chunks WHERE rowid = ANY(?)"
        rows = await self._database.read(lambda db: db.execute(query, [Listed(ids)]).fetchall())
        return {row: revealed(place) for row, place in rows}

    async def count_vectors(self, scope: Scope) -> int:
        among = self.among(scope)
        test, given = among.condition.format(id="id"), (*among.span, *among.values)
        query = f"SELECT count(signs) FROM chunks_signs WHERE id BETWEEN ? AND ? AND {test}"
        return int(await self._database.read(lambda db: db.execute(query, given).fetchone()[0]))

    async def delete_waste(self) -> None:
        """Of this index, and of those that are gone."""
        key = [self._catalogue.key]
        while waste := await self._database.read(lambda db: db.execute(_WASTE, key).fetchall()):
            while waste:
                del waste[: await self._database.write(partial(_delete_some, waste))]

    async def _open(self) -> dict[int, int]:
        first, after = f"version << {VERSION_SHIFT}", f"(version + 1) << {VERSION_SHIFT}"
        size = f"SELECT count(*) FROM chunks WHERE rowid >= ({first}) AND rowid < ({after})"
        query = f"SELECT version, ({size}) FROM document_versions WHERE index_key = ?"
        key = [self._catalogue.key]
        return dict(await self._database.read(lambda db: db.execute(query, key).fetchall()))

    async def _add(self, rows: Sequence[Row]) -> None:
        for start in range(0, len(rows), _ROWS_A_COMMIT):
            some = await in_daemon_thread(partial(self._new, rows[start : start + _ROWS_A_COMMIT]))
            await self._catalogue.write(partial(self._insert, some))
        self.corpus.note(*EVERYTHING)

    def _new(self, rows: Sequence[Row]) -> list[NewRow]:
        return [
            NewRow(row, "", text, self.corpus.words_of(text), {"place": place.encode()})
            for row, text, place in rows
        ]

    def _insert(self, rows: Sequence[NewRow], db: Connection) -> None:
        versions = {(row.rowid >> VERSION_SHIFT, self._catalogue.key) for row in rows}
        query = "INSERT INTO document_versions VALUES (?, ?) ON CONFLICT DO NOTHING"
        db.executemany(query, versions)
        self.corpus.add(db, rows)

    async def _remove(self, versions: Collection[int]) -> None:
        """The store says which: a commit that seemed to fail may have named one of these."""
        query = (
            "UPDATE document_versions v SET dropped_at = now() WHERE index_key = ?1 "
            "AND dropped_at IS NULL AND NOT EXISTS "
            "(SELECT FROM documents d WHERE d.index_key = ?1 AND d.version = v.version)"
        )
        await self._catalogue.write(lambda db: db.execute(query, [self._catalogue.key]))


def _delete_some(versions: Sequence[tuple[int]], db: Connection) -> int:
    """Returns how many of the versions are gone."""
    some = "SELECT rowid AS id FROM chunks WHERE rowid BETWEEN ? AND ? LIMIT ?"
    room = _ROWS_A_COMMIT
    for done, (version,) in enumerate(versions):
        query = f"DELETE FROM chunks WHERE rowid IN ({some})"
        if not (room := room - db.execute(query, (*span_of(version), room)).rowcount):
            return done
        db.execute("DELETE FROM document_versions WHERE version = ?", (version,))
    return len(versions)
