"""Teams' messages, users' topics and shared memory in the whole server."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any

import msgspec

from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.knowledge.faculty import Blueprint, Faculty, Site
from treadle.store.messaging.shared import Space, Write
from treadle.teams.keeper import TeamKeeper
from treadle.teams.messaging.bus import Bus, Listener
from treadle.teams.messaging.member import Member, team_rom
from treadle.teams.messaging.memory import SharedMemory
from treadle.teams.messaging.post import Post
from treadle.teams.messaging.tools import MEMORY_TOOLS, Tools
from treadle.tools.function import FunctionTool

_FORGET_SECONDS = 600


class MessagingKeeper(TeamKeeper):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        # Awaited once a message to a user's topic is stored, and again if its sender tries again.
        self.listeners: list[Listener] = []

    @cached_property
    def memory(self) -> SharedMemory:
        return SharedMemory(self.engine)

    @cached_property
    def bus(self) -> Bus:
        return Bus(self.engine, self.listeners)

    @cached_property
    def post(self) -> Post:
        return Post(self.engine, self.memory)

    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        definition, faculty, common = blueprint.definition, Faculty(), Tools(self)
        functions: list[Callable[..., Any]]
        if team := definition.team:
            member = Member(self, team, common if blueprint.lists("publish") else None)
            faculty.rom = team_rom(team)
            functions = [member.send_message, member.publish]
            functions += [] if team.is_led_by_me else [member.read_session]
            functions += [getattr(common, name) for name in MEMORY_TOOLS]
        else:
            listed = filter(blueprint.lists, ("publish", *MEMORY_TOOLS))
            functions = [getattr(common, name) for name in listed]
        faculty.tools = [FunctionTool(each, self.site.host.threads) for each in functions]
        return faculty if functions else None

    async def serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.post.serve())
                group.create_task(self._keep_forgetting())
        finally:
            self.bus.presence.close()
            self.memory.presence.close()

    async def clear_run(self, owner: str, root: int, root_turn: int) -> None:
        """Empties all of the run's namespaces."""
        await self.memory.store.clear(owner, await self.memory.run_of(owner, root, root_turn))

    async def put_for_run(
        self, owner: str, root: int, root_turn: int, key: str, value: bytes
    ) -> None:
        """Into the run's `workflow` namespace. Raises TreadleError if it does not fit."""
        space = Space(owner, await self.memory.run_of(owner, root, root_turn), "workflow")
        await self.memory.put(space, Write(key, value, "workflow", {}))

    async def erase(self, owner: str) -> None:
        """Teams' messages go with their sessions."""
        await self.bus.erase(owner)
        await self.memory.erase(owner)

    async def files(self, owner: str) -> AsyncIterator[tuple[str, bytes]]:
        cursor = 0
        while values := await self.memory.store.of_user(owner, cursor):
            cursor = values[-1][1].number
            lines = (_line(where | value._asdict()) for where, value in values)
            yield "messaging/shared_memory.jsonl", b"".join(lines)
        cursor = 0
        while messages := (await self.bus.store.after(owner, cursor))[1]:
            cursor = messages[-1][0]
            lines = (_line(msgspec.structs.asdict(message)) for _, message in messages)
            yield "messaging/topics.jsonl", b"".join(lines)

    async def _keep_forgetting(self) -> None:
        while True:
            seconds = self.engine.spec.communication.keep_days * 86_400
            try:
                await self.bus.store.forget(time.time() - seconds)
            except TreadleError as error:
                log.error("cannot drop old messages", why=error.loggable)
            await asyncio.sleep(max(min(seconds, _FORGET_SECONDS), 1))


def _line(fields: dict[str, Any]) -> bytes:
    fields.pop("number", None)
    value = fields.pop("value")
    try:
        fields["value"] = value.decode()
    except UnicodeDecodeError:
        fields["value_base64"] = base64.b64encode(value).decode()
    return msgspec.json.encode(fields) + b"\n"
