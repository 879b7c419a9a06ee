"""A turn's time limit, which does not run while it waits for a person."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[], None] | None = None
        self._left, self._pauses = 0.0, 0
        self.was_paused = False

    def start(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._left, self._on_expiry = seconds, on_expiry
        self._run()

    def stop(self) -> None:
        self._on_expiry = None
        self._halt()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self.was_paused = True
        self._halt()
        try:
            yield
        finally:
            self._pauses -= 1
            self._run()

    def _run(self) -> None:
        if self._on_expiry and not self._pauses:
            self._timer = asyncio.get_running_loop().call_later(self._left, self._on_expiry)

    def _halt(self) -> None:
        if self._timer:
            self._left = self._timer.when() - asyncio.get_running_loop().time()
            self._timer.cancel()
            self._timer = None
