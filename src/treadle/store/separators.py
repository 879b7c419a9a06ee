"""Taking the beginnings of purged words out of the full-text indexes.

FTS5 finds a page of terms through a separator in its `_idx` table: the start of the first word on
that page. Its secure delete removes the word and keeps the separator. Any text from the old
separator up to the next word that is still indexed finds the same pages, so we put one there.
"""

from collections.abc import Sequence
from functools import partial

from treadle.store.database import Database
from treadle.store.sql import Connection

_INDEXES = ("passages", "artifact_terms", "memory_texts")
_AT_ONCE = 64
_TERM = b"0"  # with which FTS5 starts each separator

Separator = tuple[int, bytes]  # segment and text


async def renew_separators(database: Database, indexes: Sequence[str] = _INDEXES) -> bool:
    """Reads all of each index, a little at a time. Returns whether it changed any."""
    has_changed = False
    for index in () if database.fleet.is_shared else indexes:  # they are FTS5's alone
        last: Separator | None = (0, b"")
        while last:
            stale, last = await database.read(partial(_find_stale, index=index, after=last))
            if stale:
                await database.write(partial(_renew, index=index, stale=stale))
                has_changed = True
    return has_changed


def _find_stale(
    db: Connection, index: str, after: Separator
) -> tuple[list[Separator], Separator | None]:
    query = (
        f"SELECT segid, term FROM {index}_idx WHERE (segid, term) > (?, ?) ORDER BY 1, 2 LIMIT ?"
    )
    page = db.execute(query, (*after, _AT_ONCE)).fetchall()
    stale = [
        (segment, text)
        for segment, text in page
        if len(text) > len(_TERM) and not _next_word(db, index, text).startswith(text)
    ]
    return stale, page[-1] if page else None


def _renew(db: Connection, index: str, stale: list[Separator]) -> None:
    for segment, text in stale:
        if (word := _next_word(db, index, text)).startswith(text):
            continue  # it was indexed meanwhile
        query = f"SELECT min(term) FROM {index}_idx WHERE segid = ? AND term > ?"
        ((following,),) = db.execute(query, (segment, text)).fetchall()
        where = "WHERE segid = ? AND term = ?"
        if not word or (following and word >= following):  # its pages have no word left
            db.execute(f"DELETE FROM {index}_idx {where}", (segment, text))
        else:
            renewed = next(word[:size] for size in range(len(word) + 1) if word[:size] > text)
            db.execute(f"UPDATE {index}_idx SET term = ? {where}", (renewed, segment, text))


def _next_word(db: Connection, index: str, separator: bytes) -> bytes:
    """In the form of a separator, or empty if there is none."""
    words = f"temp.{index}_words"
    db.execute(
        f"CREATE VIRTUAL TABLE IF NOT EXISTS {words} USING fts5vocab(main, {index}, instance)"
    )
    query = f"SELECT CAST(term AS BLOB) FROM {words} WHERE term >= CAST(? AS TEXT) LIMIT 1"
    rows = db.execute(query, (separator.removeprefix(_TERM),)).fetchall()
    return _TERM + bytes(rows[0][0]) if rows else b""
