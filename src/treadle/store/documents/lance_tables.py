"""Two LanceDB tables: passages, and one model's vectors. Everything here blocks.

They are apart so that both are only appended to: LanceDB would rewrite a row to add its vector.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import lancedb
import pyarrow as pa
from lancedb.index import FTS, BTree, IvfSq
from lancedb.query import BooleanQuery, Occur, PhraseQuery

from treadle.store.corpus import Vector
from treadle.store.documents.holder import VERSION_SHIFT, Row, Scope

_EXACT_UP_TO = 20_000  # vectors; more get an approximate index
_PROBES, _REFINE = 40, 4
_KEPT_FOR_READERS = timedelta(minutes=1)
_KEYS = [("id", pa.int64()), ("version", pa.int64())]
_PASSAGES = pa.schema([*_KEYS, ("text", pa.string()), ("place", pa.string())])


class LanceTables:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._db: Any = lancedb.connect(folder)
        self._passages = self._db.create_table("passages", schema=_PASSAGES, exist_ok=True)
        self._vectors: Any = None
        self._vectors_name = ""
        if not _has_index(self._passages, "text"):
            words = FTS(with_position=True, stem=True, remove_stop_words=False)
            self._passages.create_index("text", config=words)

    def sizes(self) -> dict[int, int]:
        return dict(Counter(_column(self._passages, "version")))

    def adopt(self, model: str) -> list[int]:
        """Drops other models' vectors. Returns the passages that have none."""
        self._vectors_name = f"vectors_{hashlib.sha256(model.encode()).hexdigest()[:16]}"
        for name in self._vector_tables():
            if name == self._vectors_name:
                self._vectors = self._db.open_table(name)
            else:
                self._db.drop_table(name)
        embedded = set(_column(self._vectors, "id")) if self._vectors is not None else ()
        return [row for row in _column(self._passages, "id") if row not in embedded]

    def add(self, rows: Sequence[Row]) -> None:
        ids, texts, places = map(list, zip(*rows, strict=True))
        self._passages.add(pa.table([ids, _versions(ids), texts, places], schema=_PASSAGES))

    def add_vectors(self, ids: list[int], vectors: Sequence[Vector]) -> None:
        width = len(vectors[0]) // 4
        column = pa.FixedSizeListArray.from_arrays(_floats(b"".join(vectors)), width)
        schema = pa.schema([*_KEYS, ("vector", column.type)])
        if self._vectors is None:
            self._vectors = self._db.create_table(self._vectors_name, schema=schema)
        self._vectors.add(pa.table([ids, _versions(ids), column], schema=schema))

    def remove(self, versions: Sequence[int]) -> None:
        """The vectors first, so that a crash leaves none without its passage."""
        adopted = [] if self._vectors is None else [self._vectors]
        for table in (
            *(adopted or map(self._db.open_table, self._vector_tables())),
            self._passages,
        ):
            table.delete(f"version IN ({_listed(versions)})")

    def tidy(self) -> None:
        """Merges small files, and brings the indexes up to date."""
        if not _has_index(self._passages, "id") and self._passages.count_rows():
            self._passages.create_index("id", config=BTree())
        self._passages.optimize(cleanup_older_than=_KEPT_FOR_READERS)
        if (vectors := self._vectors) is not None:
            vectors.optimize(cleanup_older_than=_KEPT_FOR_READERS)
            if not _has_index(vectors, "vector") and vectors.count_rows() > _EXACT_UP_TO:
                vectors.create_index("vector", config=IvfSq(distance_type="cosine"))

    def by_words(self, scope: Scope, phrases: Sequence[str], limit: int) -> list[int]:
        exact = (PhraseQuery(each, "text", slop=0, document_granularity=None) for each in phrases)
        any_of = BooleanQuery([(Occur.SHOULD, each) for each in exact])
        query = self._passages.search(any_of).where(_where(scope), prefilter=True)
        return [row["id"] for row in query.select(["id", "_score"]).limit(limit).to_list()]

    def by_vector(self, scope: Scope, vector: Vector, limit: int) -> list[tuple[int, float]]:
        if self._vectors is None:
            return []
        query = self._vectors.search(_floats(vector).to_pylist(), vector_column_name="vector")
        query = query.distance_type("cosine").nprobes(_PROBES).refine_factor(_REFINE)
        query = query.where(_where(scope), prefilter=True).select(["id", "_distance"])
        return [(row["id"], 1 - row["_distance"]) for row in query.limit(limit).to_list()]

    def values(self, column: str, ids: Sequence[int]) -> dict[int, str]:
        if not ids:
            return {}
        query = self._passages.search().where(f"id IN ({_listed(ids)})").select(["id", column])
        return {row["id"]: row[column] for row in query.limit(len(ids)).to_list()}

    def count_vectors(self, scope: Scope) -> int:
        return 0 if self._vectors is None else int(self._vectors.count_rows(_where(scope)))

    def _vector_tables(self) -> list[str]:
        return [name for name in self._db.list_tables().tables if name.startswith("vectors_")]


def _where(scope: Scope) -> str:
    first, last = (end >> VERSION_SHIFT for end in scope.span)
    test = f" AND version {'IN' if scope.are_wanted else 'NOT IN'} ({_listed(scope.listed)})"
    return f"version BETWEEN {first} AND {last}{test if scope.listed else ''}"


def _listed(numbers: Any) -> str:
    return ", ".join(map(str, numbers))


def _versions(ids: Sequence[Any]) -> list[int]:
    return [row >> VERSION_SHIFT for row in ids]


def _floats(data: bytes) -> Any:
    return pa.Array.from_buffers(pa.float32(), len(data) // 4, [None, pa.py_buffer(data)])


def _column(table: Any, name: str) -> list[int]:
    return list(table.search().select([name]).limit(None).to_arrow()[name].to_pylist())


def _has_index(table: Any, column: str) -> bool:
    return any(column in index.columns for index in table.list_indices())
