"""`treadle keys` on the store itself, which the database key is enough for."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

from treadle.api.access.desk import KeyDesk
from treadle.api.access.keyring import FRESH_SECONDS
from treadle.cli.output import note
from treadle.core.identity import AuditEvent
from treadle.spec.settings import Settings
from treadle.store.api_keys import KeyStore
from treadle.store.audit import AuditStore
from treadle.store.choosing import open_database
from treadle.store.database import Database
from treadle.store.finding import has_store, no_store
from treadle.store.keys import find_key
from treadle.store.opening import FILE_NAME, FolderLocked, lock_folder
from treadle.store.sqlite import SqliteDatabase

_AUDITED = ("CreateKey", "RevokeKey")


async def on_store(settings: Settings, rpc: str, request: Any) -> Any:
    is_new = not has_store(settings)
    if is_new and rpc != "CreateKey":
        raise no_store(settings)
    with ExitStack() as stack:
        database, is_guest = _opened(settings, stack)
        try:
            reply = await getattr(KeyDesk(KeyStore(database)), rpc)(request)
            if rpc in _AUDITED:
                target = f"user={reply.key.user} key={reply.key.id}"
                event = AuditEvent(0, time.time(), "", "", "", rpc, target, "ok", "the store")
                await AuditStore(database).add(event)
        finally:
            await database.aclose()
    if rpc in _AUDITED:
        if is_guest and not is_new:
            note(f"Changed the store {database.location}.", dim=True)
        else:
            what = "Made the new store" if is_new else "Changed the store"
            why = "No server is running on it, and a server with other data is not affected."
            note(f"{what} {database.location}. {why}", fg="yellow")
        await asyncio.sleep(FRESH_SECONDS * is_guest)  # by when the server goes by it
    return reply


def _opened(settings: Settings, stack: ExitStack) -> tuple[Database, bool]:
    """And whether a server may be running on it."""
    if settings.spec.storage.is_postgres:
        return open_database(settings), True
    try:
        is_guest = not stack.enter_context(lock_folder(settings.data))
    except FolderLocked:
        is_guest = True
    path = settings.data / FILE_NAME
    key = find_key(settings.spec.storage.sqlite, settings.environ, path, may_make=not is_guest)
    return SqliteDatabase(path, key, is_guest=is_guest), is_guest
