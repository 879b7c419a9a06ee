"""The one way in which a kind of knowledge joins an agent and its server."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, Self

from msgspec import Struct

from treadle.core.checks import Checks, Claim
from treadle.core.entries import Briefed, ModelRole, Notice, Reply
from treadle.core.errors import TreadleError
from treadle.core.tool import Tool, ToolError
from treadle.knowledge.scene import Scene, Visit
from treadle.knowledge.search import Search
from treadle.providers.model import Model
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.store.database import Database
from treadle.tools.host import Host


class Faculty:
    """What one revision of an agent has because of a block in its file."""

    rom: str = ""  # follows the agent's prompt, so nothing in it may vary
    tools: Sequence[Tool] = ()
    works_after_turns = False
    runs_in_trials = False  # its tools change nothing but the session, and those under it
    reviews_answers = False  # at most one of an agent's does

    @classmethod
    def among(cls, faculties: Iterable["Faculty"]) -> Self | None:
        """An agent has at most one of a kind."""
        return next((each for each in faculties if isinstance(each, cls)), None)

    async def brief(self, scene: Scene, room: int) -> Briefed | None:
        """What the model reads after the question, in at most `room` tokens.

        After a crash it may be asked again for the same turn.
        """
        return None

    def answer_in(self, reply: Reply) -> tuple[str, tuple[Claim, ...]] | None:
        """The text and the claims, if the reply's calls are only a way to give the answer."""
        return None

    async def review(self, scene: Scene) -> AsyncIterator[Checks | Notice]:
        """Of an answer that is stored: one Notice, to have it given again, or what was found.

        The last findings count, also if the turn is stopped. After a crash it is asked again.
        """
        return
        yield

    async def after_turn(self, scene: Scene) -> None:
        """In the background, however the turn ended. A stop or a deletion cancels it."""

    def problems(self) -> Sequence[str]:
        """Shown in the agent's status."""
        return ()


class Blueprint(Struct, frozen=True):
    """An agent that is being built."""

    definition: Definition
    sources: Sources
    report: Report
    window: int  # of the model that its file names
    choose: Callable[[ModelRole, str], tuple[Model, ...]]  # may raise UnknownProvider
    is_secret: Callable[[str], bool]  # of a path in the project

    def lists(self, tool: str) -> bool:
        return tool in self.definition.spec.tools.builtin


class Site(Struct, frozen=True):
    host: Host
    search: Search
    _database: Database | None  # None when files are only validated, and nothing will run

    @property
    def database(self) -> Database:
        assert self._database is not None
        return self._database

    @property
    def has_replicas(self) -> bool:
        return self._database is not None and self._database.fleet.is_shared


class World(Protocol):
    def faculties(self) -> Iterable[Faculty]:
        """Of the revisions that are live now."""

    def visit(self, owner: str, agent: str) -> Visit:
        """By id or name. Raises TreadleError unless that agent takes calls."""


class Keeper:
    """One kind of knowledge in the whole server."""

    is_for_workflows = False  # and so for no other agent
    lendable: Sequence[Tool] = ()  # tools that a turn can be given by the one that begins it

    def __init__(self, site: Site) -> None:
        self.site = site

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        """Runs in a thread, also for `validate`, and touches no store. May raise SpecError."""
        raise NotImplementedError

    async def run(self, world: World) -> None:
        """Its chores while the server is up. May return; is cancelled and awaited at shutdown."""

    async def erase(self, owner: str) -> None:
        """All that it holds of a user, whose sessions are gone."""

    async def files(self, owner: str) -> AsyncIterator[tuple[str, bytes]]:
        """The same for an export, as pieces of files, each with its file's path."""
        return
        yield


@contextmanager
def told_to_model() -> Iterator[None]:
    """Around a tool's work, so that a refusal is its result."""
    try:
        yield
    except TreadleError as error:
        raise ToolError(f"{error.cause}: {error.message}") from None
