"""Keeping the store in step with the schedules that workflows' files have."""

import asyncio
import secrets
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from treadle.core.records import digest_of
from treadle.core.schedules import Schedule
from treadle.core.units import DAY
from treadle.registry.registry import Registry
from treadle.runtime.building.deployment import Deployment
from treadle.store.schedules import ScheduleStore
from treadle.store.scope import as_server
from treadle.teams.schedules import rules

_KEPT_SECONDS = 7 * DAY


class FileSchedules:
    def __init__(
        self, registry: Registry[Deployment], store: ScheduleStore, now: Callable[[], float]
    ) -> None:
        self._registry, self._store, self._now = registry, store, now
        self._wanted: dict[str, Schedule] = {}
        self._stale: asyncio.Event | None = None  # set once the registry has changed again
        self._lock = asyncio.Lock()

    async def synced(self) -> list[Schedule]:
        """As the files have them, once the store does too. Free while no agent has changed."""
        async with self._lock:
            if self._stale is None or self._stale.is_set():
                stale = self._registry.changed.next()
                with as_server():
                    await self._sync()
                self._stale = stale
        return list(self._wanted.values())

    async def _sync(self) -> None:
        slots, wanted = self._registry.listed(), {}
        for slot in slots:
            if slot.live and (flow := slot.live.definition.workflow) and (spec := flow.schedule):
                name = f"{rules.slug_of(slot.name)}-{digest_of(slot.name.encode())[:8]}"
                terms, source = rules.terms_of(spec), slot.live.revision.entry
                wanted[name] = Schedule(
                    name, "", spec.user, slot.name, slot.id, terms, (slot.name,), source=source
                )
        # One that cannot be built keeps its schedule, whose history then says why nothing runs.
        unbuilt = {slot.id for slot in slots if not slot.live}
        stored = {
            each.id: each async for each in self._store.each("", every_file=True, removed_too=True)
        }
        for name, old in stored.items():
            if name not in wanted and old.agent_id not in unbuilt:
                await self._store.change(name, partial(_removed, self._now()))
        for name, schedule in wanted.items():
            merged = partial(_merged, schedule, self._now())
            if merged(stored.get(name)) != stored.get(name):
                await self._store.change(name, merged)
        self._wanted = wanted


def afresh(schedule: Schedule) -> Schedule:
    """With no history, and no session to resume."""
    return replace(schedule, nonce=secrets.token_hex(10), counts={}, wakes=(0, 0))


def _removed(now: float, old: Schedule | None) -> Schedule | None:
    """Out of sight, but kept for a while: a change of branch must not lift a pause."""
    if old is None or (old.removed_at and now - old.removed_at > _KEPT_SECONDS):
        return None
    terms = replace(old.terms, enabled=False)
    return replace(old, terms=terms, next_at=None, removed_at=old.removed_at or now)


def _merged(wanted: Schedule, now: float, old: Schedule | None) -> Schedule:
    if old is None or old.owner != wanted.owner:  # one user's history is not another's to read
        return rules.revised(
            None, afresh(replace(wanted, is_paused=bool(old and old.is_paused))), now
        )
    return rules.revised(
        old, replace(old, terms=wanted.terms, source=wanted.source, removed_at=0), now
    )
