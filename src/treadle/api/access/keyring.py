"""The API keys, as the gate sees them."""

import asyncio
import hmac
import re
import secrets
import time

from treadle.core.errors import TreadleError
from treadle.core.identity import ApiKey
from treadle.core.logs import log
from treadle.core.records import digest_of
from treadle.store.api_keys import KeyStore

# A change counts for every call that comes this long after it, whichever process made it.
FRESH_SECONDS = 0.25
PREFIX = "tdl_"
_ID = re.compile(rf"{PREFIX}[0-9a-f]{{12}}")
_TOKEN = re.compile(rf"({_ID.pattern})_\w+")


def new_token() -> str:
    return f"{PREFIX}{secrets.token_hex(6)}_{secrets.token_hex(32)}"


def without_tokens(text: str) -> str:
    """Each is cut to its key's id."""
    return _TOKEN.sub(r"\1", text)


def id_in(token: str) -> str:
    """Also of one that was pasted with "Bearer" or quotes."""
    found = _ID.search(token)
    return found[0] if found else ""


class KeyRing:
    def __init__(self, store: KeyStore) -> None:
        self._store = store
        self.keys: dict[str, ApiKey] = {}
        self._change, self._read_at, self._is_failing = 0, -FRESH_SECONDS, False
        self._reading = asyncio.Lock()

    async def load(self) -> None:
        began = time.monotonic()
        changed, self._change = await self._store.changed_since(self._change)
        self.keys |= {key.id: key for key in changed}
        self._read_at = began

    async def freshen(self, *, at_once: bool = False) -> None:
        """A store that cannot be read takes no revocation either, so the known keys go on."""
        oldest = time.monotonic() - (0 if at_once else FRESH_SECONDS)
        if self._read_at > oldest:
            return
        async with self._reading:
            if self._read_at > oldest:
                return
            try:
                await self.load()
                self._is_failing = False
            except TreadleError as error:
                if not self._is_failing:
                    log.error("cannot read the API keys; using the known ones", why=error.loggable)
                self._is_failing, self._read_at = True, time.monotonic()

    def find(self, token: str) -> ApiKey | None:
        key = self.keys.get(id_in(token))
        is_it = key and hmac.compare_digest(key.digest, digest_of(token.encode()))
        return key if is_it else None
