"""Verifying tokens, and remembering those that passed."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import jwt
from jwt.algorithms import HMACAlgorithm

from treadle.api.access.jwt.claims import LEEWAY_SECONDS, caller_of, refusal
from treadle.api.access.jwt.key_set import KeySet
from treadle.api.access.jwt.keys import Keys
from treadle.core.errors import StartupError
from treadle.core.identity import Caller
from treadle.spec.jwt import JwtSpec

MAX_REMEMBERED = 10_000
_MAX_TRIES = 8  # of keys, for a token that names none
_MALFORMED = "is neither a key of this server nor a well-formed JWT. Check that it was copied whole"


class Jwts:
    def __init__(self, spec: JwtSpec, keys: KeySet | None) -> None:
        """Raises StartupError."""
        self._spec, self._keys = spec, keys
        self.algorithms = ("HS256",) * bool(spec.secret) + ("RS256", "ES256") * bool(keys)
        # By the token's digest, with the set that vouched for it
        self._passed: OrderedDict[bytes, tuple[Caller, Keys | None]] = OrderedDict()
        try:
            if spec.secret:
                HMACAlgorithm(HMACAlgorithm.SHA256).prepare_key(spec.secret)
        except jwt.InvalidKeyError:
            raise StartupError(
                "The JWT secret is a public key, with which anyone could sign. "
                "Put it in a file, and name that in public_key_file or jwks_file."
            ) from None

    async def verify(self, token: str) -> Caller:
        """Raises TreadleError."""
        digest = hashlib.sha256(token.encode()).digest()
        if known := self._passed.get(digest):
            caller, keys = known
            is_vouched = keys is None or (self._keys and await self._keys.current() is keys)
            if is_vouched and time.time() < (caller.expires_at or 0):
                return caller
        known = self._passed[digest] = await self._check(token)
        if len(self._passed) > MAX_REMEMBERED:
            self._passed.popitem(last=False)
        return known[0]

    async def aclose(self) -> None:
        if self._keys:
            await self._keys.aclose()

    async def _check(self, token: str) -> tuple[Caller, Keys | None]:
        """The header only chooses among our own keys: its jwk, jku and x5c are never read."""
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, ValueError, RecursionError):
            raise refusal(_MALFORMED) from None
        algorithm = header.get("alg")
        if algorithm not in self.algorithms:
            raise refusal(f"is not signed with {' or '.join(self.algorithms)}, as it must be")
        if algorithm == "HS256" or self._keys is None:
            return self._decode(token, "HS256", [self._spec.secret]), None
        keys, found = await self._keys.matching(algorithm, header.get("kid"))
        if not found:
            raise refusal(f"is signed with an {algorithm} key that the issuer does not list")
        return self._decode(token, algorithm, [key.public for key in found[:_MAX_TRIES]]), keys

    def _decode(self, token: str, algorithm: str, keys: Sequence[Any]) -> Caller:
        spec = self._spec
        for key in keys:
            try:
                claims = jwt.decode(
                    token,
                    key,
                    [algorithm],
                    {"require": ["exp", "iss", "aud"], "verify_sub": False, "verify_jti": False},
                    audience=spec.audience,
                    issuer=spec.issuer,
                    leeway=LEEWAY_SECONDS,
                )
            except jwt.InvalidSignatureError:
                continue
            except (jwt.PyJWTError, ValueError, RecursionError) as error:
                raise refusal(self._why(error)) from None
            return caller_of(claims, spec)
        raise refusal("has a signature that does not match. It was changed, or is another issuer's")

    def _why(self, error: Exception) -> str:
        """In our words, as PyJWT's may quote the token."""
        match error:
            case jwt.ExpiredSignatureError():
                return "has expired. Get a new one"
            case jwt.ImmatureSignatureError():
                return "is not valid yet. Check the clocks of the issuer and the server"
            case jwt.InvalidIssuerError():
                return f'is not from the issuer "{self._spec.issuer}"'
            case jwt.InvalidAudienceError():
                return f'is not for the audience "{self._spec.audience}"'
            case jwt.MissingRequiredClaimError():
                return f'lacks the claim "{error.claim}"'
        return _MALFORMED
