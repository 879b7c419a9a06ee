"""Shared memory whose values expire. shared.lua says how they are laid out."""

import time
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from treadle.core.tasks import in_daemon_thread
from treadle.spec.messaging import SharedMemorySpec
from treadle.store.database import Database
from treadle.store.messaging.shared import (
    SharedStore,
    Space,
    Value,
    Write,
    conflict,
    out_of_bytes,
    out_of_keys,
    run_number,
    session_is_gone,
)
from treadle.store.rows import LAST_SEQ
from treadle.store.valkey.belongings import Home
from treadle.store.valkey.cipher import HASH_LENGTH
from treadle.store.valkey.link import Argument, Link, lua

_SCRIPT = lua("belongings", "shared")
_PART = 16  # characters of a field for its namespace, and as many for its agent
_EXPORT_BYTES = 1024 * 1024


class _Origin(Struct, array_like=True):
    """What the first write of a key settles."""

    key: str
    by: str
    at: float
    where: dict[str, str]  # for an export


class _Content(Struct, array_like=True):
    by: str
    at: float
    metadata: dict[str, str]
    value: bytes


class _Scope(NamedTuple):
    owner: str
    name: str
    home: Home = Home()
    session_id: str = ""
    is_in_sight: bool = True


class ValkeySharedStore(SharedStore):
    """What the database holds from before is out of sight, but is still exported and erased."""

    def __init__(self, database: Database, link: Link, seconds: float) -> None:
        super().__init__(database)
        self._link, self._cipher, self._seconds = link, link.cipher, seconds

    async def put(self, space: Space, write: Write, limits: SharedMemorySpec) -> int:
        scope, now = await self._scope(space.owner, space.run), time.time()
        if not scope.is_in_sight:
            raise session_is_gone()
        field, turn = self._field(space, write.key), space.run & LAST_SEQ
        names = ("namespace", "agent", "session", "turn")
        cells = space.namespace, space.agent, scope.session_id, turn
        where = {name: str(cell) for name, cell in zip(names, cells, strict=True) if cell}
        origin, content = (
            self._cipher.seal(scope.name + field, msgspec.msgpack.encode(each))
            for each in (
                _Origin(write.key, write.by, now, where),
                _Content(write.by, now, write.metadata, write.value),
            )
        )
        size = len(write.value) + len(msgspec.json.encode(write.metadata))
        receipt = ""
        if write.receipt:  # which goes with the run's session, or else with its own
            home = (await self._scope(space.owner, run_number(write.receipt[0], 0))).home
            receipt = self._cipher.name("receipt", *home, write.receipt[1])
            scope = scope if space.run else scope._replace(home=home)
        terms = size, limits.key_count, limits.total_bytes, int(bool(space.run)), receipt
        expected = "" if write.expected is None else write.expected
        outcome, version = await self._do(scope, "put", field, expected, origin, content, *terms)
        match outcome:
            case b"purged":
                raise session_is_gone()
            case b"conflict":
                raise conflict(version, write.expected)
            case b"key_count":
                raise out_of_keys(limits)
            case b"total_bytes":
                raise out_of_bytes(limits)
        return int(version)

    async def get(self, space: Space, key: str) -> Value | None:
        scope = await self._scope(space.owner, space.run)
        row = await self._do(scope, "get", self._field(space, key))
        return self._value(scope, row)[1] if row else None

    async def delete(self, space: Space, key: str, expected: int | None) -> int:
        scope, field = await self._scope(space.owner, space.run), self._field(space, key)
        version = await self._do(scope, "delete", field, "" if expected is None else expected)
        if version and expected not in (None, version):
            raise conflict(version, expected)
        return int(version)

    async def keys(self, space: Space) -> list[str]:
        scope = await self._scope(space.owner, space.run)
        rows = await self._do(scope, "origins", self._start(space))
        return await in_daemon_thread(lambda: sorted(self._origin(scope, *row).key for row in rows))

    async def totals(self, space: Space) -> tuple[int, int]:
        scope = await self._scope(space.owner, space.run)
        keys, size = await self._do(scope, "totals", self._start(space)[:_PART])
        return keys, size

    async def last_number(self, space: Space) -> int:
        return int(await self._do(await self._scope(space.owner, space.run), "last"))

    async def written_after(self, space: Space, number: int) -> list[Value]:
        scope = await self._scope(space.owner, space.run)
        rows = await self._do(scope, "after", self._start(space), number)
        return [self._value(scope, row)[1] for row in rows]

    async def of_user(self, owner: str, after: int) -> list[tuple[dict[str, str], Value]]:
        """The database's come first, as their numbers are far lower."""
        found, size, own = await super().of_user(owner, after), 0, await self._scope(owner, 0)
        while not found and (page := await self._do(own, "written", after)):
            for place, score in zip(page[::2], page[1::2], strict=True):
                scope, after = _Scope(owner, place[:HASH_LENGTH].decode()), int(float(score))
                if row := await self._do(scope, "get", place[HASH_LENGTH:]):
                    where, value = self._value(scope, row)
                    found.append((where, value._replace(number=after)))  # it may be newer by now
                    if (size := size + len(value.value)) >= _EXPORT_BYTES:
                        break
        return found

    async def clear(self, owner: str, run: int) -> None:
        await super().clear(owner, run)
        await self._do(await self._scope(owner, run), "clear")

    async def erase(self, owner: str) -> None:
        """Runs go with their sessions."""
        await super().erase(owner)
        await self._do(await self._scope(owner, 0), "erase")

    async def _scope(self, owner: str, run: int) -> _Scope:
        if not run:
            return _Scope(owner, self._cipher.hashed("scope", owner))
        query = "SELECT created_at, id, deleted_at FROM sessions WHERE number = ? AND owner = ?"
        rows = await self._rows(query, run >> 32, owner)
        created_at, session_id, deleted_at = rows[0] if rows else (0, "", 0)
        name = self._cipher.hashed("scope", owner, run, created_at)
        return _Scope(owner, name, Home(run >> 32, created_at), session_id, deleted_at is None)

    def _start(self, space: Space) -> str:
        """Of the fields of a space."""
        parts = (("namespace", space.namespace), ("agent", space.agent))
        return "".join(self._cipher.hashed(space.owner, *each)[:_PART] for each in parts)

    def _field(self, space: Space, key: str) -> str:
        return self._start(space) + self._cipher.hashed("key", *space, key)

    async def _do(self, scope: _Scope, verb: str, *arguments: Argument) -> Any:
        cipher = self._cipher
        keys = [
            *scope.home.keys(cipher),
            cipher.name("cells", scope.name),
            cipher.name("order", scope.name),
            cipher.name("written", scope.owner),
        ]
        first = scope.home.entry(cipher), self._seconds, scope.name, verb
        return await self._link.run(_SCRIPT, keys, *first, *arguments)

    def _origin(self, scope: _Scope, field: bytes, sealed: bytes) -> _Origin:
        opened = self._cipher.unseal(scope.name + field.decode(), sealed)
        return msgspec.msgpack.decode(opened, type=_Origin)

    def _value(self, scope: _Scope, row: list[bytes]) -> tuple[dict[str, str], Value]:
        field, number, version, origin, content = row
        first = self._origin(scope, field, origin)
        opened = self._cipher.unseal(scope.name + field.decode(), content)
        last = msgspec.msgpack.decode(opened, type=_Content)
        history = int(version), first.by, first.at, last.by, last.at
        return first.where, Value(int(number), first.key, *history, last.metadata, last.value)
