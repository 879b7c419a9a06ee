"""What Valkey gets to see: names that are keyed hashes, and values that are encrypted."""

import hashlib
import hmac

import msgspec

from treadle.core.errors import Code, TreadleError
from treadle.store.keys import DatabaseKey
from treadle.store.postgres.sealing import Sealer

HASH_LENGTH = 32


class Cipher:
    def __init__(self, key: DatabaseKey, prefix: str) -> None:
        """Blocks. A passphrase gets the work that the database gives it."""
        rounds, salt = 256_000 if key.value == key.secret else 1, f"treadle valkey {prefix}"
        secret = hashlib.pbkdf2_hmac("sha512", key.value.encode(), salt.encode(), rounds)
        self._naming = hmac.digest(secret, b"names", "sha256")
        self._sealer, self.prefix = Sealer(hmac.digest(secret, b"values", "sha512")), prefix

    def hashed(self, *parts: object) -> str:
        return hmac.digest(self._naming, msgspec.json.encode(parts), "sha256").hex()[:HASH_LENGTH]

    def name(self, kind: str, *parts: object) -> str:
        """Of a key."""
        return f"{self.prefix}:{kind}:{self.hashed(kind, *parts)}"

    def seal(self, place: str, data: bytes) -> bytes:
        return self._sealer.seal(place.encode() + b"\0" + data)

    def unseal(self, place: str, sealed: bytes) -> bytes:
        """Raises TreadleError, also for a value that was sealed for another place."""
        opened, head = self._opened(sealed), place.encode() + b"\0"
        if not (isinstance(opened, bytes) and opened.startswith(head)):
            raise _damaged()
        return opened[len(head) :]

    def mask(self, text: str) -> bytes:
        """Equal texts look equal, as hashes do, but they can be read back."""
        return self._sealer.seal(text)

    def unmask(self, masked: bytes) -> str:
        """Raises TreadleError."""
        if not isinstance(opened := self._opened(masked), str):
            raise _damaged()
        return opened

    def _opened(self, sealed: bytes) -> bytes | str:
        try:
            return self._sealer.unseal(sealed)
        except TreadleError:
            raise _damaged() from None


def _damaged() -> TreadleError:
    return TreadleError(Code.DATA_LOSS, "A value in Valkey is damaged. Delete it by its key.")
