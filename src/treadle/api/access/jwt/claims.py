"""From the claims of a verified token to a caller."""

from collections.abc import Mapping
from typing import Any

from treadle.core.errors import Code, TreadleError
from treadle.core.identity import MAX_USER_BYTES, ROLES, Caller, Role, is_user_name
from treadle.spec.jwt import JwtSpec

LEEWAY_SECONDS = 60
_LAST_MOMENT = 253_402_300_799  # the end of the year 9999, which is as far as timestamps go


def refusal(why: str) -> TreadleError:
    return TreadleError(Code.UNAUTHENTICATED, f"The token {why}.")


def caller_of(claims: Mapping[str, Any], spec: JwtSpec) -> Caller:
    """Raises TreadleError."""
    user = _claim(claims, spec.user_claim)
    if user is None:
        raise refusal(f'lacks the claim "{spec.user_claim}", which names the user')
    if not (isinstance(user, str) and is_user_name(user)):
        raise refusal(
            f'has a "{spec.user_claim}" that is not printable text of 1 to {MAX_USER_BYTES} bytes'
        )
    role, agents = _role(claims, spec), _agents(claims, spec)
    if role == "operator" and agents:
        raise refusal(
            "is an operator's, who can change every agent and so cannot be kept to some. "
            f'Its "{spec.agents_claim}" must be "*"'
        )
    expires_at = min(int(claims["exp"]) + LEEWAY_SECONDS, _LAST_MOMENT)
    return Caller(user, role, "jwt", agents, expires_at=expires_at)


def _role(claims: Mapping[str, Any], spec: JwtSpec) -> Role:
    named = _listed(_claim(claims, spec.role_claim)) if spec.role_claim else []
    return next((role for role in reversed(ROLES) if role in named), spec.default_role)


def _agents(claims: Mapping[str, Any], spec: JwtSpec) -> tuple[str, ...]:
    """Empty means all, so only an explicit "*" may come out empty."""
    if not spec.agents_claim:
        return ()
    names = _listed(_claim(claims, spec.agents_claim))
    if not (names and all(isinstance(name, str) and is_user_name(name) for name in names)):
        raise refusal(f'allows no agent: its "{spec.agents_claim}" must list their names, or "*"')
    return () if names == ["*"] else tuple(names)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A name may hold dots, as a URL does. Failing that, they lead into nested claims."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for step in name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value
