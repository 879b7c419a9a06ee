"""The bounded set of threads that synchronous tools run in."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from treadle.core.tasks import begin_in_thread
from treadle.core.tool import ToolError

T = TypeVar("T")
_WAIT_SECONDS = 10


class ToolThreads:
    """A thread counts until it ends, also after its call was cancelled."""

    def __init__(self, limit: int) -> None:
        self._limit, self._free = limit, asyncio.Semaphore(limit)

    async def run(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                await self._free.acquire()
        except TimeoutError:
            raise ToolError(
                f"busy: all {self._limit} limits.tool_threads are in use. The tool did not run."
            ) from None
        try:
            running = begin_in_thread(work)
        except RuntimeError:  # the system has no more threads
            self._free.release()
            raise
        running.add_done_callback(self._release)
        return await asyncio.shield(running)

    def _release(self, running: asyncio.Future[T]) -> None:
        self._free.release()
        running.exception()  # which asyncio would log, with its text, if its caller is gone
