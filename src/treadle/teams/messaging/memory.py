"""Shared memory: which space a namespace means, and who watches it."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress

from treadle.core.errors import TreadleError
from treadle.core.tasks import uninterrupted
from treadle.runtime.engine import Engine
from treadle.store.fleet import Signals
from treadle.store.messaging.shared import CONFLICT, SharedStore, Space, Value, Write, run_number
from treadle.teams.messaging.bounds import require_metadata, require_name, require_size
from treadle.teams.messaging.presence import Presence, require_room

OF_A_RUN = ("workflow", "swarm", "debate", "session")


class SharedMemory:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.store = engine.valkey.shared if engine.valkey else SharedStore(engine.database)
        self.presence = Presence(Signals(engine.database.fleet, "shared"))
        self.watched: list[Space] = []

    async def run_of(self, owner: str, root: int, root_turn: int) -> int:
        """A run is the outermost turn, but a team's is its coordinator's whole session."""
        agent = await self.store.agent_of_turn(owner, root, root_turn)
        return run_number(root, 0 if self.is_team(agent) else root_turn)

    def is_team(self, agent_id: str) -> bool:
        with suppress(TreadleError):  # an agent that is gone leads no team
            live = self._engine.registry.find(agent_id).live
            return bool(live and live.definition.team)
        return False

    async def put(self, space: Space, write: Write) -> int:
        """Returns the new version."""
        limits = self._engine.spec.shared_memory
        require_name("key", write.key)
        require_size("The value", len(write.value), limits.value_bytes)
        require_metadata(write.metadata)
        with self._counting(space, "writes"):
            try:
                return await uninterrupted(self.store.put(space, write, limits))
            finally:
                self.presence.changes.fire(space.owner)

    async def get(self, space: Space, key: str) -> Value | None:
        with self._counting(space, "reads"):
            return await self.store.get(space, require_name("key", key))

    async def delete(self, space: Space, key: str, expected: int | None) -> int:
        with self._counting(space, "writes"):
            return await self.store.delete(space, require_name("key", key), expected)

    @contextmanager
    def watching(self, space: Space) -> Iterator[None]:
        require_room(sum(each.owner == space.owner for each in self.watched))
        self.watched.append(space)
        try:
            yield
        finally:
            self.watched.remove(space)

    async def follow(self, space: Space, cursor: int) -> AsyncGenerator[Value, None]:
        """Each key that is written, as it is by then."""
        signal = self.presence.changes.of(space.owner)
        while True:
            changed = signal.next()
            if found := await self.store.written_after(space, cursor):
                for value in found:
                    yield value
                cursor = found[-1].number
            else:
                self.presence.refuse_if_closed()
                await changed.wait()

    async def erase(self, owner: str) -> None:
        await self.store.erase(owner)
        self.presence.forget(owner)

    @contextmanager
    def _counting(self, space: Space, what: str) -> Iterator[None]:
        try:
            yield
        except TreadleError as error:
            if error.cause == CONFLICT:
                self.presence.count(space.owner, (space.run, space.namespace), "conflicts")
            raise
        self.presence.count(space.owner, (space.run, space.namespace), what)
