"""A token bucket."""

from dataclasses import dataclass


@dataclass(slots=True)
class Bucket:
    """It may go into debt, so those who wait out their share go in the order of their arrival."""

    per_second: float
    capacity: float
    _used: float = 0
    _at: float = 0

    def take(self, amount: float, now: float) -> float:
        """Returns the seconds until the amount is covered. A negative amount gives back."""
        used = max(self._used - (now - self._at) * self.per_second, 0)
        self._used, self._at = max(used + amount, 0), now
        return max(self._used - self.capacity, 0) / self.per_second
