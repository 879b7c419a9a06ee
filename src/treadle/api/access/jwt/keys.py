"""An issuer's public keys, each tied to the one algorithm that it may verify."""

import codecs
import json
import re
from typing import Any

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from msgspec import Struct

MAX_BYTES = 1024 * 1024
USABLE = "RSA of 2048 bits or more, or P-256"
_MAX_KEYS = 100
_PUBLIC_MEMBERS = ("kty", "n", "e", "crv", "x", "y")
_PEM = re.compile(rb"-----BEGIN (CERTIFICATE|(?:RSA )?PUBLIC KEY)-----[^-]+-----END \1-----")


class KeysError(Exception):
    """The message follows the name of a file or an address, and quotes nothing from it."""


class Key(Struct, frozen=True):
    id: str | None  # None answers to any `kid`
    algorithm: str
    public: Any


Keys = tuple[Key, ...]


def from_jwks(data: bytes) -> Keys:
    """Keys of other kinds and for other uses are passed over, as RFC 7517 asks."""
    try:
        entries = json.loads(data)["keys"]
    except (ValueError, TypeError, KeyError, RecursionError):
        entries = None
    if not isinstance(entries, list):
        raise KeysError('is not a JWKS, which is JSON with a list of "keys"')
    if len(entries) > _MAX_KEYS:
        raise KeysError(f"has more than {_MAX_KEYS} keys")
    return tuple(filter(None, map(_from_jwk, entries)))


def from_pem(data: bytes) -> Keys:
    keys = []
    for found in list(_PEM.finditer(data.replace(codecs.BOM_UTF8, b"")))[:_MAX_KEYS]:
        public: object
        try:
            if found[1] == b"CERTIFICATE":
                public = x509.load_pem_x509_certificate(found[0]).public_key()
            else:
                public = load_pem_public_key(found[0])
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            raise KeysError("holds a malformed key") from None
        if algorithm := _algorithm_of(public):
            keys.append(Key(None, algorithm, public))
    if not keys:
        raise KeysError(f"holds no PEM public key that is {USABLE}")
    return tuple(keys)


def _from_jwk(entry: Any) -> Key | None:
    if not isinstance(entry, dict) or entry.get("kty") not in ("RSA", "EC"):
        return None
    try:
        if entry.get("use", "sig") != "sig" or "verify" not in entry.get("key_ops", ["verify"]):
            return None
        public = jwt.PyJWK({name: entry[name] for name in _PUBLIC_MEMBERS if name in entry}).key
    except (jwt.PyJWTError, ValueError, TypeError):
        return None
    algorithm, name = _algorithm_of(public), entry.get("kid")
    if not algorithm or entry.get("alg", algorithm) != algorithm:
        return None
    return Key(None if name is None else str(name), algorithm, public)


def _algorithm_of(public: object) -> str:
    if isinstance(public, rsa.RSAPublicKey) and public.key_size >= 2048:
        return "RS256"
    is_p256 = isinstance(public, ec.EllipticCurvePublicKey) and public.curve.name == "secp256r1"
    return "ES256" if is_p256 else ""
