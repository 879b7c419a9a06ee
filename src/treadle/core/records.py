"""What the store keeps about sessions and agents, beside the journal."""

import hashlib
import re
import uuid
from typing import NamedTuple

from msgspec import Struct

from treadle.core.entries import (
    Asked,
    Body,
    Decided,
    FailedCall,
    ModelCall,
    ModelRole,
    Reply,
    ToolResult,
)
from treadle.core.model import Usage

DEFAULT_OWNER = "default-user"
_TURN_ID = re.compile(r"(.+)/([0-9]{1,9})", re.DOTALL)
_ID_SPACE = uuid.UUID("7c0f3f0e-5b0a-4b55-9d0c-3f6a1d2e8b41")


def agent_id(name: str) -> str:
    return str(uuid.uuid5(_ID_SPACE, name))


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class SessionKey(NamedTuple):
    """Session ids are per owner, so another user's session looks like a missing one."""

    owner: str
    id: str


class SessionRecord(Struct, frozen=True):
    number: int  # the store's own key; 0 until it is stored
    owner: str
    id: str
    agent_id: str  # of the agent that last took a turn
    created_at: float
    updated_at: float
    name: str = ""
    backend: str = ""
    metadata: dict[str, str] = {}
    last_seq: int = 0
    epoch: int = 0  # of the writer's lease
    restore_from: int = 1  # no earlier entry bears on what the model sees now
    messages: int = 0
    cost: float = 0.0
    tokens: int = 0
    tool_calls: int = 0
    root: int = 0  # of a session that another began, the number of the outermost
    holder: int = 0  # the replica that runs its open turns, if it has any
    # What callers switched to: by agent and role, a provider or pool entry, and a model.
    models: dict[str, dict[ModelRole, tuple[str, str]]] = {}


class Charge(NamedTuple):
    """A row of usage: one model call, or what one tool call cost. It holds no content."""

    at: float
    owner: str
    agent_id: str
    purpose: str
    provider: str
    model: str
    is_failed: bool
    usage: Usage
    cost: float | None  # None if the price is unknown


def charge_for(body: Body, at: float, owner: str, agent_id: str) -> Charge | None:
    if isinstance(body, ModelCall):
        purpose = "reply" if isinstance(body, Reply) else body.purpose
        what = purpose, body.provider, body.model, isinstance(body, FailedCall)
        return Charge(at, owner, agent_id, *what, body.usage, body.cost)
    if isinstance(body, ToolResult) and body.cost:
        return Charge(at, owner, agent_id, "tool", "tool", body.name, False, Usage(), body.cost)
    return None


class TurnRecord(NamedTuple):
    session: SessionKey
    number: int


def turn_id(session_id: str, number: int) -> str:
    return f"{session_id}/{number}"


def split_turn_id(name: str) -> tuple[str, int] | None:
    """Its session's id and its number, if it has the form SESSION/N."""
    found = _TURN_ID.fullmatch(name)
    return (found[1], int(found[2])) if found else None


class ApprovalRecord(NamedTuple):
    session: SessionKey
    turn: int
    agent_id: str
    at: float
    asked: Asked
    decided: Decided | None
    root_agent_id: str | None = None  # of the outermost session, if another began this one
