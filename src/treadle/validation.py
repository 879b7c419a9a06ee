"""Checking files offline, with the compiler that the server uses."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from treadle.app import make_compiler, make_toolbox
from treadle.providers.selection import Providers, UnknownProvider
from treadle.registry.compiler import Look
from treadle.registry.folder import (
    DEFINITION_FOLDERS,
    Content,
    bytes_of,
    files_under,
    read_bounded,
)
from treadle.registry.live_settings import LiveSettings
from treadle.spec.backend_reader import read_backend_file
from treadle.spec.layouts import parse_file
from treadle.spec.library import PATTERNS, SKILLS, Shelf
from treadle.spec.llm import LlmSpec
from treadle.spec.problems import Place, Problem, Report, SpecError
from treadle.spec.project import Sources
from treadle.spec.server import FILE_NAMES, find_server_file
from treadle.spec.settings import load_settings
from treadle.spec.skill_files import is_markdown_skill
from treadle.spec.variables import Variables
from treadle.spec.yaml_file import YAML_SUFFIXES
from treadle.tools.backends.supplier import Backends
from treadle.tools.files.supplier import FileTools
from treadle.tools.toolbox import Toolbox

_FOLDERS = (*DEFINITION_FOLDERS, "backends", SKILLS, PATTERNS)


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
    config = next((file for file in chosen if file.name in FILE_NAMES), None)
    try:
        settings = load_settings(root, config=config)
        providers = Providers(settings.spec, settings.environ, root)
        providers.select(LlmSpec())
    except SpecError as error:
        return set(error.problems)
    except UnknownProvider as error:
        return {Problem(Place(str(config or find_server_file(root) or root)), str(error))}
    problems = set(settings.warnings if config else ())
    wanted = {os.path.relpath(file, root) for file in chosen if file != config}

    def look(path: str) -> Content:
        return read_bounded(f"{root}/{path}", settings.spec.limits.file_bytes)

    shelved = {path for path in wanted if path.partition("/")[0] in (SKILLS, PATTERNS)}
    for path in filter(is_markdown_skill, wanted - shelved):
        problems.add(
            Problem(Place(path), "it is read only in skills/. Use `treadle skills add`.", True)
        )
        shelved.add(path)
    wanted -= shelved

    neighbours = (file for name in DEFINITION_FOLDERS for file in files_under(str(root / name)))
    toolbox = make_toolbox(LiveSettings(settings), None)
    for path in wanted.copy():
        data, is_apart = look(path), path.startswith("backends/")
        if isinstance(data, bytes):
            if is_apart or parse_file(path, data, settings.spec.limits).has_backend:
                problems.update(_check_backend(path, data, toolbox, look))
            if is_apart:
                wanted.remove(path)
    paths = wanted | {os.path.relpath(file, root) for file in neighbours}
    compiler = make_compiler(settings, providers, toolbox)
    survey = compiler.survey({path: look(path) for path in paths}, look)
    for built in survey.built.values():
        if built.revision.entry in wanted:
            agents.append(built.name)
            problems.update(built.warnings)
    for rejection in survey.rejections:
        problems.update(rejection.problems if rejection.file in wanted else ())
    of_libraries = survey.skills.problems | survey.patterns.problems
    problems.update(each for each in of_libraries if each.place.file in shelved)
    problems -= {  # each of which repeats an error
        each
        for each in {*survey.skills.warnings(), *survey.patterns.warnings()} - of_libraries
        if each.place.file in shelved
    }
    return problems | {each for each in survey.other_warnings if each.place.file in wanted}


def _check_backend(path: str, data: bytes, toolbox: Toolbox, look: Look) -> Iterable[Problem]:
    """As if an agent named it."""
    settings, report = toolbox.host.settings(), Report()
    variables = Variables(settings.environ)
    limits = settings.spec.limits
    sources = Sources(lambda name: bytes_of(look(name)), limits, variables, Shelf(limits))
    backends = Backends(toolbox.host, FileTools(toolbox.host), toolbox.mcp)
    try:
        backends.tools_of(read_backend_file(path, data, sources, report), sources, report)
    except SpecError as error:
        report.add(error.problems)
    return report.problems


def _shown(path: Path) -> str:
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
