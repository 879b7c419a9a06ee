"""A schedule, and the entries of its history."""

from typing import Literal

from msgspec import Struct, field

Kind = Literal["slot", "event", "trigger"]
Status = Literal["starting", "running", "success", "failed", "cancelled", "skipped", "missed"]


class Terms(Struct, frozen=True):
    """The keys of a ScheduleSpec, once they are checked."""

    cron: str
    timezone: str
    enabled: bool
    wake_on: tuple[str, ...]
    variables: dict[str, str]
    skip_if_running: bool
    max_execution_seconds: int
    session_mode: str
    missed: str
    catch_up_seconds: int


class Schedule(Struct, frozen=True):
    id: str
    nonce: str  # in the keys of its runs, so that a later schedule of this id finds none of them
    owner: str
    workflow: str  # a name
    agent_id: str
    terms: Terms
    agents: tuple[str, ...]  # that a limited key must be allowed, to see it
    inline: str = ""
    source: str = ""  # the path of its file
    key_id: str = ""  # of the API key that it does not outlive
    is_paused: bool = False
    next_at: int | None = None
    created_at: float = 0
    updated_at: float = 0
    counts: dict[Status, int] = field(default_factory=dict)  # of its entries that have ended, ever
    removed_at: float = 0  # when its file last lacked it, if it still does
    wakes: tuple[int, int] = (0, 0)  # an hour since 1970, and the runs that events began in it

    @property
    def is_active(self) -> bool:
        return self.terms.enabled and not self.is_paused

    @property
    def session(self) -> str:
        """Empty unless its runs share one."""
        return f"schedule_{self.nonce}" if self.terms.session_mode == "resume" else ""


class Firing(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    name: str  # which slot, event or trigger
    at: float  # when it was due
    status: Status = "starting"
    reason: str = ""
    run_id: str = ""
    started_at: float = 0
    ended_at: float = 0
    variables: dict[str, str] = field(default_factory=dict)  # its own, until the run has them
    depth: int = 0  # of an event: how many woken runs led to it, and one

    @property
    def cause(self) -> str:
        return f"{self.kind}:{self.name}"

    @property
    def is_open(self) -> bool:
        return self.status in ("starting", "running")


class Event(Struct, frozen=True):
    """A message that was published on one of a user's topics."""

    owner: str
    topic: str
    name: str  # the same each time that its publisher tries
    text: str
    only_agents: tuple[str, ...] = ()  # that its publisher's key is limited to
    turn_key: str = ""  # of the outermost turn, if an agent published it
