"""The task boards of the whole server."""

from collections.abc import AsyncIterator
from functools import cached_property, partial

import msgspec

from treadle.knowledge.faculty import Blueprint, Faculty, Keeper
from treadle.knowledge.tasks.board import TaskBoard
from treadle.spec.problems import rejected
from treadle.spec.tasks import DEEPEST
from treadle.store.tasks.reading import Reading
from treadle.store.tasks.records import id_of
from treadle.store.tasks.store import TaskStore

_EXPORTED_AT_ONCE = 50


class TaskKeeper(Keeper):
    @cached_property
    def store(self) -> TaskStore:
        return TaskStore(self.site.database)

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        agent, warn = blueprint.definition.spec, blueprint.report.warn
        place = partial(blueprint.definition.place, "memory", "task_board")
        if keys := agent.memory.task_board:
            if "enabled" not in keys.model_fields_set:
                warn(place(), "the task board is off. Add `enabled: true`.")
            if not keys.enabled:
                return None
            if keys.max_depth > DEEPEST:
                warn(place("max_depth"), f"tasks nest at most {DEEPEST} deep.")
            if not keys.default_board_id.isprintable() or keys.default_board_id.isspace():
                raise rejected(place("default_board_id"), "a board's id is printable text.")
        elif not blueprint.lists("task_board"):
            return None
        return TaskBoard(agent, lambda: self.store, self.site.host.threads)

    async def erase(self, owner: str) -> None:
        await self.store.erase(owner)

    async def files(self, owner: str) -> AsyncIterator[tuple[str, bytes]]:
        if boards := await self.store.read(owner, Reading.boards):
            yield "tasks/boards.json", msgspec.json.encode(boards)
        last = 0
        while page := await self.store.read(owner, partial(_exported, last)):
            last, lines = page
            yield "tasks/tasks.jsonl", lines


def _exported(after: int, reading: Reading) -> tuple[int, bytes] | None:
    tasks, lines = reading.after(after, _EXPORTED_AT_ONCE), []
    for task in tasks:
        fields = msgspec.structs.asdict(task)
        for inner in ("number", "session", "waits", "children", "details"):
            del fields[inner]
        links = [
            msgspec.structs.asdict(link) | {"task": task.id, "other": id_of(link.other)}
            for link in reading.links_from(task.number)
        ]
        fields |= msgspec.structs.asdict(task.details) | {"parent": id_of(task.parent)}
        lines.append(msgspec.json.encode({"id": task.id, **fields, "links": links}) + b"\n")
    return (tasks[-1].number, b"".join(lines)) if tasks else None
