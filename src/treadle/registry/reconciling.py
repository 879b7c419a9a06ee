"""How a survey of the files changes the registry's slots. No I/O."""

from collections.abc import Mapping
from dataclasses import replace

from treadle.registry.compiler import A, Built, Survey
from treadle.registry.slots import Slot
from treadle.spec.problems import Problem

RETIRE_AFTER_SECONDS = 1.0  # a folder that is being replaced comes back sooner


def reconcile(
    slots: Mapping[str, Slot[A]], survey: Survey[A], now: float, *, has_elders: bool = False
) -> dict[str, Slot[A]]:
    """Beside older replicas, a file that this folder has never held retires no agent."""
    errors = _errors_by_name(slots, survey)
    reconciled = {}
    for name in slots.keys() | survey.built.keys() | errors.keys():
        slot = slots.get(name) or Slot(name)
        if slot.initializing or slot.errors != errors.get(name, ()):
            slot = replace(slot, errors=errors.get(name, ()), initializing=False)
        if name in survey.built or not (has_elders and slot.is_unseen):
            slot = _follow_disk(slot, survey.built.get(name), now)
        elif slot.missing_since is not None:
            slot = replace(slot, missing_since=None)
        if slot.record or slot.errors:
            reconciled[name] = slot
    return reconciled


def _follow_disk(slot: Slot[A], built: Built[A] | None, now: float) -> Slot[A]:
    if built:
        slot = _follow_file(slot, built, now)
    elif slot.seen != "" and not slot.errors:
        return _follow_gap(slot, now)
    return slot if slot.missing_since is None else replace(slot, missing_since=None)


def _follow_file(slot: Slot[A], built: Built[A], now: float) -> Slot[A]:
    record, digest = slot.record, built.revision.digest
    if record and record.retired and not record.source and slot.seen != digest:
        slot = slot.returned(built, now)
    elif record is None or slot.is_news(digest, now):
        slot = slot.offered(built, now)
    if (record := slot.record) and slot.is_deployed:  # the same bytes may have been built anew
        if digest == record.revision and slot.live is not built:
            slot = slot.serving(built, now)
        elif digest == record.candidate and slot.candidate is not built:
            slot = replace(slot, candidate=built)
    return slot if slot.seen == digest else slot.having_seen(digest)


def _follow_gap(slot: Slot[A], now: float) -> Slot[A]:
    """Its file was here, or this is the first look."""
    if slot.record and slot.record.source:
        since = now if slot.missing_since is None else slot.missing_since
        if (slot.live or slot.candidate) and now - since < RETIRE_AFTER_SECONDS:
            return replace(slot, missing_since=since)
        slot = slot.with_record(now, retired=True, source="")
    return replace(slot, seen="", missing_since=None)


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
