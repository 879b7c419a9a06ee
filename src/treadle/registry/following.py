"""When to look at the files again: on an event, once a change has settled, and now and then."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from treadle.core.errors import TreadleError
from treadle.core.logs import log, log_bug
from treadle.core.tasks import in_daemon_thread, uninterrupted
from treadle.registry.registry import Registry
from treadle.registry.watcher import Watcher

_EVENT_GAP_SECONDS = 0.01
_RETRY_SECONDS = 0.5  # whatever events come, of which the failure's log line may be one


async def follow_files(registry: Registry[Any], poll_seconds: float) -> None:
    """Runs until cancelled."""
    loop, changed, folder = asyncio.get_running_loop(), asyncio.Event(), registry.folder
    watcher = Watcher(folder.root, lambda: loop.call_soon_threadsafe(changed.set))
    aimed_at, due, next_poll = None, None, 0.0
    registry.store.on_change(changed.set)
    try:
        while True:
            if is_thorough := not due or changed.is_set() or time.monotonic() >= next_poll:
                next_poll = time.monotonic() + poll_seconds
            changed.clear()  # before the scan, so that an edit during it earns another
            due, pause = None, min(poll_seconds, _RETRY_SECONDS)
            try:
                due = await registry.catch_up(is_thorough=is_thorough)
                if aimed_at != folder.version:
                    aimed_at = folder.version
                    await in_daemon_thread(partial(watcher.aim_at, list(folder.paths)))
                if await uninterrupted(in_daemon_thread(watcher.refresh)):
                    changed.set()
                pause = _EVENT_GAP_SECONDS
            except TreadleError as error:
                if not (registry.store.is_shared and error.cause == "store_failed"):
                    log.error("cannot reload; will try again", why=error.loggable)
            except Exception as error:
                log_bug("cannot reload; will try again", error)
            await asyncio.sleep(pause)
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic() if due else poll_seconds):
                    await changed.wait()
    finally:
        await uninterrupted(in_daemon_thread(watcher.close))
