"""The one retry layer, around any provider."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count

from msgspec import Struct

from treadle.core.errors import ProviderError
from treadle.core.model import ModelEvent, ModelRequest, Provider, Waiting
from treadle.spec.llm import RateLimitSpec


class Retrying(Struct, frozen=True):
    provider: Provider
    terms: RateLimitSpec

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        retries, longest = self.terms.max_retries, self.terms.max_wait_seconds
        for attempt in count():
            try:
                async with aclosing(self.provider.stream(request)) as events:
                    async for event in events:
                        yield event
                return
            except ProviderError as error:
                asked = error.retry_after or 0
                if not error.may_pass or attempt >= retries or asked > longest:
                    raise
                backoff = min(self.terms.retry_backoff_ms / 1000 * 2**attempt, longest)
                # Those who were told the same wait must not all come back at the same moment.
                wait = max(
                    asked + backoff * random.uniform(0, 0.5), backoff * random.uniform(0.5, 1)
                )
                until = time.monotonic() + wait
                yield Waiting(f"{error.problem}. Trying again in {wait:.1f} s.", error, wait)
                await asyncio.sleep(until - time.monotonic())

    async def aclose(self) -> None:
        await self.provider.aclose()
