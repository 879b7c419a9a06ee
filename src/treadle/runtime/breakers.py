"""Circuit breakers: a tool or a model that keeps failing is left alone for a while."""

import time
from collections import OrderedDict
from collections.abc import Hashable

from treadle.spec.llm import RateLimitSpec
from treadle.spec.tools import ExecutorSpec

_MOST = 10_000


class Breakers:
    def __init__(self) -> None:
        self._faults: OrderedDict[Hashable, tuple[int, float]] = OrderedDict()  # count, last time

    def wait_for(self, key: Hashable, settings: ExecutorSpec | RateLimitSpec) -> float:
        """Seconds until a call may go through. After the wait, one call tries for all."""
        faults, at = self._faults.get(key, (0, 0.0))
        if faults < settings.breaker_failures:
            return 0
        if (wait := at + settings.breaker_seconds - time.monotonic()) > 0:
            return wait
        self._faults[key] = faults, time.monotonic()
        return 0

    def record(self, key: Hashable, *, is_fault: bool) -> None:
        faults, _ = self._faults.pop(key, (0, 0.0))
        if is_fault:
            self._faults[key] = faults + 1, time.monotonic()
            if len(self._faults) > _MOST:
                self._faults.popitem(last=False)
