"""What only this process knows of topics and shared memory: who waits, and how much is used."""

import time
from collections import Counter, OrderedDict

from treadle.core.errors import Code, TreadleError
from treadle.store.fleet import Signals

MOST_STREAMS = 100  # of one user and kind
_COUNTED = 20_000


class Presence:
    def __init__(self, changes: Signals) -> None:
        self.changes = changes  # by owner
        self._counts: OrderedDict[tuple[str, object], Counter[str]] = OrderedDict()
        self._is_closed = False

    def count(self, owner: str, subject: object, what: str) -> None:
        counts = self._counts.setdefault((owner, subject), Counter())
        counts[what] += 1
        counts["at_ms"] = int(time.time() * 1000)
        self._counts.move_to_end((owner, subject))
        if len(self._counts) > _COUNTED:
            self._counts.popitem(last=False)

    def counts(self, owner: str, subject: object) -> Counter[str]:
        return self._counts.get((owner, subject), Counter())

    def forget(self, owner: str) -> None:
        for key in [key for key in self._counts if key[0] == owner]:
            del self._counts[key]

    def refuse_if_closed(self) -> None:
        if self._is_closed:
            raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.")

    def close(self) -> None:
        """Readers end once they have caught up."""
        self._is_closed = True
        self.changes.fire_here()


def require_room(streams: int) -> None:
    if streams >= MOST_STREAMS:
        message = f"A user may have {MOST_STREAMS} such streams open. Close one."
        raise TreadleError(Code.RESOURCE_EXHAUSTED, message)
