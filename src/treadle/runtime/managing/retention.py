"""Removing many sessions: by age, at the end of their time as deleted, or all of one user's."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from treadle.core.errors import TreadleError
from treadle.core.identity import TRIAL_USER
from treadle.core.logs import log, log_bug
from treadle.core.units import DAY
from treadle.knowledge.knowledge import Knowledge
from treadle.runtime.managing.sessions import Sessions
from treadle.spec.storage import RetentionSpec
from treadle.store.artifacts import ArtifactStore
from treadle.store.audit import AuditStore
from treadle.store.removal import Choice

_TRIAL_SECONDS = 60  # no check or replay rests that long between its turns


@dataclass
class Removed:
    """Or, in a dry run, what would be."""

    sessions: int = 0
    messages: int = 0
    artifacts: int = 0
    is_unfinished: bool = False


class Retention:
    def __init__(
        self,
        sessions: Sessions,
        artifacts: ArtifactStore,
        audit: AuditStore,
        knowledge: Knowledge,
        spec: RetentionSpec,
    ) -> None:
        self._audit, self._knowledge = audit, knowledge
        self._sessions, self._artifacts, self._spec = sessions, artifacts, spec
        self._removal = sessions.store.removal

    async def keep_applying(self) -> None:
        """Runs until cancelled. It also finishes the purges that a crash or a caller left."""
        while True:
            self._removal.is_behind.clear()
            try:
                async with self._sessions.store.fleet.holding("retention"):
                    await self._apply()
            except TreadleError as error:
                log.error("cannot apply retention; will try again", why=error.loggable)
            except Exception as error:
                log_bug("retention failed", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._spec.check_seconds):
                    await self._removal.is_behind.wait()

    async def drop_trials(self) -> None:
        """Those that the last process left, which may hold copies of users' conversations."""
        await self._mark(Choice(TRIAL_USER), purge=True, dry_run=False)

    async def remove(self, choice: Choice, *, purge: bool, dry_run: bool) -> Removed:
        removed = await self._mark(choice, purge=purge, dry_run=dry_run)
        removed.is_unfinished = not (dry_run or await self._removal.finish_purges())
        return removed

    async def erase_user(self, owner: str, *, dry_run: bool) -> Removed:
        """Ends the user's turns, and purges whatever the period for deleted sessions is."""
        artifacts = await self._artifacts.count_every(owner)
        if not dry_run:
            await self._removal.doom_uploads(owner)
        removed = await self._mark(Choice(owner), purge=True, dry_run=dry_run)
        if not dry_run:  # only now, as ending a turn may add to its usage
            await self._sessions.store.usage.disown(owner)
            await self._audit.disown(owner)
            await self._knowledge.erase(owner)
            self._removal.note_remains()
            removed.is_unfinished = not await self._removal.finish_purges()
        removed.artifacts = artifacts
        return removed

    async def _apply(self) -> None:
        spec, now, idle = self._spec, time.time(), Removed()
        if spec.idle_days:
            choice = Choice(idle_since=now - spec.idle_days * DAY)
            idle = await self._mark(choice, purge=False, dry_run=False)
        await self._removal.recover_copies()
        left_behind = Choice(TRIAL_USER, idle_since=now - _TRIAL_SECONDS)
        await self._mark(left_behind, purge=True, dry_run=False)
        choice = Choice(deleted_before=now - spec.keep_deleted_days * DAY)
        expired = await self.remove(choice, purge=True, dry_run=False)
        await self._sessions.store.usage.drop_calls(now - spec.usage_days * DAY)
        await self._audit.drop_events(now - spec.audit_days * DAY)
        if idle.sessions or expired.sessions:
            log.info("applied retention", idle=idle.sessions, expired=expired.sessions)

    async def _mark(self, choice: Choice, *, purge: bool, dry_run: bool) -> Removed:
        removed = Removed()
        async for found in self._removal.find(choice):
            if dry_run or await self._sessions.take_away(found, choice, purge=purge):
                removed.sessions += 1
                removed.messages += found.messages
        return removed
