"""Running scripts in Valkey. After one failure, calls fail at once until a probe succeeds."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from valkey.asyncio import ConnectionPool, Valkey
from valkey.exceptions import ValkeyError

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log
from treadle.core.signal import Signal
from treadle.store.valkey.address import Address
from treadle.store.valkey.cipher import Cipher

AWAY = "valkey_away"
MEANWHILE = "Meanwhile each replica counts rates alone, and shared memory in Valkey is unavailable."
_CONNECTIONS = 16
_ANSWER_SECONDS, _PROBE_SECONDS = 2, 1
# A script that writes, as a Valkey that is full, read-only or bars scripts would answer a PING.
_PROBE = "return redis.call('SET', KEYS[1], '', 'PX', 1000)"
Argument = bytes | str | int | float


@cache
def lua(*names: str) -> str:
    """The files of this folder, as one script. Blocks."""
    folder = files("treadle.store.valkey")
    return "\n".join((folder / f"{name}.lua").read_text() for name in ("clock", *names))


class Link:
    def __init__(self, address: Address, cipher: Cipher) -> None:
        self.address, self.cipher = address, cipher
        self.problem, self.came_back = "", Signal()
        self._pool = ConnectionPool(**address.options)
        self._client = Valkey(connection_pool=self._pool)
        self._script = cache(self._client.register_script)
        self._room = asyncio.Semaphore(_CONNECTIONS)

    @property
    def trouble(self) -> str:
        """The problem with its effect, for an operator."""
        return self.problem and f"{self.problem} {MEANWHILE}"

    async def run(self, script: str, keys: Sequence[str], *arguments: Argument) -> Any:
        """Raises TreadleError. One that has timed out may still have had its effect."""
        self._require_there()
        async with self._room:
            self._require_there()
            return await self._run(script, keys, arguments)

    async def probe(self) -> None:
        with suppress(TreadleError):
            await self._run(_PROBE, [self.cipher.name("probe")], ())
            if self.problem:
                self.problem = ""
                log.info("Valkey is back")
                self.came_back.fire()

    async def keep_probing(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if self.problem:  # they may lead to a server that is a standby by now
                await self.hang_up(also_in_use=False)
            await self.probe()

    async def hang_up(self, *, also_in_use: bool = True) -> None:
        with suppress(ValkeyError, OSError):  # which a timeout is
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._pool.disconnect(also_in_use)

    async def _run(self, script: str, keys: Sequence[str], arguments: Sequence[Argument]) -> Any:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._script(script)(keys, arguments)
        except TimeoutError:
            why = f"no answer within {_ANSWER_SECONDS} s"
        except (ValkeyError, OSError, ValueError) as error:  # the last, if it is no Valkey
            why = self.address.said(error)
        was_there, self.problem = not self.problem, f"Cannot use Valkey at {self.address}: {why}."
        if was_there:
            log.error("Valkey is away", why=self.problem, effect=MEANWHILE)
        raise TreadleError(Code.UNAVAILABLE, self.problem, AWAY)

    def _require_there(self) -> None:
        if self.problem:
            raise TreadleError(Code.UNAVAILABLE, self.problem, AWAY)
