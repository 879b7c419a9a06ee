"""Finding, or making, the database key."""

import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.spec.storage import SqliteSpec
from treadle.store.drafts import sync

_RAW = re.compile("[0-9a-fA-F]{64}")
_HOW_TO_GIVE = "Set TREADLE_DB_KEY to the key, or TREADLE_DB_KEY_FILE to a file that holds it."


@dataclass(frozen=True)
class DatabaseKey:
    secret: str = field(repr=False)
    origin: str

    @property
    def value(self) -> str:
        """As SQLCipher takes it."""
        is_raw = _RAW.fullmatch(self.secret)
        return f"x'{self.secret.lower()}'" if is_raw else self.secret

    @property
    def pragma(self) -> str:
        # A pragma takes no bound parameters.
        return "PRAGMA key = '{}'".format(self.value.replace("'", "''"))


def find_key(
    spec: SqliteSpec, environ: Mapping[str, str], database: Path, *, may_make: bool = True
) -> DatabaseKey | None:
    """None only if plain text was asked for."""
    given = _given_key(spec, environ)
    if not spec.encrypt:
        if given:
            raise StartupError(
                f"storage.sqlite.encrypt is false, but {given.origin} gives a key. Drop one."
            )
        return None
    if given:
        return given
    if not (path := _default_file(environ)).exists():
        if not may_make:
            raise StartupError(f"There is no database key at {path}. {_HOW_TO_GIVE}")
        _require_safe_to_make(path, environ, database)
        _make_key_file(path)
    return read_key_file(path)


def key_file_to_make(spec: SqliteSpec, environ: Mapping[str, str], database: Path) -> Path | None:
    """Where `find_key` would make a key, if it would. Raises StartupError if it would refuse to."""
    if not spec.encrypt or _given_key(spec, environ) or (path := _default_file(environ)).exists():
        return None
    _require_safe_to_make(path, environ, database)
    return path


def _default_file(environ: Mapping[str, str]) -> Path:
    base = environ.get("XDG_CONFIG_HOME") or platformdirs.user_config_path()
    return Path(base) / "treadle" / "db.key"


def _given_key(spec: SqliteSpec, environ: Mapping[str, str]) -> DatabaseKey | None:
    for name in ("TREADLE_DB_KEY", "LOOM_DB_KEY"):
        if secret := environ.get(name):
            return key_from(secret, name)
    if file := environ.get("TREADLE_DB_KEY_FILE"):
        return read_key_file(Path(file))
    if spec.encryption_key:
        return key_from(spec.encryption_key, "storage.sqlite.encryption_key")
    return None


def key_from(secret: str, origin: str) -> DatabaseKey:
    """The same secret is the same key, with or without the line end that a file adds."""
    # Only a passphrase can mean its spaces.
    secret = secret.strip() if _RAW.fullmatch(secret.strip()) else secret.strip("\r\n")
    if not secret.strip():
        raise StartupError(f"The key in {origin} is empty. Make one with: openssl rand -hex 32")
    if re.search("[\0\ud800-\udfff]", secret):
        raise StartupError(f"The key in {origin} is not UTF-8 text. Write it as 64 hex digits.")
    return DatabaseKey(secret, origin)


def read_key_file(path: Path) -> DatabaseKey:
    try:
        return key_from(path.read_text("utf-8-sig", "surrogateescape"), str(path))
    except OSError as error:
        raise StartupError(f"Cannot read the key file {path}: {error.strerror}.") from None


def _require_safe_to_make(path: Path, environ: Mapping[str, str], database: Path) -> None:
    if database.exists():
        raise StartupError(f"{database} exists, but its key is not at {path}. {_HOW_TO_GIVE}")
    if environ.get("TREADLE_IN_CONTAINER"):
        raise StartupError(
            "There is no database key, and one made in a container would be lost with it. "
            f"Make one with: openssl rand -hex 32. {_HOW_TO_GIVE}"
        )
    if path.resolve().is_relative_to(database.parent.resolve()):
        raise StartupError(f"A key at {path} would lie beside the data. {_HOW_TO_GIVE}")


def _make_key_file(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # mode 0600
            draft.write(secrets.token_hex(32) + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):  # another server was first, and its key stands
                os.link(draft.name, path)
        sync(path.parent)
    except OSError as error:
        raise StartupError(f"Cannot make {path}: {error.strerror}. {_HOW_TO_GIVE}") from None
    log.warning("made a database key; back it up, as the data is lost without it", file=str(path))
