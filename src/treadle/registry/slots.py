"""One name in the registry, and how a survey of the files changes it. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, Literal

import msgspec

from treadle.core.records import AgentRecord, agent_id
from treadle.registry.compiler import A, Built, Survey
from treadle.spec.problems import Problem

Status = Literal["initializing", "running", "stopped", "error"]
RETIRE_AFTER_SECONDS = 1.0  # a folder that is being replaced comes back sooner


@dataclass(frozen=True)
class Slot(Generic[A]):
    name: str
    record: AgentRecord | None = None  # None until a revision has been accepted
    live: Built[A] | None = None
    errors: tuple[Problem, ...] = ()  # of its file as it is now
    broken: tuple[Problem, ...] = ()  # why the stored revision cannot be built here
    running_since: float = 0.0
    missing_since: float | None = None
    initializing: bool = False

    @property
    def id(self) -> str:
        return self.record.id if self.record else agent_id(self.name)

    @property
    def is_deployed(self) -> bool:
        return self.record is not None and not self.record.retired

    @property
    def is_of_workflow(self) -> bool:
        """Such an agent is never the default one, unless it has that name."""
        if self.live:
            definition, file = self.live.definition, self.live.revision.entry
            return bool(definition.workflow or definition.team) or file.startswith("workflows/")
        return bool(self.record and self.record.source.startswith("workflows/"))

    @property
    def is_listed(self) -> bool:
        return self.is_deployed or bool(self.errors) or self.initializing

    @property
    def status(self) -> Status:
        if self.record and self.is_deployed and self.record.stopped:
            return "stopped"
        if self.live:
            return "running"
        return "initializing" if self.initializing else "error"

    @property
    def error(self) -> str:
        return "\n".join(map(str, dict.fromkeys((*self.errors, *self.broken))))

    def with_record(self, now: float, **changes: str | bool) -> "Slot[A]":
        assert self.record is not None
        record = msgspec.structs.replace(self.record, updated_at=now, **changes)
        return replace(self, record=record, live=None if record.retired else self.live)

    def deployed(self, built: Built[A], now: float) -> "Slot[A]":
        """A stopped agent takes the revision and stays stopped."""
        blank = AgentRecord(self.id, self.name, False, False, "", "", "", now, now)
        slot = replace(self, record=self.record or blank, broken=(), missing_since=None)
        changes: dict[str, str | bool] = {"revision": built.revision.digest, "retired": False}
        if not built.revision.from_rpc:
            changes |= {"source": built.revision.entry, "disk_revision": built.revision.digest}
        slot = slot.with_record(now, **changes)
        return replace(slot, live=built, running_since=self.running_since if self.live else now)


def reconcile(slots: Mapping[str, Slot[A]], survey: Survey[A], now: float) -> dict[str, Slot[A]]:
    errors = _errors_by_name(slots, survey)
    reconciled = {}
    for name in slots.keys() | survey.built.keys() | errors.keys():
        slot = slots.get(name) or Slot(name)
        if slot.initializing or slot.errors != errors.get(name, ()):
            slot = replace(slot, errors=errors.get(name, ()), initializing=False)
        slot = _follow_disk(slot, survey.built.get(name), now)
        if slot.record or slot.errors:
            reconciled[name] = slot
    return reconciled


def _follow_disk(slot: Slot[A], built: Built[A] | None, now: float) -> Slot[A]:
    record = slot.record
    if record and record.source and not (built or slot.errors):
        since = now if slot.missing_since is None else slot.missing_since
        if slot.live and now - since < RETIRE_AFTER_SECONDS:
            return replace(slot, missing_since=since)
        slot = slot.with_record(now, retired=True, source="", disk_revision="")
    elif built and (record is None or record.disk_revision != built.revision.digest):
        return slot.deployed(built, now)
    elif built and slot.live is not built and _is_live_revision(slot, built):
        # The same bytes, after a restart or a forced reload.
        slot = replace(slot, live=built, broken=(), running_since=slot.running_since or now)
    return slot if slot.missing_since is None else replace(slot, missing_since=None)


def _is_live_revision(slot: Slot[A], built: Built[A]) -> bool:
    return bool(slot.record and slot.is_deployed and slot.record.revision == built.revision.digest)


def _errors_by_name(
    slots: Mapping[str, Slot[A]], survey: Survey[A]
) -> dict[str, tuple[Problem, ...]]:
    """A rejected file holds on to the agents it defined, whatever it now seems to call them."""
    unbuilt: dict[str, list[str]] = {}
    for name, slot in slots.items():
        if slot.record and slot.record.source and name not in survey.built:
            unbuilt.setdefault(slot.record.source, []).append(name)
    claimed = {rejection.likely_name for rejection in survey.rejections}
    errors: dict[str, set[Problem]] = {}
    for rejection in survey.rejections:
        guess = rejection.likely_name
        names = [
            name for name in unbuilt.get(rejection.file, ()) if name == guess or name not in claimed
        ]
        if guess not in survey.built and (guess in slots or not names):
            names.append(guess)
        for name in names or [rejection.file]:
            errors.setdefault(name, set()).update(
                problem for problem in rejection.problems if not problem.is_warning
            )
    return {name: tuple(sorted(problems)) for name, problems in errors.items()}
