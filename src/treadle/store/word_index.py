"""FTS5 in memory, so that a store without its own has the same words and the same ranking.

Everything here blocks.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from treadle.store.connection import SqliteConnection

TOKENIZER = "tokenize = 'porter unicode61 remove_diacritics 2'"
MOST_IN_MEMORY = 50_000  # rows of a corpus that one search covers
_CHARACTERS_KEPT, _INDEXES_KEPT = 64_000_000, 256


def in_memory(*statements: str) -> SqliteConnection:
    db = SqliteConnection(":memory:", isolation_level=None, check_same_thread=False)
    for statement in ("PRAGMA temp_store = MEMORY", *statements):
        db.execute(statement)
    return db


@dataclass
class WordIndex:
    """Its table is called `texts`."""

    db: SqliteConnection
    sizes: dict[int, int] = field(default_factory=dict)  # of each row, in characters
    size: int = 0
    mark: int = 0  # how far its user has brought it
    lock: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def of(cls, columns: str = "text") -> Self:
        return cls(in_memory(f"CREATE VIRTUAL TABLE texts USING fts5({columns}, {TOKENIZER})"))

    def add(self, rows: Mapping[int, tuple[object, ...]]) -> None:
        self.remove(rows.keys() & self.sizes.keys())
        columns = [each[0] for each in self.db.execute("SELECT * FROM texts LIMIT 0").description]
        query = f"INSERT INTO texts (rowid, {', '.join(columns)}) VALUES (?{', ?' * len(columns)})"
        with self._changing():
            self.db.executemany(query, [(row, *values) for row, values in rows.items()])
        sizes = {row: sum(len(str(each)) for each in values) for row, values in rows.items()}
        self.sizes |= sizes
        self.size += sum(sizes.values())

    def remove(self, rows: set[int]) -> None:
        with self._changing():
            self.db.executemany("DELETE FROM texts WHERE rowid = ?", [(row,) for row in rows])
        self.size -= sum(map(self.sizes.pop, rows))

    def drop_oldest(self, size_kept: int) -> None:
        excess, oldest = self.size - size_kept, set[int]()
        for row, size in self.sizes.items():
            if excess <= 0:
                break
            oldest.add(row)
            excess -= size
        self.remove(oldest)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self.db.execute("BEGIN")
        with self.db:
            yield


class WordIndexes:
    """The ones that were used last are kept."""

    def __init__(self, columns: str = "text") -> None:
        self._columns = columns
        self._kept: OrderedDict[Hashable, WordIndex] = OrderedDict()
        self._lock = threading.Lock()

    @contextmanager
    def using(self, key: Hashable) -> Iterator[WordIndex]:
        with self._lock:
            index = self._kept.pop(key, None) or WordIndex.of(self._columns)
            self._kept[key] = index
        try:
            with index.lock:
                yield index
        finally:
            with self._lock:
                while len(self._kept) > 1 and self._is_too_full():
                    self._kept.popitem(last=False)

    def _is_too_full(self) -> bool:
        size = sum(index.size for index in self._kept.values())
        return size > _CHARACTERS_KEPT or len(self._kept) > _INDEXES_KEPT
