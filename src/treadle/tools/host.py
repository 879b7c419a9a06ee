"""What the server lends to the families of tools, and what it asks of them."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from treadle.core.artifacts import Artifacts
from treadle.core.entries import RETRIEVAL_TOOLS
from treadle.core.tool import Tool, ToolSource
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.spec.settings import Settings
from treadle.spec.sources import Sources
from treadle.tools.files.guard import Guard
from treadle.tools.threads import ToolThreads

RUNTIME_TOOLS = (*RETRIEVAL_TOOLS, "contact_human", "tool_search")  # which each turn makes
EmbedQuery = Callable[[str], Awaitable[bytes]]  # as store/corpus.py has it; raises TreadleError


@dataclass(frozen=True)
class Host:
    settings: Callable[[], Settings]  # as they are now: `mcp` and `tools` can change
    threads: ToolThreads
    artifacts: Artifacts | None  # None when files are only validated, and nothing will run
    ports: set[int] = field(default_factory=set)  # that the server listens on
    embed_query: EmbedQuery | None = None  # None without an embedding model

    @cached_property
    def guard(self) -> Guard:
        """One for all that reach files, as it learns of each agent's grants."""
        return Guard(self.settings)


class Supplier(Protocol):
    builtins: Collection[str]  # the names in tools.builtin that it answers for

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        """Its tools for one agent. Runs in a thread, also for `validate`, and connects to nothing.

        May raise SpecError. Nobody says when a revision is dropped: its objects are just freed.
        """

    async def run(self) -> None:
        """Its chores while the server is up. May return; is cancelled and awaited at shutdown."""
