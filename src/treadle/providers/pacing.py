"""Keeping calls within a quota, so that they wait here and are not refused there."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Protocol

from msgspec import Struct

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Finished, ModelEvent, ModelRequest, Provider, Waiting
from treadle.core.rates import Bucket
from treadle.core.tasks import uninterrupted
from treadle.spec.llm import RateLimitSpec

_TOLD_SECONDS = 0.1  # a shorter wait is not worth an event
Needs = Sequence[tuple[Bucket, float]]


class SharedRates(Protocol):
    async def take(self, name: str, needs: Needs) -> float | None:
        """From buckets that all replicas share. None if they are out of reach."""


class QueueFull(ProviderError):
    """Our own refusal: it says nothing of the provider, and no retry follows."""

    def __init__(self, problem: str) -> None:
        super().__init__(Fault.RATE_LIMIT, problem, retry_after=math.inf)


class Quota:
    """Shared by all who call one model of one account under the same limits."""

    def __init__(self, limits: RateLimitSpec, name: str) -> None:
        self.name = name  # the same on every replica. It may hold the account's key
        self.requests: list[Bucket] = []
        if limits.requests_per_second:
            self.requests.append(Bucket(limits.requests_per_second, limits.burst_capacity))
        if limits.min_delay_ms:
            self.requests.append(Bucket(1000 / limits.min_delay_ms, 1))
        per_minute = limits.tokens_per_minute
        self.tokens = Bucket(per_minute / 60, per_minute) if per_minute else None

    @staticmethod
    def terms(limits: RateLimitSpec) -> tuple[object, ...]:
        """Empty if nothing is limited."""
        rates = limits.requests_per_second, limits.tokens_per_minute, limits.min_delay_ms
        return (*rates, limits.burst_capacity) if any(rates) and not limits.disabled else ()


class Paced(Struct, frozen=True):
    provider: Provider
    quota: Quota
    longest_wait: float
    rates: SharedRates | None

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        tokens, needs = self.quota.tokens, [(bucket, 1.0) for bucket in self.quota.requests]
        if tokens:
            needs.append((tokens, min(request.rough_tokens(), tokens.capacity)))
        wait, rates = await self._take(needs, self.rates)
        try:
            if wait > self.longest_wait:
                problem = (
                    f"The queue for {request.settings.provider} is {wait:.0f} s long under "
                    "llm.rate_limit, which is more than its queue_timeout_seconds"
                )
                raise QueueFull(problem)
            if wait > _TOLD_SECONDS:
                yield Waiting(f"Waiting {wait:.1f} s to keep within the rate limit.", seconds=wait)
            await asyncio.sleep(wait)
        except BaseException:
            await uninterrupted(self._take([(each, -amount) for each, amount in needs], rates))
            raise
        async with aclosing(self.provider.stream(request)) as events:
            async for event in events:
                if tokens and isinstance(event, Finished) and event.usage.total:
                    more = [(bucket, 0.0) for bucket in self.quota.requests]
                    await self._take([*more, (tokens, event.usage.total - needs[-1][1])], rates)
                yield event

    async def aclose(self) -> None:
        await self.provider.aclose()

    async def _take(
        self, needs: Needs, rates: SharedRates | None
    ) -> tuple[float, SharedRates | None]:
        """Returns the wait, and where it was counted, which is where a correction belongs."""
        if rates and (wait := await rates.take(self.quota.name, needs)) is not None:
            return wait, rates
        now = time.monotonic()
        return max(bucket.take(amount, now) for bucket, amount in needs), None
