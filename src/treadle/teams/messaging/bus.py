"""Each user's topics, and the streams that read them."""

import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product

from treadle.core.errors import Code, TreadleError
from treadle.core.records import digest_of
from treadle.core.schedules import Event
from treadle.core.tasks import uninterrupted
from treadle.runtime.engine import Engine
from treadle.store.fleet import Signals
from treadle.store.messaging.topics import Published, TopicStore
from treadle.teams.messaging.bounds import (
    MESSAGE_BYTES,
    require_metadata,
    require_name,
    require_size,
)
from treadle.teams.messaging.presence import Presence, require_room

Listener = Callable[[Event], Awaitable[None]]
_ENDINGS = "unsubscribed"


def matches(pattern: str, name: str) -> bool:
    """Loom's globs, in which `*` crosses dots but no slash. No pattern matches everything."""
    wanted, parts = pattern.replace("[^", "[!").split("/"), name.split("/")
    return not pattern or (len(wanted) == len(parts) and all(map(fnmatchcase, parts, wanted)))


@dataclass(eq=False)
class Subscription:
    agent: str
    pattern: str
    accepts: Callable[[Published], bool]
    cursor: int
    id: str = field(default_factory=lambda: f"sub_{secrets.token_hex(8)}")
    is_ended: bool = False

    def wants(self, message: Published) -> bool:
        return not self.is_ended and matches(self.pattern, message.topic) and self.accepts(message)


class Bus:
    def __init__(self, engine: Engine, listeners: Sequence[Listener]) -> None:
        self._engine, self._listeners = engine, listeners
        self.store, self.presence = (
            TopicStore(engine.database),
            Presence(Signals(engine.database.fleet, "topics")),
        )
        self._subscriptions: dict[str, list[Subscription]] = {}
        self._fleet = engine.database.fleet
        self._fleet.hear(_ENDINGS, self._hear_ending)

    def subscriptions(self, owner: str) -> list[Subscription]:
        return [each for each in self._subscriptions.get(owner, ()) if not each.is_ended]

    async def publish(
        self, owner: str, message: Published, only_agents: Sequence[str] = (), turn_key: str = ""
    ) -> tuple[Published, int]:
        """Once for each id, though the listeners hear of every try. Counts its subscribers."""
        require_name("topic", message.topic)
        require_size("The message", len(message.value), MESSAGE_BYTES)
        require_metadata(message.metadata)
        keep = self._engine.spec.communication.keep_messages

        async def store_and_tell() -> tuple[Published, int]:
            stored = await self.store.add(owner, message, keep)
            self.presence.changes.fire(owner)
            if (stored.topic, stored.value) != (message.topic, message.value):
                problem = "Another message has this id. Give each its own, or leave it out."
                raise TreadleError(Code.ALREADY_EXISTS, problem, "key_conflict")
            readers = sum(each.wants(stored) for each in self.subscriptions(owner))
            name, text = f"{stored.id} {stored.at}", stored.value.decode(errors="replace")
            for listener in self._listeners:
                await listener(Event(owner, stored.topic, name, text, (*only_agents,), turn_key))
            return stored, readers

        return await uninterrupted(store_and_tell())  # also if its caller leaves

    @contextmanager
    def subscribed(self, owner: str, subscription: Subscription) -> Iterator[None]:
        require_room(len(self._subscriptions.get(owner, ())))
        self._subscriptions.setdefault(owner, []).append(subscription)
        try:
            yield
        finally:
            self._subscriptions[owner].remove(subscription)
            if not self._subscriptions[owner]:
                del self._subscriptions[owner]

    async def follow(self, owner: str, reader: Subscription) -> AsyncGenerator[Published, None]:
        """A slow reader holds one page, and is told if it has missed anything."""
        signal = self.presence.changes.of(owner)
        while not reader.is_ended:
            changed = signal.next()
            lost, found = await self.store.after(owner, reader.cursor)
            if lost > 0 and not reader.is_ended:
                problem = f"The stream fell behind, and {lost:,} messages are no longer kept."
                raise TreadleError(Code.ABORTED, f"{problem} Subscribe again.", "fell_behind")
            for reader.cursor, message in found:
                if reader.wants(message):
                    is_stale = 0 < message.ttl_seconds < time.time() - message.at
                    self.presence.count(owner, message.topic, "dropped" if is_stale else "sent")
                    if not is_stale:
                        yield message
            if not found:
                self.presence.refuse_if_closed()
                await changed.wait()

    def end(self, owner: str, agent: str = "", subscription_id: str = "") -> bool:
        """On every replica. What is left empty matches all. False if there surely was none."""
        self._fleet.tell(_ENDINGS, wanted := _selector(owner, agent, subscription_id))
        return self._end_here(owner, wanted) or self._fleet.is_shared

    async def erase(self, owner: str) -> None:
        self.end(owner)
        await self.store.erase(owner)
        self.presence.forget(owner)

    def _hear_ending(self, wanted: str | None) -> None:
        if wanted:
            for owner in self._subscriptions:
                self._end_here(owner, wanted)

    def _end_here(self, owner: str, wanted: str) -> bool:
        found = False
        for each in self.subscriptions(owner):
            ways = product(("", each.agent), ("", each.id))
            if any(_selector(owner, *way) == wanted for way in ways):
                each.is_ended = found = True
        if found:
            self.presence.changes.fire(owner)
        return found


def _selector(owner: str, agent: str, subscription_id: str) -> str:
    """Short enough for a notice, whatever a caller sent."""
    return digest_of(repr((owner, agent, subscription_id)).encode())
