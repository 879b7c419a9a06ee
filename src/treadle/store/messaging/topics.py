"""What was published to each user's topics, kept for a while and read by cursor."""

from typing import Any, NamedTuple

import msgspec

from treadle.core.errors import Code, TreadleError
from treadle.store.database import Database
from treadle.store.messaging.paging import delete_all
from treadle.store.sql import Connection, page

_MOST_TOPICS = 1_000
_KEPT_BYTES = 256 * 1024 * 1024  # of one user


class Published(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    topic: str
    sender: str
    at: float
    value: bytes
    metadata: dict[str, str] = {}
    ttl_seconds: int = 0
    form: dict[str, Any] = {}  # what else the caller said of the payload, passed on as it is


class Topic(NamedTuple):
    name: str
    published: int
    created_at: float
    published_at: float


_BODY = msgspec.msgpack.Decoder(Published)


class TopicStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, owner: str, message: Published, keep: int) -> Published:
        """If one with its id is kept, returns that one and adds nothing."""
        return await self._database.write(lambda db: _add(db, owner, message, keep))

    async def last_seq(self, owner: str) -> int:
        return await self._database.read(lambda db: _counters(db, owner)[0])

    async def seq_of(self, owner: str, message_id: str) -> int | None:
        query = "SELECT seq FROM topic_messages WHERE owner = ? AND id = ?"
        rows = await self._rows(query, owner, message_id)
        return int(rows[0][0]) if rows else None

    async def after(self, owner: str, seq: int) -> tuple[int, list[tuple[int, Published]]]:
        """How many that follow `seq` are no longer kept, and a page of the rest."""
        query = "SELECT seq, body FROM topic_messages WHERE owner = ? AND seq > ? ORDER BY seq"

        def read(db: Connection) -> tuple[int, list[tuple[int, Published]]]:
            last = _counters(db, owner)[0]  # first, so that a new message is not taken for lost
            found = [
                (each, _BODY.decode(body)) for each, body in page(db, query, (owner, seq), "body")
            ]
            return (found[0][0] - 1 if found else last) - seq, found

        return await self._database.read(read)

    async def topics(self, owner: str) -> list[Topic]:
        query = f"SELECT {', '.join(Topic._fields)} FROM topics WHERE owner = ? ORDER BY name"
        return [Topic(*row) for row in await self._rows(query, owner)]

    async def forget(self, before: float) -> None:
        await self._database.drop_older("topic_messages", before)
        if await self._rows("SELECT 1 FROM topics WHERE published_at < ? LIMIT 1", before):
            await delete_all(self._database, "topics", "published_at < ?", before)

    async def erase(self, owner: str) -> None:
        def erase_rest(db: Connection) -> None:
            """At once, or a message that came meanwhile would outlive its counter."""
            for table in ("topic_messages", "topics", "topic_counters"):
                db.execute(f"DELETE FROM {table} WHERE owner = ?", (owner,))

        await delete_all(self._database, "topic_messages", "owner = ?", owner)
        await self._database.write(erase_rest)

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self._database.read(lambda db: db.execute(query, values).fetchall())


def _counters(db: Connection, owner: str) -> tuple[int, int]:
    rows = db.execute("SELECT seq, upto FROM topic_counters WHERE owner = ?", (owner,)).fetchall()
    return (rows[0][0], rows[0][1]) if rows else (0, 0)


def _add(db: Connection, owner: str, message: Published, keep: int) -> Published:
    same = "SELECT body FROM topic_messages WHERE owner = ? AND id = ?"
    if rows := db.execute(same, (owner, message.id)).fetchall():
        return _BODY.decode(rows[0][0])
    others = "SELECT count(*) FROM topics WHERE owner = ? AND name != ?"
    if db.execute(others, (owner, message.topic)).fetchall()[0][0] >= _MOST_TOPICS:
        problem = f"A user may have {_MOST_TOPICS:,} topics. Use one of them, or let some expire."
        raise TreadleError(Code.RESOURCE_EXHAUSTED, problem)
    db.execute(
        "INSERT INTO topics VALUES (?1, ?2, 1, ?3, ?3) ON CONFLICT (owner, name) "
        "DO UPDATE SET published = topics.published + 1, published_at = ?3",
        (owner, message.topic, message.at),
    )
    body = msgspec.msgpack.encode(message)
    ((seq, upto),) = db.execute(
        "INSERT INTO topic_counters VALUES (?1, 1, ?2) ON CONFLICT (owner) DO UPDATE "
        "SET seq = topic_counters.seq + 1, upto = topic_counters.upto + ?2 RETURNING seq, upto",
        (owner, len(body)),
    ).fetchall()
    row = owner, seq, upto, message.at, message.id, body
    db.execute("INSERT INTO topic_messages VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
    db.execute(
        "DELETE FROM topic_messages WHERE owner = ?1 AND seq < (SELECT seq FROM topic_messages "
        "WHERE owner = ?1 AND seq > ?2 AND upto > ?3 ORDER BY seq LIMIT 1)",
        (owner, seq - keep, upto - _KEPT_BYTES),
    )
    return message
