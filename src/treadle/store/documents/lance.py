"""Passages in LanceDB, beside the store and not encrypted. Importing this needs no extra."""

import asyncio
import shutil
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.store.corpus import Corpus, Searchable, Vector
from treadle.store.database import Database
from treadle.store.documents.holder import VERSION_SHIFT, Holder, Row, Scope
from treadle.store.passages import match_terms, unprepared

if TYPE_CHECKING:
    from treadle.store.documents.lance_tables import LanceTables

T = TypeVar("T")
INSTALL_EXTRA = (
    "index: lancedb needs the `lancedb` extra. Run `pip install '.[lancedb]'` in Treadle's "
    "checkout."
)
_FOLDER = "lancedb"
_VECTORS_A_FILE = 512
_READERS = 4


def folder_of(database: Database) -> Path:
    return Path(database.location).with_name(_FOLDER)


async def delete_folder(database: Database) -> None:
    await in_daemon_thread(lambda: shutil.rmtree(folder_of(database), ignore_errors=True))


class LanceHolder(Holder):
    _tables: "LanceTables"

    def __init__(self, database: Database) -> None:
        super().__init__()
        self._folder = folder_of(database)
        self._writing, self._reading = asyncio.Lock(), asyncio.Semaphore(_READERS)
        self.corpus = self._vectors = _Vectors(database, self)

    def among(self, scope: Scope) -> Searchable:
        return _Part(self, scope)

    async def places(self, ids: Sequence[int]) -> dict[int, str]:
        return await self.read(lambda tables: tables.values("place", ids))

    async def texts(self, ids: Sequence[int]) -> dict[int, str]:
        texts = await self.read(lambda tables: tables.values("text", ids))
        return {row: unprepared(text) for row, text in texts.items()}

    async def count_vectors(self, scope: Scope) -> int:
        return await self.read(lambda tables: tables.count_vectors(scope))

    async def tidy(self) -> None:
        await self.write(lambda tables: tables.tidy())

    async def read(self, work: Callable[["LanceTables"], T]) -> T:
        async with self._reading:
            return await self._run(lambda: work(self._tables))

    async def write(self, work: Callable[["LanceTables"], T]) -> T:
        async with self._writing:
            return await self._run(lambda: work(self._tables))

    async def _open(self) -> dict[int, int]:
        def connect() -> "LanceTables":
            from treadle.store.documents.lance_tables import LanceTables

            return LanceTables(self._folder)

        self._tables = await self._run(connect)
        return await self.read(lambda tables: tables.sizes())

    async def _add(self, rows: Sequence[Row]) -> None:
        await self.write(lambda tables: tables.add(rows))
        self._vectors.lacking.extend(row.id for row in rows)
        self._vectors.has_work.set()

    async def _remove(self, versions: Sequence[int]) -> None:
        await self.write(lambda tables: tables.remove(versions))

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await in_daemon_thread(work)
        except ImportError:
            raise TreadleError(Code.FAILED_PRECONDITION, INSTALL_EXTRA) from None
        except (OSError, RuntimeError, ValueError) as error:  # whose words could quote a query
            message = (
                f"LanceDB failed ({type(error).__name__}). If the disk is not full, stop the "
                f"server and delete {_FOLDER}/ in its data folder: the index is then made anew."
            )
            raise TreadleError(Code.UNAVAILABLE, message, "store_failed") from None


class _Vectors(Corpus):
    """What `Search.keep_embedded` needs of a corpus."""

    def __init__(self, database: Database, holder: LanceHolder) -> None:
        super().__init__(database, _FOLDER)
        self._holder, self._is_adopted = holder, False
        self.lacking: deque[int] = deque()

    @property
    def is_embedded(self) -> bool:
        return self._is_adopted and not self.lacking

    async def adopt(self, model: str) -> None:
        self.lacking = deque(await self._holder.write(lambda tables: tables.adopt(model)))
        self._is_adopted = True

    async def embed_some(
        self, embed: Callable[[list[str]], Awaitable[list[Vector]]], limit: int
    ) -> None:
        holder, taken = self._holder, list(islice(self.lacking, _VECTORS_A_FILE))
        texts, vectors = await holder.texts(taken), dict[int, Vector]()
        for start in range(0, len(texts), limit):
            ids = list(texts)[start : start + limit]
            vectors.update(zip(ids, await embed([texts[row] for row in ids]), strict=True))

        def put(tables: "LanceTables") -> None:
            if ids := [row for row in vectors if row >> VERSION_SHIFT in holder.sizes]:
                tables.add_vectors(ids, [vectors[row] for row in ids])

        await holder.write(put)
        for _ in taken:
            self.lacking.popleft()
        if not self.lacking:
            await holder.tidy()


class _Part(Struct, frozen=True):
    holder: LanceHolder
    scope: Scope

    async def by_words(self, query: str, limit: int) -> list[int]:
        if not (phrases := [term.strip('"') for term in match_terms(query)]):
            return []
        return await self.holder.read(lambda tables: tables.by_words(self.scope, phrases, limit))

    async def by_vector(self, vector: Vector, limit: int) -> list[tuple[int, float]]:
        return await self.holder.read(lambda tables: tables.by_vector(self.scope, vector, limit))

    async def texts(self, ids: Sequence[int]) -> dict[int, str]:
        return await self.holder.texts(ids)
