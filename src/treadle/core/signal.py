import asyncio


class Signal:
    """Wakes readers and carries nothing, so a slow reader costs no memory."""

    def __init__(self) -> None:
        self._next: asyncio.Event | None = None

    def next(self) -> asyncio.Event:
        """Take this before reading, and wait on it after: then no change is missed."""
        self._next = self._next or asyncio.Event()
        return self._next

    def fire(self) -> None:
        if self._next:
            self._next.set()
            self._next = None
