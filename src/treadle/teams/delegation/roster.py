"""The agents that one session has spawned, read from its journal."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from treadle.core.entries import Despawned, Spawned
from treadle.core.tool import ToolError
from treadle.runtime.session import Session
from treadle.runtime.turn import Turn
from treadle.store.sessions import SessionStore

_MOST_SPAWNS = 200


@dataclass
class Roster:
    number: int  # of the session
    spawned: dict[str, Spawned] = field(default_factory=dict)
    despawned: set[str] = field(default_factory=set)
    # By role: held by the task that is spending what its cost limit has left.
    purses: defaultdict[str, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )
    _read_to: int = 0
    _changing: asyncio.Lock = field(default_factory=asyncio.Lock)

    def of(self, name: str) -> list[Spawned]:
        return [each for each in self.spawned.values() if each.name == name]

    async def catch_up(self, store: SessionStore, session: Session) -> None:
        assert session.record is not None
        async for entry in store.entries(session.record, self._read_to + 1):
            self._read_to = max(self._read_to, entry.seq)
            if isinstance(entry.body, Spawned):
                self.spawned[entry.body.id] = entry.body
            elif isinstance(entry.body, Despawned):
                self.despawned.add(entry.body.id)

    async def spawn(
        self,
        store: SessionStore,
        turn: Turn,
        name: str,
        key: str,
        most: int | None,
        *,
        any_will_do: bool = False,
    ) -> Spawned:
        """Once for each key."""
        assert turn.home is not None
        async with self._changing:
            await self.catch_up(store, turn.home)
            for each in (earlier := self.of(name)):
                if each.by == key or (any_will_do and each.id not in self.despawned):
                    return each
            if most and len(earlier) >= most:
                ids = ", ".join(each.id for each in earlier if each.id not in self.despawned)
                why = (
                    f'spawn_limit: this conversation may spawn "{name}" only {most}x (max_spawns).'
                )
                raise ToolError(why + (ids and f" Give the task to: {ids}."))
            if len(self.spawned) >= _MOST_SPAWNS:
                raise ToolError(f"spawn_limit: a conversation may spawn {_MOST_SPAWNS} agents.")
            spawned = Spawned(f"{name}#{len(earlier) + 1}", name, key)
            await turn.home.append(turn, spawned)
            self.spawned[spawned.id] = spawned
            return spawned

    async def despawn(self, turn: Turn, spawned: Spawned, reason: str) -> None:
        assert turn.home is not None
        async with self._changing:
            if spawned.id not in self.despawned:
                await turn.home.append(turn, Despawned(spawned.id, reason))
                self.despawned.add(spawned.id)
