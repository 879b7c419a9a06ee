"""An embedding model inside the server process. Importing this needs no extra."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.core.errors import Fault, ProviderError
from treadle.core.tasks import cancel_and_wait, in_daemon_thread
from treadle.providers.local.extra import importing_extra
from treadle.providers.local.threads import run_in

if TYPE_CHECKING:
    from treadle.providers.local.encoder import Encoder


class LocalEmbedder:
    def __init__(self, model: str, root: Path) -> None:
        self._model, self._root = model, root
        self._loading: asyncio.Task[Encoder] | None = None
        # Two, so that a query never waits behind a batch.
        self._for_one = ThreadPoolExecutor(1, "embed-query")
        self._for_many = ThreadPoolExecutor(1, "embed")

    async def numbers(self, texts: Sequence[str]) -> list[list[float]]:
        loading = self._loading
        if loading is None or (loading.done() and loading.exception()):
            loading = self._loading = asyncio.create_task(self._load())
        await asyncio.wait([loading])  # which goes on if the caller gives up
        threads = self._for_one if len(texts) == 1 else self._for_many
        try:
            return await run_in(threads, partial(loading.result().encode, texts))
        except ProviderError:
            raise
        except Exception as error:  # its words could quote a text
            problem = f"{self._model} does not work as an embedding model ({type(error).__name__})"
            raise ProviderError(Fault.SETUP, problem) from None

    async def aclose(self) -> None:
        await cancel_and_wait(filter(None, [self._loading]))
        for threads in (self._for_one, self._for_many):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _load(self) -> "Encoder":
        await run_in(self._for_many, _import)
        from treadle.providers.local.encoder import Encoder, folder_of

        folder = await in_daemon_thread(lambda: folder_of(self._model, self._root))
        return await run_in(self._for_many, lambda: Encoder(folder))


def _import() -> None:
    with importing_extra():
        import treadle.providers.local.encoder  # noqa: F401
