"""Finding agents. Look-ups read a snapshot, and wait for no change."""

import asyncio
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Generic

from treadle.core.errors import Code, TreadleError
from treadle.core.identity import TRIAL_USER
from treadle.core.records import SessionKey
from treadle.core.signal import Signal
from treadle.registry.compiler import A, Built
from treadle.registry.slots import Slot
from treadle.spec.problems import did_you_mean

INLINE = "(inline)"
_CHECKS_WAIT_SECONDS = 300  # for a call that has no deadline


class Directory(Generic[A]):
    def __init__(self) -> None:
        self._slots: dict[str, Slot[A]] = {}
        self._by_id: dict[str, Slot[A]] = {}
        self._inline: Built[A] | None = None
        self._is_closed = False
        self.changed = Signal()

    def listed(self) -> list[Slot[A]]:
        return sorted(self._by_id.values(), key=lambda slot: slot.name)

    def name_of(self, agent_id: str) -> str:
        """Also of a retired agent, whose sessions remain."""
        slot = self._by_id.get(agent_id) or next(
            (slot for slot in self._slots.values() if slot.id == agent_id), None
        )
        return slot.name if slot else agent_id

    def id_of(self, reference: str) -> str:
        return self._slots[reference].id if reference in self._slots else reference

    def find(self, reference: str, *, hints: bool = True) -> Slot[A]:
        """Without `hints` its error names no other agent."""
        slot = self._by_id.get(reference) or self._slots.get(reference)
        if slot and slot.is_listed:
            return slot
        if not reference:
            raise TreadleError(Code.INVALID_ARGUMENT, "Give an agent's id or name in agent_id.")
        names = [slot.name for slot in self.listed()]
        name = self.name_of(reference)[:200]
        hint = (did_you_mean(name, names) or f" {_known(names)}") if hints else ""
        raise TreadleError(Code.NOT_FOUND, f'There is no agent "{name}".{hint}')

    async def ready(
        self, reference: str, session: SessionKey | None = None, *, hints: bool = True
    ) -> tuple[str, Built[A]]:
        """As `serving`, but waits for the checks of an agent's first revision."""
        if reference and reference not in self._by_id and reference not in self._slots:
            await self.catch_up_with_replicas()  # one of them may just have made it
        if not (session and session.owner == TRIAL_USER) and self.awaits_checks(reference):
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECKS_WAIT_SECONDS):
                    while self.awaits_checks(reference) and not self._is_closed:
                        await self.changed.next().wait()
            if self._is_closed:
                raise TreadleError(Code.UNAVAILABLE, "The server is shutting down.", "suspended")
        return self.serving(reference, session, hints=hints)

    async def catch_up_with_replicas(self) -> None:
        raise NotImplementedError

    def with_canary(self, agent_id: str) -> Slot[A] | None:
        slot = self._by_id.get(agent_id)
        return slot if slot and slot.stage == "canary" else None

    def awaits_checks(self, reference: str) -> bool:
        slot = self._by_id.get(reference) or self._slots.get(reference)
        with suppress(TreadleError):
            slot = slot if reference else self._default()
        return bool(slot and slot.awaits_checks)

    def serving(
        self, reference: str, session: SessionKey | None = None, *, hints: bool = True
    ) -> tuple[str, Built[A]]:
        """The id and the revision of an agent that takes calls. With no name, the default."""
        if reference == INLINE and self._inline:
            return INLINE, self._inline
        slot = self.find(reference, hints=hints) if reference else self._default()
        if session and session.owner == TRIAL_USER:
            built = slot.for_trials
        else:
            built = slot.built_for(session) if slot.live else None
        if built and slot.status != "stopped":
            return slot.id, built
        code, why, cause = Code.FAILED_PRECONDITION, "", ""
        if slot.status == "stopped":
            why = f"is stopped. Start it with: treadle agents start {shlex.quote(slot.name)}"
        elif slot.is_stalled:
            why, cause = f"cannot run its checks. {slot.delay}", "no_revision"
        elif slot.status == "initializing":
            code, why = Code.UNAVAILABLE, "is still initializing. Try again shortly."
        else:
            why, cause = f"has no working revision. {slot.error}", "no_revision"
        raise TreadleError(code, f'The agent "{slot.name}" {why}', cause)

    def deployed(self, reference: str) -> Slot[A]:
        slot = self.find(reference)
        if not slot.is_deployed:
            message = f'The agent "{slot.name}" has no accepted revision. {slot.error}'
            raise TreadleError(Code.FAILED_PRECONDITION, message.strip())
        return slot

    def _default(self) -> Slot[A]:
        if (named := self._slots.get("default")) and named.is_deployed:
            return named
        plain = [slot for slot in self.listed() if not slot.is_of_workflow] or self.listed()
        deployed = [slot for slot in plain if slot.is_deployed] or plain
        if len(deployed) == 1:
            return deployed[0]
        known = _known([slot.name for slot in deployed])
        raise TreadleError(Code.INVALID_ARGUMENT, f"Name an agent in agent_id. {known}")

    async def decided(self, name: str, revision: str) -> Slot[A]:
        """Once that revision's checks have a verdict, or it is the candidate no longer."""
        while (slot := self.find(name)).stage == "checking" and not self._is_closed:
            if slot.record and slot.record.candidate != revision:
                break
            await self.changed.next().wait()
        return slot

    def note_delay(self, name: str, revision: str, why: str, *, is_stalled: bool = False) -> bool:
        """Of that candidate's checks. Returns whether it is news."""
        slot = self._slots[name]
        if is_news := bool(slot.record and slot.record.candidate == revision and slot.delay != why):
            self._show(self._slots | {name: replace(slot, delay=why, is_stalled=is_stalled)})
        return is_news

    def close(self) -> None:
        """No more checks will run, so nobody waits for any."""
        self._is_closed = True
        self.changed.fire()

    def _show(self, slots: Mapping[str, Slot[A]]) -> None:
        self._slots = dict(slots)
        self._by_id = {slot.id: slot for slot in slots.values() if slot.is_listed}
        self.changed.fire()


def _known(names: list[str]) -> str:
    if not names:
        return "The server has none: save one in its agents/ folder."
    return f"The agents are: {', '.join(names[:50])}{', …' if len(names) > 50 else ''}."
