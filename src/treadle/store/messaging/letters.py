"""The messages of teams, from when they are sent until their recipients' turns have ended."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from treadle.core.entries import Parent
from treadle.core.errors import Code, TreadleError
from treadle.store.database import Database
from treadle.store.sql import Connection, page

RUN_GONE = "run_gone"
Kind = Literal["message", "broadcast", "answer"]


class Exchange(msgspec.Struct, frozen=True):
    """All that a team says after one message of its user."""

    owner: str
    coordinator: str
    home: int  # the number of the coordinator's session
    turn: int  # in that session, which the user began
    parent: Parent  # of the members' turns; its session is the coordinator's


class Letter(msgspec.Struct, frozen=True):
    key: str  # of the recipient's turn
    exchange: Exchange
    cause: str  # the key of the letter whose turn sent this one, if any did
    kind: Kind
    sender: str
    recipient: str
    text: str  # as the recipient reads it


def run_gone() -> TreadleError:
    return TreadleError(Code.ABORTED, "The coordinator's session was deleted.", RUN_GONE)


class LetterStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def post(self, letters: Sequence[Letter], most: int) -> list[Letter] | None:
        """All of one exchange, or None if it has no room. Returns those that are not settled."""

        def write(db: Connection) -> list[Letter] | None:
            exchange, states = letters[0].exchange, {e.key: _is_open(db, e.key) for e in letters}
            new = [each for each in letters if states[each.key] is None]
            count = "SELECT count(*) FROM letters WHERE home = ? AND exchange = ?"
            ((sent,),) = db.execute(count, (exchange.home, exchange.turn)).fetchall()
            if new and sent + len(new) > most:
                return None
            if not all(_insert(db, each) for each in new):
                raise run_gone()
            return [each for each in letters if states[each.key] is not False]

        return await self._database.write(write)

    async def withdraw(self, letter: Letter) -> None:
        query = "DELETE FROM letters WHERE key = ?"
        await self._database.write(lambda db: db.execute(query, (letter.key,)).rowcount)

    async def settle(self, letter: Letter, answer: Letter | None) -> bool:
        """Posts the answer in the same commit, whatever the limit. True if it did."""

        def write(db: Connection) -> bool:
            query = "UPDATE letters SET body = NULL WHERE key = ? AND body IS NOT NULL"
            was_open = db.execute(query, (letter.key,)).rowcount
            return bool(was_open and answer and _insert(db, answer))

        return await self._database.write(write)

    async def get(self, owner: str, key: str) -> Letter | None:
        """Until it is settled."""
        query = "SELECT body FROM letters WHERE owner = ? AND key = ? AND body IS NOT NULL"
        rows = await self._database.read(lambda db: db.execute(query, (owner, key)).fetchall())
        return msgspec.json.decode(rows[0][0], type=Letter) if rows else None

    async def has_caused_any(self, letter: Letter) -> bool:
        query = "SELECT 1 FROM letters WHERE home = ? AND exchange = ? AND cause = ? LIMIT 1"
        values = letter.exchange.home, letter.exchange.turn, letter.key
        return bool(await self._database.read(lambda db: db.execute(query, values).fetchall()))

    async def unsettled(self, after: int) -> list[tuple[int, Letter]]:
        """A page of every user's, the oldest first, with their numbers."""
        query = "SELECT number, body FROM letters WHERE body IS NOT NULL AND number > ? ORDER BY 1"
        rows = await self._database.read(lambda db: page(db, query, (after,), "body"))
        return [(number, msgspec.json.decode(body, type=Letter)) for number, body in rows]


def _is_open(db: Connection, key: str) -> bool | None:
    rows = db.execute("SELECT body IS NOT NULL FROM letters WHERE key = ?", (key,)).fetchall()
    return bool(rows[0][0]) if rows else None


def _insert(db: Connection, letter: Letter) -> bool:
    exchange = letter.exchange
    inserted = db.execute(
        "INSERT INTO letters (owner, key, home, exchange, cause, body) "
        "SELECT owner, ?, number, ?, ?, ? FROM sessions WHERE number = ? AND deleted_at IS NULL",
        (letter.key, exchange.turn, letter.cause, msgspec.json.encode(letter), exchange.home),
    )
    return bool(inserted.rowcount)
