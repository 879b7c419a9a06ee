"""`treadle keys` on the store itself, which the database key is enough for."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

from treadle.api.access.desk import KeyDesk
from treadle.api.access.keyring import FRESH_SECONDS
from treadle.cli.output import CommandError, note
from treadle.core.identity import AuditEvent
from treadle.spec.settings import Settings
from treadle.store.api_keys import KeyStore
from treadle.store.audit import AuditStore
from treadle.store.keys import find_key
from treadle.store.opening import FILE_NAME, FolderLocked, is_unmade, lock_folder
from treadle.store.sqlite import SqliteDatabase

_AUDITED = ("CreateKey", "RevokeKey")


async def on_store(settings: Settings, rpc: str, request: Any) -> Any:

    path = settings.data / FILE_NAME
    is_new = is_unmade(path)
    if is_new and rpc != "CreateKey":
        raise CommandError(f"There is no store at {path}. Name it with --dir or --data.")
    with ExitStack() as stack:
        try:
            is_guest = not stack.enter_context(lock_folder(settings.data))
        except FolderLocked:
            is_guest = True
        key = find_key(settings.spec.storage.sqlite, settings.environ, path, may_make=not is_guest)
        database = SqliteDatabase(path, key, is_guest=is_guest)
        try:
            reply = await getattr(KeyDesk(KeyStore(database)), rpc)(request)
            if rpc in _AUDITED:
                target = f"user={reply.key.user} key={reply.key.id}"
                event = AuditEvent(0, time.time(), "", "", "", rpc, target, "ok", "the store")
                await AuditStore(database).add(event)
        finally:
            await database.aclose()
    if rpc in _AUDITED:
        if is_guest:
            note(f"Changed the store {path}.", dim=True)
        else:
            what = "Made the new store" if is_new else "Changed the store"
            why = "No server is running on it, and a server with other data is not affected."
            note(f"{what} {path}. {why}", fg="yellow")
        await asyncio.sleep(FRESH_SECONDS * is_guest)  # by when the server goes by it
    return reply
