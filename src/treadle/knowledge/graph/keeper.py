"""Graph memory in the whole server: who has it, its chores, and users' data."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from weakref import WeakValueDictionary

import msgspec

from treadle.core.errors import TreadleError
from treadle.core.logs import log, log_bug
from treadle.knowledge.faculty import Blueprint, Faculty, Keeper, Site, World
from treadle.knowledge.graph.faculty import GraphFaculty
from treadle.knowledge.graph.graph import MAX_CANDIDATES, Graph
from treadle.knowledge.graph.wording import TOOL
from treadle.spec.graph import GraphMemorySpec
from treadle.store.graph.records import Scope
from treadle.store.graph.store import GraphStore

_SWEEP_SECONDS = 60
_QUIET_SECONDS = 600  # after which a session's last turns are read, whatever the cadence
_SCRUB_PAUSE_SECONDS = 1  # so that a run of erasures shares a pass over the index
_SHARED_LOCKS = 256  # of one replica, as PostgreSQL has room for only some thousands


class GraphKeeper(Keeper):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._extracting = WeakValueDictionary[Scope, asyncio.Lock]()
        self._shared_locks = asyncio.Semaphore(_SHARED_LOCKS)
        self._is_used = asyncio.Event()

    @cached_property
    def store(self) -> GraphStore:
        self._is_used.set()
        return GraphStore(self.site.database)

    def graph(self, scope: Scope, spec: GraphMemorySpec) -> Graph:
        return Graph(self.store, self.site.search, spec, scope)

    @asynccontextmanager
    async def extracting(self, scope: Scope) -> AsyncIterator[None]:
        """One at a time in a graph, on any replica: each sees what the one before it found."""
        fleet = self.site.database.fleet
        async with self._extracting.setdefault(scope, asyncio.Lock()):
            if not fleet.is_shared:
                yield
                return
            async with self._shared_locks, fleet.holding(f"graph {scope.agent_id} {scope.owner}"):
                yield

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        own, report = blueprint.definition.spec.memory.graph_memory, blueprint.report
        spec = own or self.site.host.settings().spec.graph_memory
        if own:
            place = blueprint.definition.place("memory", "graph_memory")
            if not own.enabled and blueprint.lists(TOOL):
                report.warn(place, f"graph memory is off, so the agent has no tool {TOOL}.")
            if own.max_recall_candidates > MAX_CANDIDATES:
                report.warn(place, f"max_recall_candidates counts as {MAX_CANDIDATES}, its limit.")
        if not (spec and spec.enabled):
            if own or not blueprint.lists(TOOL):
                return None
            spec = GraphMemorySpec(enable_extraction=False)
        return GraphFaculty(self, spec, blueprint.window)

    async def run(self, world: World) -> None:
        fleet = self.site.database.fleet
        # What is older than a replica may be the work of another, which is still at it.
        started_at = 0 if fleet.is_shared else time.time()
        if not (fleet.is_shared or any(isinstance(f, GraphFaculty) for f in world.faculties())):
            await self._is_used.wait()

        async def sweep() -> None:
            await self.store.erase_expired()
            await self._take_up(world, max(started_at, time.time() - _QUIET_SECONDS))

        async with asyncio.TaskGroup() as group:
            group.create_task(self.site.search.keep_embedded(self.store.memories.corpus))
            group.create_task(fleet.alone("graph upkeep", partial(_repeat, sweep, _SWEEP_SECONDS)))
            group.create_task(_repeat(self._scrub, _SCRUB_PAUSE_SECONDS))

    async def erase(self, owner: str) -> None:
        await self.store.erase(owner)

    async def files(self, owner: str) -> AsyncIterator[tuple[str, bytes]]:
        if text := (await self.store.profiles.get(owner)).text:
            yield "memory/profile.txt", text.encode()
        async for table, rows in self.store.everything(owner):
            yield f"memory/{table}.jsonl", msgspec.json.Encoder().encode_lines(rows)

    async def _take_up(self, world: World, quiet_since: float) -> None:
        """What a crash, a stop, a failure or the cadence left unread."""
        unread, after = self.store.unread, (0, "")
        while page := await unread.sessions(quiet_since, after):
            for session, scope in page:
                after = session, scope.agent_id
                try:
                    visit = world.visit(*scope)
                except TreadleError:  # its agent takes no calls now
                    continue
                faculty = GraphFaculty.among(visit.faculties)
                if faculty and faculty.spec.enable_extraction:
                    await faculty.extract(visit, session, is_forced=True)
                else:
                    await unread.give_up(session, scope.agent_id)

    async def _scrub(self) -> None:
        has_remains = self.store.memories.has_remains
        await has_remains.wait()
        has_remains.clear()  # first, so that an erasure meanwhile earns another pass
        try:
            await self.store.clear_remains()
        except TreadleError:
            has_remains.set()
            raise


async def _repeat(chore: Callable[[], Awaitable[None]], pause: float) -> None:
    while True:
        try:
            await chore()
        except TreadleError as error:
            log.error("the upkeep of graph memory failed; will try again", why=error.loggable)
        except Exception as error:
            log_bug("the upkeep of graph memory failed", error)
        await asyncio.sleep(pause)
