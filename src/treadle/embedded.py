"""A server inside the caller's own asyncio program."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from treadle.api.listeners import listening
from treadle.app import log_warnings, running
from treadle.client import Client
from treadle.core.errors import StartupError
from treadle.core.tasks import in_daemon_thread
from treadle.spec.problems import SpecError
from treadle.spec.server import DATABASE
from treadle.spec.settings import load_settings
from treadle.store.marker import require_named_store

StrPath = str | os.PathLike[str]


@asynccontextmanager
async def embed(
    folder: StrPath = ".",
    *,
    data: StrPath | None = None,
    config: StrPath | None = None,
    database: str | None = None,
) -> AsyncIterator[Client]:
    """Run the agents of a folder, as `treadle serve` does, and yield a client of them.

    It opens no port and takes no signal. Leaving the block drains. Raises StartupError.
    """
    data = data or os.environ.get("TREADLE_DATA")
    config = config or os.environ.get("TREADLE_CONFIG")
    root, store, file = Path(folder), Path(data) if data else None, Path(config) if config else None
    if not await in_daemon_thread(root.is_dir):
        raise StartupError(f"{root} is not a folder. Name the one that holds agents/.")
    if database == "":
        raise StartupError("database is empty. Give a postgresql:// URL, or None.")
    flags = {DATABASE: database} if database else {}
    try:
        settings = await in_daemon_thread(lambda: load_settings(root, store, file, flags))
    except SpecError as error:
        raise StartupError(str(error)) from None
    await in_daemon_thread(lambda: require_named_store(settings))
    log_warnings(settings)
    with tempfile.TemporaryDirectory(prefix="treadle-") as private:  # mode 0700
        async with (
            running(settings) as engine,
            listening(engine, socket=Path(private, "socket")) as addresses,
            Client(addresses.grpc, tls=False) as client,
        ):
            yield client
