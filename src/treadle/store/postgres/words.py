"""Texts and queries for PostgreSQL's full-text types. Everything here blocks.

FTS5's tokenizer finds the words, so they are those of SQLite, and no text is sent to be parsed.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from treadle.store.sql import Listed
from treadle.store.word_index import TOKENIZER, in_memory

_LONGEST_WORD, _LAST_POSITION = 200, 16_383  # PostgreSQL takes 2,046 bytes, and no later position
_MOST_WORDS = 4_000  # of one term
_local = threading.local()
# BM25 as FTS5 has it, but the totals are those of the rows searched, or of a sample that grows
# with the hits. ts_rank_cd gives 0.1 for each time that a term occurs, and 0.4 if it is
# stressed. The planner cannot guess how many rows match, so it is left no join to choose.
_SCORED = """
WITH terms AS MATERIALIZED (SELECT term::tsquery FROM unnest(?::text[]) term),
searched AS NOT MATERIALIZED ({rows}),
hits AS MATERIALIZED (
    SELECT id, term, max(size) AS size, 10 * sum(ts_rank_cd(words, asked)) AS times,
        count(*) OVER (PARTITION BY term) AS holders
    FROM (
        SELECT id, size, words, unnest(ARRAY(SELECT term FROM terms)) AS asked,
            generate_series(1, (SELECT count(*) FROM terms)) AS term
        FROM searched WHERE words @@ (SELECT ?::tsquery)
    ) pairs WHERE words @@ asked GROUP BY id, term
),
totals AS MATERIALIZED (
    SELECT count(DISTINCT id)::float8 AS every, avg(size)::float8 + 0.01 AS usual
    FROM (SELECT id, size FROM searched LIMIT (SELECT 5000 + 50 * count(*) FROM hits)) sample
)
SELECT id, count(*) = (SELECT count(*) FROM terms) AS has_all, sum(
    greatest(ln(greatest((SELECT every FROM totals) - holders + 0.5, 0.5) / (holders + 0.5)), 1e-6)
    * times / (times + 0.3 + 0.9 * size / (SELECT usual FROM totals)) ORDER BY term
) AS score FROM hits GROUP BY id
"""


class Words(NamedTuple):
    vector: str  # a tsvector
    size: int


def words_of(text: str, *, is_stressed: bool = False) -> Words:
    """Of a text that is `prepared`."""
    stems, positions = _stems([text])[0], dict[str, list[str]]()
    weight = "B" if is_stressed else ""
    for position, stem in enumerate(stems, 1):
        positions.setdefault(stem, []).append(f"{min(position, _LAST_POSITION)}{weight}")
    listed = (f"'{stem}':{','.join(places)}" for stem, places in positions.items())
    return Words(" ".join(listed), len(stems))


def scored(
    terms: Sequence[str], rows: str, values: Sequence[object]
) -> tuple[str, tuple[object, ...]]:
    """A query for the `id`, `has_all` and `score` of what matches any of these `match_terms`.

    `rows` selects `id`, `size` and `words`. Rows may share an id.
    """
    phrases = list(
        dict.fromkeys(
            " <-> ".join(f"'{stem}'" for stem in stems[:_MOST_WORDS])
            for stems in _stems(terms)
            if stems
        )
    )
    return _SCORED.format(rows=rows), (Listed(phrases), *values, " | ".join(phrases))


def _stems(texts: Sequence[str]) -> list[list[str]]:
    """Of each, in order. None holds a quote or a backslash, as those are no letters."""
    if not hasattr(_local, "db"):
        _local.db = in_memory(
            f"CREATE VIRTUAL TABLE texts USING fts5(text, content = '', {TOKENIZER})",
            "CREATE VIRTUAL TABLE stems USING fts5vocab(texts, instance)",
        )
    db, found = _local.db, [list[str]() for _ in texts]
    db.execute("BEGIN")
    try:
        db.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", enumerate(texts))
        query = "SELECT doc, CAST(term AS BLOB) FROM stems ORDER BY doc, offset"
        for number, stem in db.execute(query).fetchall():  # stemming may cut a character in two
            found[number].append(stem.decode(errors="replace")[:_LONGEST_WORD])
    finally:
        db.execute("ROLLBACK")
    return found
