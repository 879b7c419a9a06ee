"""The servers that share a store. This one stands for a server that is alone with its own."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from treadle.core.errors import TreadleError
from treadle.core.signal import Signal

LOCK_LOST = "lock_lost"
SESSIONS = "sessions"  # the topic whose names are their numbers
Hearer = Callable[[str | None], None]  # None says that anything may have changed


class Fleet:
    is_shared = False
    number = 0  # of this replica; no other has it, or ever had

    async def join(self) -> None:
        """Raises TreadleError."""

    async def is_alive(self, replica: int) -> bool:
        return replica == self.number

    async def has_elders(self) -> bool:
        """Whether a replica that joined before this one is alive."""
        return False

    def tell(self, topic: str, name: str = "") -> None:
        """The other replicas, that something has changed in the store. It is only a hint."""

    def hear(self, topic: str, hearer: Hearer) -> None:
        """It is called on the event loop, and must be quick."""

    def hidden(self, content: bytes) -> str:
        """As a name to tell, which the database cannot read."""
        raise NotImplementedError

    def revealed(self, name: str) -> bytes:
        raise NotImplementedError

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[None]:
        """Waits until no other replica does. Losing it cancels the block, with a TreadleError."""
        yield

    async def alone(self, name: str, chore: Callable[[], Awaitable[None]]) -> None:
        """On one replica at a time. If that one goes, another begins it again."""
        while True:
            try:
                async with self.holding(name):
                    return await chore()
            except TreadleError as error:
                if error.cause != LOCK_LOST:
                    raise


class Signals:
    """A signal for each name, which reaches the readers on every replica."""

    def __init__(self, fleet: Fleet, topic: str) -> None:
        self._fleet, self._topic = fleet, topic
        self._signals: WeakValueDictionary[str, Signal] = WeakValueDictionary()
        fleet.hear(topic, self.fire_here)

    def of(self, name: str) -> Signal:
        """It lives for as long as a reader holds it."""
        return self._signals.setdefault(name, Signal())

    def fire(self, name: str) -> None:
        self.fire_here(name)
        self._fleet.tell(self._topic, name)

    def fire_here(self, name: str | None = None) -> None:
        """With no name, all of them."""
        for signal in list(self._signals.values()) if name is None else [self.of(name)]:
            signal.fire()
