"""A session's passages, and choosing those that a search shows. Everything here blocks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from treadle.core.entries import Entry
from treadle.core.speech import speaker, time_of, whole_text
from treadle.core.text import shorten
from treadle.store.passages import passages, shown
from treadle.store.sql import Connection

PER_MESSAGE = 2
TRIES_PER_MESSAGE = 8  # to find passages that differ
EMBEDDED_PER_MESSAGE = 16  # a large result is found by its words; vectors take too long
_START_SHOWN = 400


class Hit(NamedTuple):
    session_id: str
    seq: int
    speaker: str
    at: float
    passage: str = ""


class Passage(NamedTuple):
    text: str
    seq: int
    speaker: str
    at: float


def passages_of(entry: Entry) -> Iterator[Passage]:
    if text := whole_text(entry, with_retrieval=False):
        about = entry.seq, speaker(entry), time_of(entry)
        yield from (Passage(each, *about) for each in passages(text))


def gathered(
    best: Iterable[tuple[int, Hit]],
    snippet_of: Callable[[int], str],
    limit: int,
    is_wanted: Callable[[int], bool],
) -> dict[int, Hit]:
    """The first rows of a ranking, with few of any one message."""
    hits: dict[int, Hit] = {}
    tries: Counter[tuple[str, int]] = Counter()
    for row, found in best:
        tries[found[:2]] += 1
        if not is_wanted(found.seq) or tries[found[:2]] > TRIES_PER_MESSAGE:
            continue
        same = [hit.passage for hit in hits.values() if hit[:2] == found[:2]]
        if len(same) < PER_MESSAGE and (text := snippet_of(row)) not in same:
            hits[row] = found._replace(passage=text)
        if len(hits) == limit:
            break
    return hits


def snippet(db: Connection, table: str, terms: list[str], row: int) -> str:
    query = f"SELECT snippet({table}, 0, '', '', '…', 48) FROM {table}(?) WHERE rowid = ?"
    rows = db.execute(query, (" OR ".join(terms), row)).fetchall()
    return "".join(shown(text) for (text,) in rows)


def start_of(text: str) -> str:
    return shorten(shown(text), _START_SHOWN)
