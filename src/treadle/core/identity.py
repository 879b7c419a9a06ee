"""Callers, their keys, and the record of what they did."""

import hashlib
from typing import Literal, get_args

from msgspec import Struct

Role = Literal["caller", "approver", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)  # each may do all that those before it may
MAX_USER_BYTES = 256
TRIAL_USER = "(trials)"  # owns the sessions of checks and replays, and is no caller


def is_user_name(name: str) -> bool:
    return name.isprintable() and 0 < len(name.encode()) <= MAX_USER_BYTES and name != TRIAL_USER


def alias_of(name: str) -> str:
    """Stands for a name that must not outlive its data. Whoever knows the name can check it."""
    return f"#{hashlib.sha256(name.encode()).hexdigest()[:12]}"


class Caller(Struct, frozen=True):
    user: str
    role: Role
    via: Literal["open", "key", "jwt", "anonymous", "admin_token"]
    agents: tuple[str, ...] = ()  # the names of the only ones that it may use; empty for all
    key_id: str = ""
    expires_at: float | None = None
    acting_as: str = ""  # the user that an operator stands in for

    @property
    def owner(self) -> str:
        """Whose data the call is about."""
        return self.acting_as or self.user

    def has(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def may_use(self, agent_name: str) -> bool:
        return not self.agents or agent_name in self.agents


class ApiKey(Struct, frozen=True):
    id: str
    digest: str  # of the whole token, which is random enough to need no salt or slow hash
    user: str
    role: Role
    name: str
    agents: tuple[str, ...]
    requests_per_minute: int  # 0 for the server's default
    created_at: float
    expires_at: float | None
    revoked_at: float | None

    def state(self, now: float) -> Literal["active", "expired", "revoked"]:
        if self.revoked_at is not None:
            return "revoked"
        return "expired" if self.expires_at is not None and self.expires_at <= now else "active"


class AuditEvent(Struct, frozen=True):
    number: int  # 0 until it is stored
    at: float
    user: str
    key_id: str
    acting_as: str
    action: str
    target: str
    outcome: str
    peer: str
