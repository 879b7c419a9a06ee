"""A scrape reaches one worker, which asks all of them, each at a socket in its folder."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from treadle.core.errors import StartupError
from treadle.core.logs import log
from treadle.core.tasks import all_of, in_daemon_thread
from treadle.runtime.engine import Engine
from treadle.spec.worker import FOLDER_PREFIX, is_worker, whole_data

_SOCKET = "metrics.socket"
_ANSWER_SECONDS = 3


async def metrics_text(engine: Engine) -> bytes:
    """A worker that does not answer is left out."""
    settings = engine.settings.current
    if not is_worker(settings):
        return await _own_text(engine)
    data = whole_data(settings)
    sockets = await in_daemon_thread(lambda: sorted(data.glob(f"{FOLDER_PREFIX}*/{_SOCKET}")))
    numbers = [each.parent.name.removeprefix(FOLDER_PREFIX) for each in sockets]
    texts = dict(zip(numbers, await all_of(_ask(each.parent) for each in sockets), strict=True))
    return await in_daemon_thread(lambda: _merged(texts))


@asynccontextmanager
async def answering_workers(engine: Engine) -> AsyncIterator[None]:
    """Raises StartupError."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(RuntimeError):  # uvloop's word for a closed connection
            writer.write(await _own_text(engine))

    folder = engine.settings.current.data
    try:
        with _socket_in(folder) as path:
            server = await asyncio.start_unix_server(answer, path)
    except OSError as error:
        raise StartupError(
            f"Cannot make a socket in {folder}: {error.strerror}. Choose another with --data."
        ) from None
    with closing(server):
        yield


async def _own_text(engine: Engine) -> bytes:
    from treadle.telemetry.prometheus import Scrape

    return await in_daemon_thread(Scrape(engine).text)


async def _ask(folder: Path) -> bytes:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            with _socket_in(folder) as path:
                reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                return await reader.read()
    except OSError as error:
        log.debug("a worker gave no metrics", folder=folder.name, why=type(error).__name__)
        return b""


@contextmanager
def _socket_in(folder: Path) -> Iterator[str]:
    """By a short name, as a socket's may have 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
    finally:
        os.close(descriptor)


def _merged(texts: Mapping[str, bytes]) -> bytes:
    from prometheus_client import Metric, generate_latest
    from prometheus_client.parser import text_string_to_metric_families
    from prometheus_client.registry import Collector

    families: dict[str, Metric] = {}
    for worker, text in texts.items():
        for family in text_string_to_metric_families(text.decode()):
            blank = Metric(family.name, family.documentation, family.type)
            families.setdefault(family.name, blank).samples += (
                each._replace(labels={**each.labels, "treadle_worker": worker})
                for each in family.samples
            )

    class Merged(Collector):
        def collect(self) -> Iterator[Metric]:
            return iter(families.values())

    return generate_latest(Merged())
