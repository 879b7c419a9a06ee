"""Whether JWTs are accepted. PyJWT is loaded only if they are."""

from pathlib import Path
from typing import TYPE_CHECKING

from treadle.core.logs import log
from treadle.spec.auth import AuthSpec

if TYPE_CHECKING:
    from treadle.api.access.jwt.verifier import Jwts


def jwts_for(spec: AuthSpec, root: Path) -> "Jwts | None":
    """None if the settings trust no JWT. Connects to nothing. Raises StartupError."""
    for idle in spec.idle_keys:
        log.warning(idle)
    if (trusted := spec.trusted) is None:
        return None
    from treadle.api.access.jwt.sources import key_set_for
    from treadle.api.access.jwt.verifier import Jwts

    return Jwts(trusted, key_set_for(trusted, root))
