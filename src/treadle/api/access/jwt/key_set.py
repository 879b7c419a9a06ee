"""The public keys of the moment: cached, refreshed, and kept through an outage."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

from treadle.api.access.jwt.keys import Keys, KeysError
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.tasks import cancel_and_wait

OUTAGE_SECONDS = 3600  # how long after its last reading a set is still believed
PAUSE_SECONDS = 5  # between readings after a failure, and between those that tokens provoke


class KeySet:
    def __init__(
        self,
        label: str,
        read: Callable[[], Coroutine[Any, Any, Keys]],
        fresh_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`read` raises KeysError."""
        self.label, self.read, self._fresh, self._clock = label, read, fresh_seconds, clock
        self._keys: Keys = ()
        self._read_at = self._failed_at = self._provoked_at = -math.inf
        self._error = ""
        self._reading: asyncio.Task[None] | None = None

    async def current(self) -> Keys:
        """The same object for as long as the keys are the same. Raises TreadleError."""
        now = self._clock()
        if (age := now - self._read_at) < self._fresh:
            return self._keys
        if now - self._failed_at >= PAUSE_SECONDS:
            reading = self._begin()
            # A busy server refreshes behind its calls, and so does one in an outage.
            if age >= (OUTAGE_SECONDS if self._error else 2 * self._fresh):
                await asyncio.shield(reading)
        if self._clock() - self._read_at >= OUTAGE_SECONDS:
            raise _unavailable()
        return self._keys

    async def matching(self, algorithm: str, name: str | None) -> tuple[Keys, Keys]:
        """The set, and those of it that may have signed such a token. Raises TreadleError."""
        began, keys = self._clock(), await self.current()
        if found := _among(keys, algorithm, name):
            return keys, found
        last_reading = max(self._read_at, self._failed_at)
        if last_reading < began and began - self._provoked_at >= PAUSE_SECONDS:
            self._provoked_at = began
            self._begin()
        if self._reading:
            await asyncio.shield(self._reading)
        if not (found := _among(self._keys, algorithm, name)) and self._error:
            raise _unavailable()  # the key may be a new one, so the token is not to blame
        return self._keys, found

    async def aclose(self) -> None:
        await cancel_and_wait([self._reading] if self._reading else [])

    def _begin(self) -> asyncio.Task[None]:
        self._reading = self._reading or asyncio.create_task(self._refresh())
        return self._reading

    async def _refresh(self) -> None:
        try:
            keys = await self.read()
        except KeysError as error:
            if str(error) != self._error:
                log.error("the keys for JWTs cannot be read", why=f"{self.label} {error}")
            self._error, self._failed_at = str(error), self._clock()
        else:
            if self._error or keys != self._keys:
                log.info("read the keys for JWTs", source=self.label, usable=len(keys))
            if keys != self._keys:
                self._keys = keys
            self._error, self._read_at = "", self._clock()
        finally:
            self._reading = None


def _among(keys: Keys, algorithm: str, name: str | None) -> Keys:
    return tuple(
        key
        for key in keys
        if key.algorithm == algorithm and (name is None or key.id in (None, name))
    )


def _unavailable() -> TreadleError:
    message = "The server cannot get the issuer's keys, so it cannot check the token. Try again."
    return TreadleError(Code.UNAVAILABLE, message, "jwks_unavailable")
