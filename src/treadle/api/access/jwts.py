"""Checking JWTs."""

from treadle.core.identity import Caller
from treadle.spec.auth import AuthSpec


class Jwts:
    async def verify(self, token: str) -> Caller:
        """Raises TreadleError."""
        raise NotImplementedError

    async def aclose(self) -> None:
        pass


def jwts_for(spec: AuthSpec) -> Jwts | None:
    """None if the settings trust no JWT. Connects to nothing. Raises StartupError."""
    return None
