"""From what a model wrote to a revision that could be deployed, or to what is wrong with it."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import yaml
from msgspec import Struct

from treadle.core.errors import TreadleError
from treadle.core.records import agent_id
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten
from treadle.core.tool import ToolError
from treadle.registry.casting import casting_problems
from treadle.registry.compiler import Built
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.releasing.widening import widenings
from treadle.runtime.turn import Turn
from treadle.spec.layouts import Document, parse_file
from treadle.spec.problems import Place, Problem
from treadle.teams.authoring import bounds
from treadle.teams.authoring.masking import MASK

Config = str | dict[str, Any]
MAX_BYTES = 64 * 1024  # which a person can read, and every client shows whole
_MAX_PROBLEMS = 30
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_UNNAMED = "draft.yaml"


class Invalid(ToolError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(["invalid_config: nothing was done. Mend this:", *problems]))
        self.problems = problems


class Draft(Struct, frozen=True):
    built: Built[Deployment]
    slot: Slot[Deployment] | None  # of the agent that has its name now
    widenings: list[str]
    warnings: list[str]


def as_text(config: Config | None) -> str:
    if not config:
        raise ToolError("invalid_arguments: give the whole file in config, as YAML text.")
    if isinstance(config, dict):
        config = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    if len(config.encode()) > MAX_BYTES:
        raise ToolError(f"invalid_arguments: config may take {MAX_BYTES:,} bytes. Shorten it.")
    return config.replace("\r\n", "\n")


def slot_named(engine: Engine, name: str) -> Slot[Deployment] | None:
    try:
        return engine.registry.find(name, hints=False)
    except TreadleError:
        return None


async def planned(engine: Engine, turn: Turn, text: str) -> Draft:
    """Raises ToolError. It changes nothing."""
    document = await in_daemon_thread(lambda: _document(engine, text))
    name = str(document.name or "").strip()
    slot = slot_named(engine, name)
    if not (slot.name == name if slot else _NAME.fullmatch(name)):
        fix = 'Give "metadata.name" 1 to 64 letters, digits, dots, _ or -, and no agent\'s id.'
        raise _invalid(text, _UNNAMED, [Problem(document.place, f"the name is unusable. {fix}")])
    bounds.require_other(engine, turn, name)
    live = slot.live if slot else None
    readable = engine.spec.server.rpc_variables
    if strays := [
        *bounds.stray_files(document.body, live.revision.files if live else ()),
        *bounds.stray_variables(document, readable),
    ]:
        raise _invalid(text, _UNNAMED, strays)
    path = _path_for(document, name, live)
    plan = await engine.registry.plan({path: text.encode()})
    problems = [_without_values(each, readable) for each in plan.problems]
    if (built := plan.built) is None:
        raise _invalid(text, path, problems)
    if built.name != name:
        fix = 'Write "metadata.name" without a variable or a parameter.'
        raise _invalid(text, _UNNAMED, [Problem(document.place, f"the name is unusable. {fix}")])
    bounds.require_no_author(built)
    problems += _casting(engine, built)
    if any(not each.is_warning for each in problems):
        raise _invalid(text, path, problems)
    wider = await in_daemon_thread(lambda: widenings(live, built))
    return Draft(built, slot, wider, _worded(text, path, problems))


def _document(engine: Engine, text: str) -> Document:
    """Blocks."""
    for number, line in enumerate(text.split("\n"), 1):
        place = Place(_UNNAMED, number)
        if unseen := [each for each in line if not (each.isprintable() or each == "\t")]:
            why = f"an approver could not see the character {unseen[0]!a}."
            fix = "Take it out, or write it as an escape in double quotes."
            raise _invalid(text, _UNNAMED, [Problem(place, f"{why} {fix}")])
        if MASK in line:
            why = "this stands for a secret that you were not shown."
            fix = "Use a ${VARIABLE}, or ask the user to edit the file."
            raise _invalid(text, _UNNAMED, [Problem(place, f"{why} {fix}")])
    file = parse_file(_UNNAMED, text.encode(), engine.spec.limits)
    if file.is_rejected:
        raise _invalid(text, _UNNAMED, file.problems)
    first, *others = file.documents or (None,)
    if first is None or others or first.is_template or first.seat or file.has_backend:
        raise ToolError(
            "not_supported: config must hold one Agent, or one Workflow that has a type, and "
            "nothing else. Templates, backend files, skills and teams with an entrypoint are "
            "files that a person saves: give the user their text. Nothing was done."
        )
    return first


def _path_for(document: Document, name: str, live: Built[Deployment] | None) -> str:
    """That of the agent's file, if it has one to itself, so that a diff lines the two up."""
    folder = "workflows" if document.workflow else "agents"
    if live and live.revision.entry.startswith(f"{folder}/") and not live.definition.team:
        return live.revision.entry
    return f"{folder}/{name if _NAME.fullmatch(name) else agent_id(name)}.yaml"


def _casting(engine: Engine, built: Built[Deployment]) -> list[Problem]:
    slots = engine.registry.listed()
    definitions = {slot.name: slot.live.definition for slot in slots if slot.live}
    definitions[built.name] = built.definition
    found = casting_problems(definitions, {agent_id(name): name for name in definitions})
    return [problem for name, problem in found if name == built.name]


def _without_values(problem: Problem, variables: Iterable[str]) -> Problem:
    """A backend's message may name the file that its address stands for."""
    message = problem.message
    for name in variables:
        if value := os.environ.get(name):
            message = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", f"${{{name}}}", message)
    return replace(problem, message=message)


def _invalid(text: str, path: str, problems: Iterable[Problem]) -> Invalid:
    return Invalid(_worded(text, path, problems))


def _worded(text: str, path: str, problems: Iterable[Problem]) -> list[str]:
    """Each quotes its line, as a model counts lines badly and may have sent an object."""
    lines, worded = text.split("\n"), []
    for each in sorted(set(problems), key=lambda p: (p.is_warning, p))[:_MAX_PROBLEMS]:
        if each.place.file == path and 0 < each.place.line <= len(lines):
            where = f"line {each.place.line} ({shorten(lines[each.place.line - 1], 80)})"
            worded.append(f"{where}: {'warning: ' * each.is_warning}{each.message}")
        else:
            worded.append(str(each))
    return worded
