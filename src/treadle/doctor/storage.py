"""The key, the store and its disk. It blocks."""

import os
import shlex
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from treadle.core.errors import StartupError
from treadle.core.units import size_text
from treadle.doctor.findings import Finding, from_message
from treadle.spec.settings import Settings
from treadle.store.census import room_for
from treadle.store.connection import schema_version
from treadle.store.finding import other_scheme, require_psycopg
from treadle.store.installed import require_offered
from treadle.store.keys import DatabaseKey, find_key, key_file_to_make
from treadle.store.marker import require_named_store
from treadle.store.migrations import MIGRATIONS
from treadle.store.opening import FILE_NAME, is_unmade
from treadle.store.untouched import is_locked, look_at_store

_CHECK_SECONDS = 20
_ANOTHER_FOLDER = "Give this user the right to, or choose another folder with --data."
_RESTORE = "Stop the server, run `treadle db verify`, and then `treadle db restore BACKUP`."


def check_storage(settings: Settings) -> Iterator[Finding]:
    spec, path = settings.spec.storage.sqlite, settings.data / FILE_NAME
    is_postgres = settings.spec.storage.is_postgres
    try:
        if scheme := other_scheme(settings):
            require_offered(scheme)
            message = f"A package keeps the {scheme}:// store, which is not checked here."
            yield Finding(
                "store", "warning", message, "Start the server, and run `treadle status`."
            )
            return
        require_psycopg() if is_postgres else require_named_store(settings)
    except StartupError as error:
        yield from_message("store", "error", str(error), "")
        return
    try:
        new_file = key_file_to_make(spec, settings.environ, path)
        key = None if new_file else find_key(spec, settings.environ, path, may_make=False)
    except (StartupError, OSError) as error:
        fix = "Correct the path or its permissions, or set TREADLE_DB_KEY."
        yield from_message("key", "error", str(error), fix)
    else:
        yield from _check_new_key(new_file) if new_file else _check_key(key, settings.data)
        if not (is_postgres or is_unmade(path)):
            yield from _check_store(path, key)
    yield from _check_shared(settings) if is_postgres else _check_folder(path)


def _check_shared(settings: Settings) -> Iterator[Finding]:
    from treadle.doctor.postgres import check_postgres

    yield from check_postgres(settings)
    if not (is_locked(settings.data) or _may_write(settings.data)):
        yield Finding("store", "error", f"Cannot write in {settings.data}.", _ANOTHER_FOLDER)


def _check_new_key(file: Path) -> Iterator[Finding]:
    if _may_write(file.parent):
        yield Finding("key", "ok", f"There is none yet. The first start makes {file}.")
    else:
        fix = "Set TREADLE_DB_KEY to a key from `openssl rand -hex 32`."
        yield Finding("key", "error", f"There is none, and {file} cannot be made.", fix)


def _check_key(key: DatabaseKey | None, data: Path) -> Iterator[Finding]:
    if key is None:
        fix = "Unless the disk is encrypted, give storage.sqlite.encrypt its default, true."
        yield Finding("key", "warning", "Conversations are stored as plain text.", fix)
        return
    yield Finding("key", "ok", f"It comes from {key.origin}.")
    if not os.path.isfile(key.origin):
        return
    file = Path(key.origin)
    if (mode := file.stat().st_mode & 0o777) & 0o077:
        message = f"Other users have access to {file}: its mode is {mode:04o}."
        yield Finding("key", "warning", message, f"Run `chmod 600 {shlex.quote(str(file))}`.")
    if file.resolve().is_relative_to(data.resolve()):
        message = f"{file} lies beside the data, so whoever copies the folder can read it all."
        yield Finding("key", "warning", message, "Move it, and set TREADLE_DB_KEY_FILE to match.")


def _check_store(path: Path, key: DatabaseKey | None) -> Iterator[Finding]:
    try:
        store = look_at_store(path, key)
    except StartupError as error:
        yield from_message("store", "error", str(error), f"Check its permissions. Else: {_RESTORE}")
        return
    with closing(store):
        version, damage = schema_version(store.db), store.damage(_CHECK_SECONDS)
    upgrade = f", which the next start makes {len(MIGRATIONS)}" if version < len(MIGRATIONS) else ""
    opens = "The key opens" if key else "Treadle can open"
    yield Finding("store", "ok", f"{opens} {path}. Its format is {version}{upgrade}.")
    if damage is None:
        message = f"The quick check did not finish in {_CHECK_SECONDS} s, or was disturbed."
        yield Finding("store", "warning", message, "Run `treadle db verify`.")
    elif damage:
        yield Finding("store", "error", f"It is damaged: {' '.join(damage.split())}.", _RESTORE)
    else:
        yield Finding("store", "ok", "The quick check finds no damage.")


def _check_folder(path: Path) -> Iterator[Finding]:
    folder, room = path.parent, room_for(path)
    if is_locked(folder):
        yield Finding("store", "ok", f"A server holds the lock on {folder}.")
    elif not _may_write(folder) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        yield Finding("store", "error", f"Cannot write in {folder}.", _ANOTHER_FOLDER)
    elif not is_unmade(path):
        yield Finding("store", "ok", f"No server holds the lock on {folder}.")
    else:
        yield Finding("store", "ok", f"There is none yet. The first start makes {path}.")
    message = f"{size_text(room.free)} is free, and the store takes {size_text(room.size)}."
    if room.is_low:
        fix = "Make room, see `treadle db prune --idle-days 30 --dry-run`, or move --data."
        yield Finding("disk", "error" if room.is_full else "warning", message, fix)
    else:
        yield Finding("disk", "ok", message)


def _may_write(folder: Path) -> bool:
    """Or make it."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
