"""Encrypting content before it leaves the process.

A random data key does that, with AES-SIV. The database holds it wrapped in the database key, so a
new database key changes one row.
"""

import hashlib
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from treadle.core.errors import Code, TreadleError
from treadle.store.keys import DatabaseKey

_BYTES, _TEXT = b"b", b"t"
_NONCE_BYTES, _SALT_BYTES, _KEY_BYTES = 15, 16, 64


class Sealer:
    def __init__(self, data_key: bytes | None = None) -> None:
        self._data_key = data_key or os.urandom(_KEY_BYTES)
        self._cipher = AESSIV(self._data_key)

    def seal(self, value: bytes | str) -> bytes:
        """Equal texts look equal, so that they can be looked up. Equal bytes do not."""
        if isinstance(value, str):
            return self._cipher.encrypt(_TEXT + value.encode(), None)
        return self._cipher.encrypt(_BYTES + os.urandom(_NONCE_BYTES) + value, None)

    def unseal(self, sealed: bytes) -> bytes | str:
        try:
            opened = self._cipher.decrypt(sealed, None)
        except (InvalidTag, ValueError):
            message = "A value in the database is damaged. Restore it from a backup."
            raise TreadleError(Code.DATA_LOSS, message, "store_damaged") from None
        return opened[1:].decode() if opened[:1] == _TEXT else opened[1 + _NONCE_BYTES :]

    def wrapped(self, key: DatabaseKey) -> bytes:
        salt = os.urandom(_SALT_BYTES)
        return salt + _wrapper(key, salt).encrypt(self._data_key, None)


def unwrapped(wrapped: bytes, key: DatabaseKey) -> Sealer | None:
    """None if it is the wrong key."""
    try:
        return Sealer(_wrapper(key, wrapped[:_SALT_BYTES]).decrypt(wrapped[_SALT_BYTES:], None))
    except InvalidTag:
        return None


def _wrapper(key: DatabaseKey, salt: bytes) -> AESSIV:
    """A raw key is random already. A passphrase gets the work that SQLCipher gives it."""
    rounds = 256_000 if key.value == key.secret else 1
    return AESSIV(hashlib.pbkdf2_hmac("sha512", key.value.encode(), salt, rounds))
