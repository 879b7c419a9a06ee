"""What a verdict rests on, besides the revision itself."""

from contextlib import suppress
from typing import NamedTuple

from treadle.core.errors import TreadleError
from treadle.core.records import digest_of
from treadle.registry.compiler import Built
from treadle.registry.directory import Directory
from treadle.runtime.building.deployment import Deployment


class Grounds(NamedTuple):
    key: str  # the models, and the revisions of the agents that it hands work to
    lacking: str = ""  # a member of the workflow that is not settled yet


def grounds_of(built: Built[Deployment], directory: Directory[Deployment]) -> Grounds:
    judges = any(case.expect.judge for case in built.definition.spec.checks)
    roles, lacking = built.agent.roles, ""
    words = [roles["agent"][0].label, *[roles["judge"][0].label] * judges]
    others: dict[str, str] = {}
    waiting = [built]
    for each in waiting:
        members = each.definition.workflow.members if each.definition.workflow else ()
        for name in (*members, *(delegate.agent for delegate in each.definition.spec.delegates)):
            if name in others or name == built.name:
                continue
            other, is_settled = _standing(name, directory)
            others[name] = f"{other.revision.digest} {other.agent.model.label}" if other else ""
            waiting += [other] if other else []
            # Delegates are not waited for, as two agents may name each other.
            lacking = lacking or (str(name) if name in members and not is_settled else "")
    words += [digest_of(repr(sorted(others.items())).encode())[:12]] if others else []
    return Grounds(" ".join(words), lacking)


def _standing(name: str, directory: Directory[Deployment]) -> tuple[Built[Deployment] | None, bool]:
    with suppress(TreadleError):
        slot = directory.find(name, hints=False)
        return slot.for_trials, slot.status == "running" and slot.stage != "checking"
    return None, False
