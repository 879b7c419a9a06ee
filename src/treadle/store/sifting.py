"""Looking into content on PostgreSQL, which holds it encrypted and so cannot."""

from collections.abc import Iterator, Sequence

from treadle.store.sql import Connection, page

_ROWS = 2_000


def opened(
    db: Connection, column: str, rows: str, values: Sequence[object]
) -> Iterator[tuple[int, str]]:
    """The number and that column of each row, a page at a time. `rows` is `FROM t ... WHERE`."""
    query = f"SELECT t.number, t.{column} {rows} AND t.number > ? ORDER BY t.number"
    after = 0
    while found := page(db, query, (*values, after), column, _ROWS):
        yield from found
        after = found[-1][0]
