"""Every kind of knowledge, in the order in which they share a turn's room."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

from treadle.core.logs import log_bug
from treadle.knowledge.checks.keeper import CheckKeeper
from treadle.knowledge.documents.keeper import DocumentKeeper
from treadle.knowledge.faculty import Blueprint, Faculty, Keeper, Site, World
from treadle.knowledge.graph.keeper import GraphKeeper
from treadle.knowledge.patterns.keeper import PatternKeeper
from treadle.knowledge.skills.keeper import SkillKeeper
from treadle.knowledge.tasks.keeper import TaskKeeper
from treadle.spec.problems import SpecError

K = TypeVar("K", bound=Keeper)


class Knowledge:
    def __init__(self, site: Site, more: Sequence[Keeper] = ()) -> None:
        self.search = site.search
        kinds = SkillKeeper, PatternKeeper, GraphKeeper, TaskKeeper, DocumentKeeper, CheckKeeper
        self._keepers = (*(kind(site) for kind in kinds), *more)
        self.lendable = {tool.schema.name: tool for each in self._keepers for tool in each.lendable}

    def keeper(self, kind: type[K]) -> K:
        return next(each for each in self._keepers if isinstance(each, kind))

    def faculties(self, blueprint: Blueprint) -> tuple[Faculty, ...]:
        """Blocks."""
        found = []
        for keeper in self._keepers:
            if keeper.is_for_workflows != bool(blueprint.definition.workflow):
                continue
            try:
                found.append(keeper.faculty(blueprint))
            except SpecError as error:
                blueprint.report.add(error.problems)
        return tuple(filter(None, found))

    async def run(self, world: World) -> None:
        """Runs until cancelled."""
        async with asyncio.TaskGroup() as group:
            for keeper in self._keepers:
                group.create_task(_chores(keeper, world))

    async def erase(self, owner: str) -> None:
        for keeper in self._keepers:
            await keeper.erase(owner)

    async def files(self, owner: str) -> AsyncIterator[tuple[str, bytes]]:
        for keeper in self._keepers:
            async for piece in keeper.files(owner):
                yield piece


async def _chores(keeper: Keeper, world: World) -> None:
    try:
        await keeper.run(world)
    except Exception as error:  # which must not stop the others
        log_bug("the upkeep of knowledge stopped", error)
