"""The values of a graph, and their bounds."""

import secrets
import unicodedata
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from treadle.core.errors import Code, TreadleError, invalid

CONTENT_LENGTH, SUMMARY_LENGTH, NAME_LENGTH, PROPERTIES_LENGTH = 2_000, 300, 120, 4_000
MAX_LISTED = 32  # tags, entities, relations or replaced memories, of one memory
MAX_ROWS = 20_000  # memories, entities, or relations that a caller made, in one graph
THE_USER = "user"  # the entity that nearly everything is related to
MINE = "owner = ? AND agent_id = ?"
ANY_OF = "IN (SELECT value FROM json_each(?))"
State = Literal["current", "superseded", "consolidated"]


class Scope(NamedTuple):
    """One graph."""

    owner: str
    agent_id: str


class Origin(NamedTuple):
    """A user's message."""

    session: int
    seq: int
    at: float  # when it was said, which may be backdated


class Link(NamedTuple):
    """A relation, by names."""

    source: str
    relation: str
    target: str

    def checked(self) -> "Link":
        return Link(
            required("source_name", self.source),
            "_".join(required("relation", self.relation).lower().split()),
            required("target_name", self.target),
        )


class Draft(Struct, frozen=True):
    """A memory that is to be stored."""

    content: str
    summary: str = ""
    kind: str = ""
    source: str = ""
    source_id: str = ""
    author: str = ""
    tags: tuple[str, ...] = ()
    properties: str = ""
    salience: float = 0  # 0 for the default
    event_date: str = ""
    expires_at: int | None = None
    origin: Origin | None = None
    entities: dict[str, str] = {}  # by name or id, with a type for one that is new
    links: tuple[Link, ...] = ()
    supersedes: tuple[str, ...] = ()
    consolidates: tuple[str, ...] = ()
    tokens: int = 0
    summary_tokens: int = 0


class Memory(Struct, frozen=True):
    number: int
    id: str
    owner: str
    agent_id: str
    content: str
    summary: str
    kind: str
    source: str
    source_id: str
    author: str
    properties: str
    salience: float  # when it was made or last recalled
    recalls: int
    recalled_at: float | None
    created_at: float
    told_at: float
    expires_at: int | None
    event_date: str
    tokens: int
    summary_tokens: int
    session: int | None
    seq: int
    session_id: str
    state: State
    successor_id: str  # of what superseded or consolidated it, while that is in sight
    tags: list[str]
    entity_ids: list[str]


class Entity(Struct, frozen=True):
    number: int
    id: str
    owner: str
    agent_id: str
    name: str
    kind: str
    properties: str
    created_at: float
    updated_at: float


class Relation(Struct, frozen=True):
    id: str
    source: Entity
    target: Entity
    relation: str
    properties: str
    created_at: float
    updated_at: float


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(6)}"


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def bounded(field: str, text: str, length: int = NAME_LENGTH) -> str:
    if len(text) > length:
        raise invalid(f"{field} has {len(text):,} characters, and may have {length:,}.")
    return text.replace("\0", " ").strip()


def required(field: str, text: str, length: int = NAME_LENGTH) -> str:
    if not (text := bounded(field, text, length)):
        raise invalid(f"{field} cannot be empty.")
    return text


def checked_properties(text: str) -> str:
    if text := bounded("properties_json", text, PROPERTIES_LENGTH):
        try:
            msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            raise invalid('properties_json must be a JSON object, such as {"size": 3}.') from None
    return text


def require_room(count: int, things: str) -> None:
    if count >= MAX_ROWS:
        message = f"An agent keeps at most {MAX_ROWS:,} {things} for a user. Remove some."
        raise TreadleError(Code.RESOURCE_EXHAUSTED, message)
