"""What the store keeps about agents, and about how their revisions fared."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from treadle.core.errors import Code, TreadleError

Stage = Literal["", "checking", "failed", "canary", "withdrawn"]  # of a candidate
EventKind = Literal["live", "restored", "checking", "failed", "canary", "withdrawn", "superseded"]


class AgentRecord(Struct, frozen=True):
    id: str
    name: str
    created_at: float
    updated_at: float
    stopped: bool = False
    retired: bool = False
    revision: str = ""  # the live one; empty until one has passed
    source: str = ""  # the file that defines it; empty if it was made by RPC
    disk_revision: str = ""  # what that file last held: only a change to it deploys again
    candidate: str = ""  # a newer revision that is not live
    stage: Stage = ""
    staged_at: float = 0.0
    note: str = ""  # why the candidate failed or was withdrawn


class RevisionEvent(NamedTuple):
    agent_id: str
    revision: str
    kind: EventKind
    at: float
    by: str = ""
    note: str = ""


class CheckResult(Struct, frozen=True):
    name: str
    passed: bool
    runs: int
    passed_runs: int
    failures: tuple[str, ...]  # of the first run that failed
    answer: str  # of that run, or else of the first
    cost_usd: float
    seconds: float


class TurnSample(NamedTuple):
    """One turn during a canary."""

    agent_id: str
    revision: str
    outcome: Literal["completed", "failed", "cancelled"]
    cost: float | None  # None if the price is unknown
    seconds: float | None  # None if it waited for a person, or for a restart


class AgentsChanged(TreadleError):
    def __init__(self) -> None:
        super().__init__(Code.ABORTED, "Another replica changed the agent meanwhile. Try again.")


class AgentStore(Protocol):
    is_shared: bool  # with other replicas

    async def agents(self) -> list[AgentRecord]: ...

    async def save_agents(
        self,
        records: Sequence[AgentRecord],
        blobs: Mapping[str, bytes],
        events: Sequence[RevisionEvent] = (),
        before: Mapping[str, float] | None = None,
    ) -> None:
        """In one transaction. Raises AgentsChanged unless each agent in `before` has that
        `updated_at`, which is 0 for one that is not stored."""

    async def has_elders(self) -> bool:
        """Whether a replica that started before this one is alive."""

    def on_change(self, hearer: Callable[[], None]) -> None:
        """When another replica may have saved agents."""

    async def events(self, agent_id: str) -> list[RevisionEvent]:
        """The oldest first."""

    async def forget_verdicts(self, revision: str) -> None: ...

    async def blob(self, digest: str) -> bytes: ...

    async def good_files(self) -> dict[str, bytes]:
        """What each skill or pattern file held when it last had no error."""

    async def save_good_files(
        self, changed: Mapping[str, bytes], gone: Collection[str]
    ) -> None: ...
