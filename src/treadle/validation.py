"""Checking files offline, with the compiler that the server uses."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from treadle.app import make_compiler, make_toolbox
from treadle.core.records import agent_id
from treadle.providers.selection import Providers, UnknownProvider
from treadle.registry.compiler import Look, Survey
from treadle.registry.folder import (
    DEFINITION_FOLDERS,
    Content,
    bytes_of,
    files_under,
    read_bounded,
)
from treadle.registry.live_settings import LiveSettings
from treadle.runtime.building.deployment import Deployment
from treadle.spec.backend_reader import read_backend_file
from treadle.spec.layouts import parse_file
from treadle.spec.library import PATTERNS, SKILLS, Shelf
from treadle.spec.llm import LlmSpec
from treadle.spec.problems import Place, Problem, Report, SpecError, did_you_mean
from treadle.spec.server import FILE_NAMES
from treadle.spec.server_reader import find_server_file
from treadle.spec.settings import load_settings
from treadle.spec.skill_files import is_markdown_skill
from treadle.spec.sources import Sources
from treadle.spec.variables import Variables
from treadle.spec.yaml_file import YAML_SUFFIXES
from treadle.tools.toolbox import Toolbox

_FOLDERS = (*DEFINITION_FOLDERS, "backends", SKILLS, PATTERNS)
_STRAY_SKILL = "it is read only in skills/. Use `treadle skills add`."


@dataclass
class Verdict:
    files: int = 0
    agents: list[str] = field(default_factory=list)
    problems: set[Problem] = field(default_factory=set)


def validate(paths: Iterable[Path], root: Path | None = None) -> Verdict:
    """Each file is judged within its project, where its templates, prompts and tools are."""
    verdict, projects = Verdict(), dict[Path, set[Path]]()
    for path in (Path(os.path.abspath(path)) for path in paths):
        files = _files_in(path)
        if not files:
            why = "there is no YAML file here" if path.exists() else "no such file or folder"
            verdict.problems.add(Problem(Place(_shown(path)), f"{why}. Check the path."))
        for file in files:
            project = Path(os.path.abspath(root)) if root else _project_of(file, path)
            projects.setdefault(project, set()).add(file)
    for project, chosen in projects.items():
        verdict.files += len(chosen)
        for problem in _check_project(project, chosen, verdict.agents):
            line = problem.place.line
            place = Place(_shown(project / problem.place.file), line) if line else problem.place
            verdict.problems.add(replace(problem, place=place))
    return verdict


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    if not (path / "agents").is_dir():
        return _checked_under(path)
    # A project may hold YAML of other programs, which the server never reads.
    found = [file for name in _FOLDERS for file in _checked_under(path / name)]
    return [*found, *filter(None, [find_server_file(path)])]


def _checked_under(folder: Path) -> list[Path]:
    files = files_under(str(folder), None, (*YAML_SUFFIXES, ".md"))
    return [Path(f) for f in files if is_markdown_skill(f) or not f.lower().endswith(".md")]


def _project_of(file: Path, given: Path) -> Path:
    """The server reads all of agents/, whatever its subfolders are called."""
    if (given / "agents").is_dir():
        return given
    for names in (("agents",), _FOLDERS):
        for folder in file.parents:
            if folder.name in names and not (folder / "agents").is_dir():
                return folder.parent
    return given if given.is_dir() else file.parent


def _check_project(root: Path, chosen: set[Path], agents: list[str]) -> set[Problem]:
    """Adds the names of the valid agents to `agents`."""
    config = next((file for file in chosen if file.name in FILE_NAMES), None)
    try:
        settings = load_settings(root, config=config)
        providers = Providers(settings.spec, settings.environ, root)
        providers.select(LlmSpec())
    except SpecError as error:
        return set(error.problems)
    except UnknownProvider as error:
        return {Problem(Place(str(config or find_server_file(root) or root)), str(error))}

    def look(path: str) -> Content:
        return read_bounded(f"{root}/{path}", settings.spec.limits.file_bytes)

    paths = {os.path.relpath(file, root) for file in chosen if file != config}
    shelved = {path for path in paths if path.partition("/")[0] in (SKILLS, PATTERNS)}
    strays = set(filter(is_markdown_skill, paths - shelved))
    others = paths - shelved - strays
    definitions = {path for path in others if not _is_backend_file(path, look)}
    neighbours = (file for name in DEFINITION_FOLDERS for file in files_under(str(root / name)))
    everything = definitions | {os.path.relpath(file, root) for file in neighbours}

    toolbox = make_toolbox(LiveSettings(settings), None)
    compiler = make_compiler(settings, providers, toolbox)
    survey = compiler.survey({path: look(path) for path in everything}, look)
    agents += (name for name, built in survey.built.items() if built.revision.entry in definitions)
    problems = {
        *(settings.warnings if config else ()),
        *(Problem(Place(path), _STRAY_SKILL, is_warning=True) for path in strays),
        *(problem for path in others for problem in _backend_problems(path, toolbox, look)),
        *_definition_problems(survey, definitions),
    }
    # An agent's warning of a broken skill or pattern would repeat that file's own error.
    repeats = {*survey.skills.warnings(), *survey.patterns.warnings()}
    problems -= {each for each in repeats if each.place.file in shelved}
    of_libraries = survey.skills.problems | survey.patterns.problems
    return problems | {each for each in of_libraries if each.place.file in shelved}


def _definition_problems(survey: Survey[Deployment], paths: set[str]) -> Iterator[Problem]:
    yield from (each for each in survey.other_warnings if each.place.file in paths)
    for rejection in survey.rejections:
        yield from rejection.problems if rejection.file in paths else ()
    known = {*survey.built, *map(agent_id, survey.built)}
    for built in survey.built.values():
        if built.revision.entry not in paths:
            continue
        yield from built.warnings
        # A server says this in the agent's status, as it also knows the agents sent by RPC.
        for index, delegate in enumerate(built.definition.spec.delegates):
            if delegate.agent not in known:
                name = built.definition.shown.delegates[index].agent
                hint = did_you_mean(name, survey.built) or " Its tasks fail until there is one."
                message = f'no file defines a valid agent "{name}".{hint}'
                yield Problem(built.definition.place("delegates", index), message, is_warning=True)


def _is_backend_file(path: str, look: Look) -> bool:
    return path.startswith("backends/") and isinstance(look(path), bytes)


def _backend_problems(path: str, toolbox: Toolbox, look: Look) -> Iterable[Problem]:
    """If the file holds a backend, as if an agent named it."""
    settings, report, data = toolbox.host.settings(), Report(), look(path)
    limits, variables = settings.spec.limits, Variables(settings.environ)
    if not isinstance(data, bytes):
        return ()
    if _is_backend_file(path, look) or parse_file(path, data, limits).has_backend:
        sources = Sources(lambda name: bytes_of(look(name)), limits, variables, Shelf(limits))
        try:
            backend = read_backend_file(path, data, sources, report)
            toolbox.backends.tools_of(backend, sources, report)
        except SpecError as error:
            report.add(error.problems)
    return report.problems


def _shown(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
