"""A worker's process. Its orders come on standard input, where `ps` does not show a password."""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import BinaryIO

import msgspec

from treadle.cli.serve import loaded_server
from treadle.core.errors import StartupError
from treadle.spec.problems import SpecError
from treadle.spec.settings import Settings, load_settings

REFUSAL = b"Treadle's worker cannot start: "  # on standard output, before the reason


class Orders(msgspec.Struct, frozen=True):
    root: bytes
    data: bytes
    config: bytes
    flags: dict[str, str]
    store: str


def store_of(settings: Settings) -> str:
    """Equal for those that share a store."""
    storage = settings.spec.storage
    where = {"dsn", "host", "port", "database", "schema_"}
    return storage.postgres.model_dump_json(include=where) if storage.is_postgres else ""


def main() -> None:
    from_parent = open(os.dup(0), "rb")  # noqa: SIM115
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)  # for tools and their children
    if not (line := from_parent.readline()):
        sys.exit(1)
    threading.Thread(target=_die_with_parent, args=[from_parent], daemon=True).start()
    serve = loaded_server()
    try:
        serve(_settings(msgspec.json.decode(line, type=Orders)))
    except (SpecError, StartupError) as error:
        sys.stdout.flush()
        os.write(1, REFUSAL + os.fsencode(str(error)))
        sys.exit(1)


def _settings(orders: Orders) -> Settings:
    root, data, config = (
        Path(os.fsdecode(each)) for each in (orders.root, orders.data, orders.config)
    )
    settings = load_settings(root, data, config if orders.config else None, orders.flags)
    if store_of(settings) != orders.store:
        raise StartupError("The server's file names another store now. Restart the whole server.")
    return settings


def _die_with_parent(from_parent: BinaryIO) -> None:
    """As a server that is alone would have, had it been killed."""
    os.read(from_parent.fileno(), 1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
