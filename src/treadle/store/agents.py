"""Agents, what became of their revisions, and blobs by hash."""

from collections.abc import Callable, Collection, Mapping, Sequence

import msgspec
from msgspec.structs import astuple, replace

from treadle.core.agents import AgentRecord, AgentsChanged, CheckResult, RevisionEvent, TurnSample
from treadle.core.errors import Code, TreadleError
from treadle.store.connection import require_sound_reads
from treadle.store.database import Database
from treadle.store.sql import Connection, Secret

_FIELDS = AgentRecord.__struct_fields__
_COLUMNS = ", ".join(_FIELDS)
_SAVE = (
    f"INSERT INTO agents ({_COLUMNS}) VALUES ({', '.join('?' * len(_FIELDS))}) ON CONFLICT (id) "
    f"DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _FIELDS[3:])}"
)
_TOPIC = "agents"
_EVENT = "agent_id, revision, kind, at, author, note"
_SAMPLE = ", ".join(TurnSample._fields)


class SqlAgentStore:
    def __init__(self, database: Database) -> None:
        self._database, self.fleet = database, database.fleet
        self.is_shared = database.fleet.is_shared

    async def agents(self) -> list[AgentRecord]:
        query = f"SELECT {_COLUMNS} FROM agents"
        return await self._database.read(
            lambda db: [AgentRecord(*row) for row in db.execute(query)]
        )

    async def save_agents(
        self,
        records: Sequence[AgentRecord],
        blobs: Mapping[str, bytes],
        events: Sequence[RevisionEvent] = (),
        before: Mapping[str, float] | None = None,
    ) -> None:
        def save(db: Connection) -> None:
            for agent_id, updated_at in (before or {}).items():
                found = db.execute("SELECT updated_at FROM agents WHERE id = ?", (agent_id,))
                if [at for (at,) in found] != [updated_at] * bool(updated_at):
                    raise AgentsChanged
            logged = [event._replace(note=Secret(event.note)) for event in events]
            _insert_blobs(db, blobs)
            db.executemany(_SAVE, (astuple(replace(r, note=Secret(r.note))) for r in records))
            db.executemany(f"INSERT INTO deployments ({_EVENT}) VALUES (?{', ?' * 5})", logged)
            changed = {(event.agent_id,) for event in events}  # so any canary of theirs is over
            db.executemany("DELETE FROM turn_samples WHERE agent_id = ?", changed)

        await self._database.write(save)
        if records:
            self._database.fleet.tell(_TOPIC)

    async def has_elders(self) -> bool:
        return await self._database.fleet.has_elders()

    def on_change(self, hearer: Callable[[], None]) -> None:
        self._database.fleet.hear(_TOPIC, lambda _: hearer())

    async def events(self, agent_id: str) -> list[RevisionEvent]:
        query = f"SELECT {_EVENT} FROM deployments WHERE agent_id = ? ORDER BY number"
        return await self._database.read(
            lambda db: [RevisionEvent(*row) for row in db.execute(query, (agent_id,))]
        )

    async def verdicts(self, revision: str, grounds: str) -> dict[int, CheckResult]:
        """By the position of the case."""
        query = "SELECT position, body FROM verdicts WHERE revision = ? AND grounds = ?"
        rows = await self._database.read(
            lambda db: db.execute(query, (revision, grounds)).fetchall()
        )
        return {position: msgspec.json.decode(body, type=CheckResult) for position, body in rows}

    async def save_verdict(
        self, revision: str, grounds: str, position: int, result: CheckResult
    ) -> None:
        row = revision, grounds, position, msgspec.json.encode(result)
        query = "INSERT INTO verdicts VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
        await self._database.write(lambda db: db.execute(query, row).rowcount)

    async def forget_verdicts(self, revision: str) -> None:
        query = "DELETE FROM verdicts WHERE revision = ?"
        await self._database.write(lambda db: db.execute(query, (revision,)).rowcount)

    async def add_samples(self, samples: Sequence[TurnSample], kept: int) -> None:
        """Only the latest `kept` of each revision stay."""
        own = "FROM turn_samples WHERE agent_id = ?1 AND revision = ?2"
        oldest = f"SELECT number {own} ORDER BY number DESC LIMIT 1 OFFSET {kept}"

        def add(db: Connection) -> None:
            db.executemany(f"INSERT INTO turn_samples ({_SAMPLE}) VALUES (?, ?, ?, ?, ?)", samples)
            db.executemany(f"DELETE {own} AND number <= ({oldest})", {each[:2] for each in samples})

        await self._database.write(add)

    async def samples(self, agent_id: str) -> list[TurnSample]:
        query = f"SELECT {_SAMPLE} FROM turn_samples WHERE agent_id = ?"
        return await self._database.read(
            lambda db: [TurnSample(*row) for row in db.execute(query, (agent_id,))]
        )

    async def save_blobs(self, blobs: Mapping[str, bytes]) -> None:
        await self._database.write(lambda db: _insert_blobs(db, blobs))

    async def good_files(self) -> dict[str, bytes]:
        query = "SELECT path, content FROM good_files"
        return await self._database.read(lambda db: dict(db.execute(query).fetchall()))

    async def save_good_files(self, changed: Mapping[str, bytes], gone: Collection[str]) -> None:
        def save(db: Connection) -> None:
            replacing = "ON CONFLICT (path) DO UPDATE SET content = excluded.content"
            db.executemany(f"INSERT INTO good_files VALUES (?, ?) {replacing}", changed.items())
            db.executemany("DELETE FROM good_files WHERE path = ?", [(path,) for path in gone])

        await self._database.write(save)

    async def blob(self, digest: str) -> bytes:
        def read(db: Connection) -> list[tuple[bytes]]:
            rows = db.execute("SELECT content FROM blobs WHERE digest = ?", (digest,)).fetchall()
            require_sound_reads(db)
            return rows

        if not (rows := await self._database.read(read)):
            raise TreadleError(Code.NOT_FOUND, f"The store has no content with the hash {digest}.")
        return bytes(rows[0][0])


def _insert_blobs(db: Connection, blobs: Mapping[str, bytes]) -> None:
    db.executemany("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", blobs.items())
