"""Reading the sessions of a Loom database, whichever columns its version has. It blocks."""

import math
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from treadle.core.errors import Code, StartupError, TreadleError
from treadle.core.records import SessionKey
from treadle.spec.storage import SqliteSpec
from treadle.store import keys
from treadle.store.connection import SqliteError, is_plain, schema_version
from treadle.store.keys import DatabaseKey
from treadle.store.migrations import HAS_DELETION
from treadle.store.rows import DELETED
from treadle.store.sql import Connection
from treadle.store.untouched import Untouched, look_at_store

LAST_MESSAGE = "loom_last_message"  # in the metadata of an imported session
_HOW_TO_GIVE = "Set TREADLE_IMPORT_KEY to Loom's key, or name a file that holds it with --key-file."
_OF_SESSION = "session_id = CAST(? AS TEXT)"
_DERIVED = {"rowid": "rowid", "raw_id": "CAST(id AS BLOB)"}


class LoomSession(NamedTuple):
    raw_id: bytes  # which finds its rows even if it is not UTF-8
    id: str
    name: str = ""
    user_id: str = ""
    agent_id: str = ""  # a name or a UUID
    parent_session_id: str = ""
    context_json: str = ""
    created_at: float = 0
    updated_at: float = 0
    total_cost_usd: float = 0
    deleted_at: str = ""


class LoomMessage(NamedTuple):
    rowid: int
    role: str
    content: str = ""
    tool_calls_json: str = ""
    tool_use_id: str = ""
    tool_result_json: str = ""
    agent_id: str = ""
    model: str = ""
    timestamp: float = 0
    cost_usd: float = 0
    turn: int = 0  # 0 in rows from before Loom counted turns
    folded: int = 0
    deleted_at: str = ""


class LoomSnapshot(NamedTuple):
    snapshot_type: str
    content: str


class Inventory(NamedTuple):
    """What Treadle's own store holds already."""

    agents: set[str]
    sessions: dict[SessionKey, str | None]  # if it was imported, up to which of Loom's messages
    deleted: set[SessionKey]  # those of them that can be restored


class _LoomAgent(NamedTuple):
    id: str
    name: str


class LoomDatabase:
    """Every method raises TreadleError: DATA_LOSS if what it reads is damaged."""

    def __init__(self, path: Path, key: DatabaseKey | None) -> None:
        self._path, self._key, self.has_bad_text = path, key, False
        self._connect()
        try:
            self._columns = {
                table: {row[1] for row in self._query(f"PRAGMA table_info({table})")}
                for table in ("sessions", "messages", "memory_snapshots", "agents")
            }
            if not (
                "id" in self._columns["sessions"] and "session_id" in self._columns["messages"]
            ):
                raise _unusable(f"{path} holds no Loom sessions. Name loom.db in Loom's folder.")
        except BaseException:
            self.close()
            raise

    def sessions(self) -> list[LoomSession]:
        """The oldest first."""
        found: list[LoomSession] = self._rows(LoomSession, "sessions")
        return sorted(found, key=lambda session: session.created_at)

    def messages(self, session: LoomSession) -> list[LoomMessage]:
        """Sets `has_bad_text` if one of them was not UTF-8."""
        self.has_bad_text = False
        return self._rows(LoomMessage, "messages", _OF_SESSION, session.raw_id)

    def snapshots(self, session: LoomSession) -> list[LoomSnapshot]:
        return self._rows(LoomSnapshot, "memory_snapshots", _OF_SESSION, session.raw_id)

    def last_message(self, session: LoomSession) -> int:
        query = f"SELECT coalesce(max(rowid), 0) FROM messages WHERE {_OF_SESSION}"
        return int(self._query(query, session.raw_id)[0][0])

    def agent_names(self) -> dict[str, str]:
        """By Loom's id."""
        return dict(self._rows(_LoomAgent, "agents"))

    def stray_messages(self) -> int:
        """Those whose session is gone."""
        owner = "SELECT 1 FROM sessions WHERE sessions.id = session_id"
        return int(self._query(f"SELECT count(*) FROM messages WHERE NOT EXISTS ({owner})")[0][0])

    def close(self) -> None:
        self._source.close()

    def _rows(self, shape: Any, table: str, where: str = "1", *values: bytes) -> list[Any]:
        """A column that is missing, null or of the wrong type reads as empty."""
        if not (present := self._columns[table]):
            return []
        types: Mapping[str, type] = shape.__annotations__
        columns = ", ".join(
            _DERIVED.get(name) or (_cast(name, kind) if name in present else "NULL")
            for name, kind in types.items()
        )
        query = f"SELECT {columns} FROM {table} WHERE {where} ORDER BY rowid"
        return [shape(*map(_typed, row, types.values())) for row in self._query(query, *values)]

    def _query(self, query: str, *values: bytes) -> list[Any]:
        try:
            rows, damage = self._source.db.execute(query, values).fetchall(), None
        except (SqliteError, MemoryError) as error:  # SQLCipher reports a bad page as either
            rows, damage = [], error
        if self._source.is_outdated:
            message = f"{self._path} changed while it was read. Run the import again."
            raise TreadleError(Code.ABORTED, message)
        if damage:
            self.close()
            self._connect()  # after one bad page, SQLCipher refuses the good ones too
            message = f"Cannot read {self._path}: {damage}. Import from a backup of it."
            raise TreadleError(Code.DATA_LOSS, message)
        return rows

    def _connect(self) -> None:
        self._source: Untouched = _open(self._path, self._key)
        self._source.db.text_factory = self._text

    def _text(self, data: bytes) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError:
            self.has_bad_text = True
            return data.decode(errors="replace")


def find_loom_key(
    file: Path | None, spec: SqliteSpec, environ: Mapping[str, str]
) -> DatabaseKey | None:
    """Loom's own places come last, as they also give Treadle's store its key."""
    if file:
        return keys.read_key_file(file)
    secrets = {name: environ.get(name, "") for name in ("TREADLE_IMPORT_KEY", "LOOM_DB_KEY")}
    secrets["storage.sqlite.encryption_key"] = spec.encryption_key
    return next(
        (keys.key_from(secret, origin) for origin, secret in secrets.items() if secret), None
    )


def read_inventory(path: Path, key: DatabaseKey | None) -> Inventory:
    """Raises StartupError."""
    with closing(look_at_store(path, key)) as store:
        try:
            return inventory_in(store.db, has_deletion=schema_version(store.db) >= HAS_DELETION)
        except SqliteError as error:
            raise StartupError(f"Cannot read {path}: {error}. Run `treadle db verify`.") from None


def inventory_in(db: Connection, *, has_deletion: bool) -> Inventory:
    agents = {name for (name,) in db.execute("SELECT name FROM agents WHERE NOT retired")}
    query = f"SELECT owner, id, metadata ->> '{LAST_MESSAGE}' FROM sessions"
    sessions = {SessionKey(*row[:2]): row[2] for row in db.execute(query)}
    deleted = db.execute(f"SELECT owner, id FROM sessions WHERE {DELETED}") if has_deletion else ()
    return Inventory(agents, sessions, {SessionKey(*row) for row in deleted})


def _open(path: Path, key: DatabaseKey | None) -> Untouched:
    try:
        if is_plain(path):
            return Untouched(path)
        if key is None:
            raise _unusable(f"{path} is encrypted, or is no SQLite database. {_HOW_TO_GIVE}")
        # Unlike Treadle, Loom takes even 64 hex digits for a passphrase.
        return Untouched(path, "PRAGMA key = '{}'".format(key.secret.replace("'", "''")))
    except OSError as error:
        raise _unusable(f"Cannot read {path}: {error.strerror}.") from None
    except SqliteError as error:
        if key and "not a database" in str(error):
            why = f"The key from {key.origin} does not open {path}, or the file is damaged."
            raise _unusable(f"{why} {_HOW_TO_GIVE}") from None
        fix = "Stop Loom and try again" if "locked" in str(error) else "Import from a backup of it"
        raise _unusable(f"Cannot open {path}: {error}. {fix}.") from None


def _cast(column: str, kind: type) -> str:
    return f"CAST({column} AS TEXT)" if kind is str else column


def _typed(value: object, kind: type) -> object:
    if kind in (str, bytes):
        return value or kind()
    return kind(value) if isinstance(value, int | float) and math.isfinite(value) else 0


def _unusable(message: str) -> TreadleError:
    return TreadleError(Code.INVALID_ARGUMENT, message)
