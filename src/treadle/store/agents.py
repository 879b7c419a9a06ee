"""Agents, the log of their deployments, and blobs by hash."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import astuple

from treadle.core.errors import Code, TreadleError
from treadle.core.records import AgentRecord
from treadle.store.connection import Connection, require_sound_reads
from treadle.store.database import Database

_COLUMNS = ", ".join(AgentRecord.__struct_fields__)


class SqliteAgentStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def agents(self) -> list[AgentRecord]:
        query = f"SELECT {_COLUMNS} FROM agents"
        return await self._database.read(
            lambda db: [AgentRecord(*row) for row in db.execute(query)]
        )

    async def save_agents(self, records: Sequence[AgentRecord], blobs: Mapping[str, bytes]) -> None:
        def save(db: Connection) -> None:
            _insert_blobs(db, blobs)
            for record in records:
                before = db.execute("SELECT revision FROM agents WHERE id = ?", (record.id,))
                is_deployment = before.fetchall() != [(record.revision,)]
                db.execute(
                    f"INSERT INTO agents ({_COLUMNS}) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) "
                    "ON CONFLICT (id) DO UPDATE SET "
                    "stopped = ?3, retired = ?4, revision = ?5, source = ?6, disk_revision = ?7, "
                    "updated_at = ?9",
                    astuple(record),
                )
                if is_deployment:
                    db.execute(
                        "INSERT INTO deployments (agent_id, revision, at) VALUES (?, ?, ?)",
                        (record.id, record.revision, record.updated_at),
                    )

        await self._database.write(save)

    async def save_blobs(self, blobs: Mapping[str, bytes]) -> None:
        await self._database.write(lambda db: _insert_blobs(db, blobs))

    async def good_files(self) -> dict[str, bytes]:
        query = "SELECT path, content FROM good_files"
        return await self._database.read(lambda db: dict(db.execute(query).fetchall()))

    async def save_good_files(self, changed: Mapping[str, bytes], gone: Collection[str]) -> None:
        def save(db: Connection) -> None:
            db.executemany("REPLACE INTO good_files VALUES (?, ?)", changed.items())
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
    db.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?)", blobs.items())
