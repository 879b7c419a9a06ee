"""Tasks, links and boards as values, and their limits."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import msgspec
from msgspec import Struct

from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.text import shorten

Status = Literal["open", "in_progress", "blocked", "done", "deferred", "cancelled"]
LinkKind = Literal["blocks", "parent_child", "discovered_from", "related"]
STATUSES: tuple[Status, ...] = get_args(Status)
FINISHED = ("done", "cancelled")
PRIORITIES = ("critical", "high", "medium", "low", "backlog")
CATEGORIES = (
    *("research", "analysis", "implementation", "review", "writing"),
    *("decision", "investigation", "planning", "other"),
)
MOST_BOARDS, MOST_TASKS, MOST_LINKS = 1_000, 2_000, 10_000  # of a user; of a board; of a board
KEPT_CHANGES = 10_000
TITLE_BYTES, TEXT_BYTES = 500, 8_000
_ID = re.compile(r"\s*[t#]?([1-9][0-9]{0,14})\s*", re.IGNORECASE)


class Details(Struct, frozen=True, omit_defaults=True):
    """What can be edited freely."""

    title: str
    description: str = ""
    objective: str = ""
    approach: str = ""
    acceptance_criteria: str = ""
    notes: str = ""
    estimated_effort: str = ""
    priority: str = "medium"
    category: str = ""
    tags: tuple[str, ...] = ()
    entity_ids: tuple[str, ...] = ()
    metadata: dict[str, str] = {}
    author: str = ""  # an agent's name
    assignee: str = ""  # the only agent that may claim it

    @property
    def texts(self) -> dict[str, str]:
        names = ("description", "objective", "approach", "acceptance_criteria", "notes")
        return {name: getattr(self, name) for name in names}

    def check(self) -> None:
        if not self.title.strip():
            raise invalid("A task needs a title.")
        require_size(TITLE_BYTES, title=self.title, estimated_effort=self.estimated_effort)
        require_size(TEXT_BYTES, **self.texts)
        require_size(2_000, tags=self.tags, entity_ids=self.entity_ids)
        require_size(2 * TEXT_BYTES, metadata=self.metadata)


class Task(Struct, frozen=True):
    number: int
    board: str
    parent: int  # 0 for none
    status: Status
    waits: bool  # for other tasks
    session: int  # this and the next three are of the claim
    session_id: str
    claimer: str
    claimed_at: float
    created_at: float
    updated_at: float
    closed_at: float
    reason: str
    details: Details
    children: tuple[int, ...]

    @property
    def id(self) -> str:
        return id_of(self.number)


class Step(NamedTuple):
    """One of several new tasks, which names the others by their place among them."""

    details: Details
    after: Sequence[int] = ()
    under: int | None = None


class Link(Struct, frozen=True):
    task: int  # which waits, or is the child
    other: int
    kind: LinkKind = "blocks"
    created_at: float = 0
    created_by: str = ""
    metadata: dict[str, str] = {}


class Lane(Struct, frozen=True):
    name: str
    status: Status
    limit: int = 0


class Board(Struct, frozen=True):
    id: str
    name: str = ""
    workflow_id: str = ""
    lanes: tuple[Lane, ...] = ()
    metadata: dict[str, str] = {}
    created_at: float = 0

    def check(self) -> None:
        if not self.id.strip() or not self.id.isprintable():
            raise invalid("A board needs an id of printable characters.")
        require_size(TITLE_BYTES, board_id=self.id, name=self.name, workflow_id=self.workflow_id)
        require_size(1_000, lanes=self.lanes, metadata=self.metadata)
        if len({lane.status for lane in self.lanes}) < len(self.lanes):
            raise invalid("Each lane needs a status of its own.")


class Change(NamedTuple):
    number: int
    board: str
    task: int
    action: str
    agent: str
    at: float


class Wanted(NamedTuple):
    """Tasks that meet all of these."""

    board: str = ""
    status: str = ""
    priority: str = ""
    at_least: str = ""  # a priority
    category: str = ""
    assignee: str = ""  # it is claimed by this agent, or else assigned to it
    free_for: str = ""  # it is assigned to no other agent
    session: int = 0  # which claimed it
    parent: int = 0
    words: str = ""
    is_unfinished: bool = False


def id_of(number: int) -> str:
    return f"t{number}" if number else ""


def ids_of(numbers: Sequence[int], most: int = 10) -> str:
    more = f" and {len(numbers) - most} more" if len(numbers) > most else ""
    return ", ".join(map(id_of, numbers[:most])) + more


def number_of(task_id: str) -> int:
    if found := _ID.fullmatch(task_id):
        return int(found[1])
    if not task_id:
        raise invalid("Give a task's id, such as t12.")
    message = f'There is no task "{shorten(task_id, 60)}". An id looks like t12.'
    raise TreadleError(Code.NOT_FOUND, message)


def refusal(message: str) -> TreadleError:
    return TreadleError(Code.FAILED_PRECONDITION, message)


def require_size(limit: int, **values: str | Sequence[object] | Mapping[str, str]) -> None:
    for name, value in values.items():
        if len(value.encode() if isinstance(value, str) else msgspec.json.encode(value)) > limit:
            raise invalid(f"{name} may take at most {limit:,} bytes. Shorten it.")
