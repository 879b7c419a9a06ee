"""Changing an agent: ask a person, do it at most once, and say what came of it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from treadle.core.entries import Decided, Noted
from treadle.core.errors import TreadleError
from treadle.core.tool import ToolContext, ToolError
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.releasing.widening import one_line
from treadle.runtime.session import Session
from treadle.runtime.tooling.asking import Asker, decide
from treadle.runtime.turn import Turn
from treadle.teams.authoring.bounds import TOOL, require_other
from treadle.teams.authoring.drafts import MAX_BYTES, Draft, planned, slot_named
from treadle.tools.policy import Policy

_LONGEST_WAIT_SECONDS = 120
Changed = Callable[[Slot[Deployment]], Slot[Deployment]]


class Change(Struct, frozen=True):
    """One call. It asks by itself and not through policy, so no rule or contract can spare it."""

    engine: Engine
    session: Session
    turn: Turn
    caller: ToolContext

    async def deploy(self, action: str, text: str, name: str) -> dict[str, Any]:
        name, digest = await self._once(lambda: self._deploy(action, text, name))
        return await self._outcome(name, digest)

    async def retire(self, reference: str) -> dict[str, Any]:
        name, _ = await self._once(lambda: self._retire(reference))
        if (slot := slot_named(self.engine, name)) and slot.is_deployed:
            raise ToolError(f'not_retired: "{name}" is deployed, as the server stopped. Try again.')
        return {"name": name, "outcome": "retired", "note": "Its sessions and any file remain."}

    async def _once(self, work: Callable[[], Awaitable[None]]) -> tuple[str, str]:
        """The agent's name and the revision, also if that was before a restart."""
        progress = self.turn.progress
        try:
            if self._step not in progress.steps.notes:
                await work()
        except ToolError:  # after a restart, what was asked before it may no longer be possible
            if asked := progress.tools.asks.get((self.caller.call_id, "approval")):
                await decide(self.session, self.turn, Decided(asked.id, "closed"))
            raise
        name, digest = progress.steps.notes[self._step]
        return name, digest

    @property
    def _step(self) -> str:
        return f"{TOOL}/{self.caller.idempotency_key}"

    async def _deploy(self, action: str, text: str, name: str) -> None:
        draft = await planned(self.engine, self.turn, text)
        _require_fit(action, name, draft)
        built = draft.built
        digest, grants = built.revision.digest, [*draft.widenings, *self._notices(draft)]
        heading = f'{action.replace("_", " the ").capitalize()} "{built.name}"?'
        listing = "".join(f"\n- {each}" for each in grants) or " It gains no tool or permission."
        listing += "".join(f"\n- {one_line(each)}" for each in draft.warnings)
        if len(listing.encode()) > MAX_BYTES:  # clients would cut the file that follows it
            raise ToolError("invalid_config: it grants more than a person can read. Grant less.")
        # Clients show the question and the arguments, so the revision stands for the text there.
        shown = {"action": action, "revision": digest}
        approver = await self._approved(
            built.name, draft.slot, f"{heading}{listing}\n\n{text}", shown
        )
        by = f"agent {self.caller.agent}, approved by {approver}"
        # The very build that was approved, whatever has since become of the files that it uses.
        await self._commit(
            built.name, digest, draft.slot, lambda slot: slot.offered(built, time.time(), by)
        )

    async def _retire(self, reference: str) -> None:
        if not reference:
            raise ToolError('invalid_arguments: give the agent or the workflow in "name".')
        slot = self.engine.registry.deployed(reference)
        require_other(self.engine, self.turn, slot.name)
        question = f'Retire "{slot.name}"? It takes no more calls. Its sessions remain.'
        await self._approved(slot.name, slot, question, {"action": "delete"})
        await self._commit(
            slot.name,
            "",
            slot,
            lambda now: now.with_record(time.time(), retired=True, stopped=False),
        )

    def _notices(self, draft: Draft) -> list[str]:
        """What the name alone brings."""
        name, notices = draft.built.name, []
        if draft.slot is None and name == "default":
            notices.append("It answers every call that names no agent.")
        if draft.slot is None and self.engine.registry.id_of(name) != name:
            notices.append("It takes over the sessions and memories of a retired agent.")
        return notices

    async def _approved(
        self, name: str, slot: Slot[Deployment] | None, question: str, shown: dict[str, Any]
    ) -> str:
        """By whom. A decision binds the arguments, so after a restart others are asked anew."""
        if self.turn.is_trial:  # where this tool never runs, and an Asker would approve unasked
            raise ToolError("denied: a check or a replay changes no agent.")
        assert self.turn.agent is not None
        seconds = Policy(self.engine.spec.tools, self.turn.agent.spec.tools).approval_seconds
        arguments = shown | {"name": name, "replaces": _revisions(slot)}
        asker = Asker(self.session, self.turn, self.caller.call_id, TOOL, arguments)
        decision = await asker.ask("approval", question, seconds)
        if decision.verdict == "expired":
            raise ToolError("denied: nobody approved this in time. Nothing was done.")
        if decision.verdict != "approved":
            reason = decision.text and f" ({decision.text})"
            raise ToolError(f"denied: a person refused this{reason}. Nothing was done.")
        return decision.by

    async def _commit(
        self, name: str, digest: str, seen: Slot[Deployment] | None, changed: Changed
    ) -> None:
        def if_unchanged(slot: Slot[Deployment]) -> Slot[Deployment]:
            if _revisions(slot) != _revisions(seen):
                raise ToolError(
                    f'conflict: "{name}" was changed while this waited for approval, so nothing '
                    "was done. Read it, and try again."
                )
            require_other(self.engine, self.turn, name)
            return changed(slot)

        await self.session.append(self.turn, Noted(self._step, [name, digest]))
        await self.engine.registry.change(name, if_unchanged)

    async def _outcome(self, name: str, digest: str) -> dict[str, Any]:
        assert self.turn.agent is not None
        seconds = min(_LONGEST_WAIT_SECONDS, self.turn.agent.spec.config.timeout_seconds / 3)
        with suppress(TimeoutError, TreadleError):  # the latter if there is no such agent now
            async with asyncio.timeout(seconds):
                await self.engine.registry.decided(name, digest)
        slot, about = slot_named(self.engine, name), {"name": name, "revision": digest[:12]}
        if slot and slot.record and slot.record.revision == digest:
            stopped = (
                {"note": "It is stopped, until a person starts it."} if slot.record.stopped else {}
            )
            return about | {"outcome": "live"} | stopped
        if not (slot and slot.record and slot.record.candidate == digest):
            why = "another change took its place, or the server stopped before it was deployed"
            raise ToolError(f"not_live: {why}. Read the agent before you try again.")
        if slot.stage == "canary":
            note = "It takes a share of the sessions, and goes live if they go well."
            return about | {"outcome": "canary", "note": note}
        if slot.stage == "checking":
            note = f"{slot.delay} It goes live if its checks pass. The action list will tell."
            return about | {"outcome": "checking", "note": note.strip()}
        kind = "workflow" if slot.is_of_workflow else "agent"
        raise ToolError(
            f"not_live: {slot.record.note}\nNo user gets this revision. Mend it with update_{kind}."
        )


def _revisions(slot: Slot[Deployment] | None) -> list[str]:
    """The live one and the one on its way, as far as there are any."""
    if not (slot and slot.record and slot.is_deployed):
        return []
    return list(filter(None, (slot.record.revision, slot.record.candidate)))


def _require_fit(action: str, name: str, draft: Draft) -> None:
    verb, _, kind = action.partition("_")
    slot, own = draft.slot, draft.built.name
    actual = "workflow" if draft.built.definition.workflow else "agent"
    if kind != actual:
        problem = f"config defines no {kind}. Use {verb}_{actual}"
    elif name not in ("", own):
        problem = f'config is for "{own}". Leave "name" out; nothing can be renamed'
    elif verb == "create" and slot:
        problem = f'"{own}" exists. Choose another name, or use update_{kind}'
    elif verb == "update" and not slot:
        problem = f'there is no {kind} "{own}". Use create_{kind}'
    elif slot and slot.live and slot.live.definition.team:
        problem = f'"{own}" belongs to a team, whose file a person edits. Choose another name'
    elif slot and slot.is_deployed and slot.is_of_workflow != (kind == "workflow"):
        problem = f'"{own}" is no {kind}. Choose another name'
    else:
        return
    raise ToolError(f"invalid_arguments: {problem}. Nothing was done.")
