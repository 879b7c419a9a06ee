"""Token buckets that all replicas take from."""

from collections.abc import Sequence

from treadle.core.errors import TreadleError
from treadle.core.rates import Bucket
from treadle.store.valkey.link import Link, lua

_SCRIPT = lua("rates")


class Rates:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def take(
        self, name: str, needs: Sequence[tuple[Bucket, float]], *, only_now: bool = False
    ) -> float | None:
        """As `Bucket.take` does, or `try_to_take`, from the shared twin of each bucket.

        Returns the longest wait. None while Valkey is away: then the caller counts alone.
        """
        terms = [(bucket.per_second, bucket.capacity, amount) for bucket, amount in needs]
        # Buckets of one name and equal terms would be one, were it not for their order.
        keys = [self._link.cipher.name("rate", name, n, *each[:2]) for n, each in enumerate(terms)]
        numbers = (number for each in terms for number in each)
        try:
            return float(await self._link.run(_SCRIPT, keys, int(only_now), *numbers))
        except TreadleError:
            return None
