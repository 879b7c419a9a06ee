"""API keys, by their hashes."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from treadle.core.identity import ApiKey
from treadle.store.database import Database
from treadle.store.sql import Connection

_FIELDS = ApiKey.__struct_fields__
_SELECT = f"SELECT {', '.join(_FIELDS)}, change FROM api_keys"
_NEXT_CHANGE = "(SELECT coalesce(max(change), 0) + 1 FROM api_keys)"


class KeyStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, key: ApiKey) -> None:
        values = asdict(key) | {"agents": msgspec.json.encode(key.agents).decode()}
        query = f"INSERT INTO api_keys VALUES (:{', :'.join(_FIELDS)}, {_NEXT_CHANGE})"
        await self._database.write(lambda db: db.execute(query, values).rowcount)

    async def revoke(self, key_id: str, now: float) -> ApiKey | None:
        def write(db: Connection) -> list[Any]:
            change = f"SET revoked_at = coalesce(revoked_at, ?), change = {_NEXT_CHANGE}"
            db.execute(f"UPDATE api_keys {change} WHERE id = ?", (now, key_id))
            return list(db.execute(f"{_SELECT} WHERE id = ?", (key_id,)))

        return next(map(_key, await self._database.write(write)), None)

    async def page(self, user: str, offset: int, limit: int) -> list[ApiKey]:
        """The newest first. With no user, everyone's."""
        query = f"{_SELECT} WHERE ? IN ('', user) ORDER BY created_at DESC, id LIMIT ? OFFSET ?"
        return list(map(_key, await self._rows(query, user, limit, offset)))

    async def changed_since(self, change: int) -> tuple[list[ApiKey], int]:
        """And the change to ask from next time."""
        rows = await self._rows(f"{_SELECT} WHERE change > ? ORDER BY change", change)
        return list(map(_key, rows)), rows[-1][-1] if rows else change

    async def agent_names(self) -> set[str]:
        return {name for (name,) in await self._rows("SELECT name FROM agents WHERE NOT retired")}

    async def _rows(self, query: str, *values: str | int) -> list[Any]:
        return await self._database.read(lambda db: db.execute(query, values).fetchall())


def _key(row: Sequence[Any]) -> ApiKey:
    fields = dict(zip(_FIELDS, row, strict=False))
    fields["agents"] = tuple(msgspec.json.decode(fields["agents"]))
    return ApiKey(**fields)
