"""How entries are keyed and read back."""

import msgspec

from treadle.core.entries import Body, Entry
from treadle.core.errors import Code, TreadleError
from treadle.store.connection import WHEN_DAMAGED
from treadle.store.sql import Connection, page

LAST_SEQ = 2**32 - 1
# sessions.deleted_at is null for a session in sight, the time of a soft delete, or one of these.
DOOMED = 0  # it is being purged
UNFINISHED = -1  # it is being copied into
DELETED = "deleted_at > 0"
WHOLE = f"coalesce({DELETED}, TRUE)"
# Turn t is of session s. SQLite finds it by the range, and PostgreSQL by the shift.
OF_SESSION = (
    f"t.id BETWEEN s.number << 32 AND (s.number << 32) + {LAST_SEQ} AND t.id >> 32 = s.number"
)
_PAGE_ENTRIES = 500
BODY = msgspec.json.Decoder(Body)


def row_id(session: int, seq: int) -> int:
    return (session << 32) + seq


def read_page(
    db: Connection, session: int, first: int, last: int, *, messages: bool
) -> list[Entry]:
    query = "SELECT id, turn, at, body FROM entries WHERE id BETWEEN ? AND ? AND is_message >= ?"
    values, entries = (row_id(session, first), row_id(session, last), messages), []
    for row, turn, at, body in page(db, f"{query} ORDER BY id", values, "body", _PAGE_ENTRIES):
        try:
            entries.append(Entry(row & LAST_SEQ, turn, at, BODY.decode(body)))
        except (msgspec.DecodeError, UnicodeDecodeError):
            message = f"Entry {row & LAST_SEQ} of a session is damaged. {WHEN_DAMAGED}"
            raise TreadleError(Code.DATA_LOSS, message, "store_damaged") from None
    return entries
