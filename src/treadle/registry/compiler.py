"""From files to built agents: the one path for start-up, reload, RPC and `validate`.

Everything here blocks.
"""

import errno
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log_bug
from treadle.core.records import agent_id
from treadle.registry.casting import casting_problems
from treadle.registry.folder import Content, bytes_of, is_definition, listing_of
from treadle.registry.revisions import Revision
from treadle.spec.layouts import Document, ParsedFile, parse_file
from treadle.spec.library import PATTERNS, SKILLS, Library, Shelf
from treadle.spec.pattern_files import Pattern
from treadle.spec.problems import Place, Problem, Report, SpecError, rejected
from treadle.spec.project import Definition, Project
from treadle.spec.server import ServerSpec
from treadle.spec.skill_files import Skill
from treadle.spec.sources import Sources
from treadle.spec.variables import Variables, secrets_of

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)
Look = Callable[[str], Content]
_NO_CODE = (
    "the server has other code here, or none, and takes no code by RPC. "
    "Copy the file into its project folder first."
)


class Builder(Protocol[A_co]):
    def build(self, definition: Definition, sources: Sources, report: Report) -> A_co:
        """May raise SpecError."""

    def forget(self) -> None:
        """Drop whatever was kept from earlier builds."""


@dataclass(frozen=True)
class Built(Generic[A]):
    agent: A
    definition: Definition
    revision: Revision
    warnings: tuple[Problem, ...]

    @property
    def name(self) -> str:
        return self.definition.spec.name


@dataclass(frozen=True)
class Plan(Generic[A]):
    """What files that were sent would deploy."""

    built: Built[A] | None  # None if there is an error
    problems: tuple[Problem, ...]
    paths: set[str]  # that the build looked for

    def require_built(self) -> Built[A]:
        if self.built is None:
            errors = (str(each) for each in self.problems if not each.is_warning)
            raise TreadleError(Code.INVALID_ARGUMENT, "\n".join(errors))
        return self.built


class Rejection(Struct, frozen=True):
    file: str
    likely_name: str
    problems: tuple[Problem, ...]


@dataclass
class Survey(Generic[A]):
    built: dict[str, Built[A]] = field(default_factory=dict)
    rejections: list[Rejection] = field(default_factory=list)
    other_warnings: list[Problem] = field(default_factory=list)  # that belong to no agent
    referenced: set[str] = field(default_factory=set)
    # Those of the usual folders, whether or not an agent has them.
    skills: Library[Skill] = field(default_factory=lambda: Library(SKILLS))
    patterns: Library[Pattern] = field(default_factory=lambda: Library(PATTERNS))

    def problems(self) -> set[Problem]:
        return {
            *self.other_warnings,
            *self.skills.warnings(),
            *self.patterns.warnings(),
            *(problem for built in self.built.values() for problem in built.warnings),
            *(problem for rejection in self.rejections for problem in rejection.problems),
        }


@dataclass(frozen=True)
class _Attempt(Generic[A]):
    outcome: Built[A] | Rejection
    read: dict[str, Content]
    surroundings: object  # what else in the project decided which files it read


class Compiler(Generic[A]):
    """Remembers its last survey, so one edit costs one build."""

    def __init__(self, builder: Builder[A], server: ServerSpec, environ: Mapping[str, str]) -> None:
        self._builder, self._limits = builder, server.limits
        secrets = secrets_of(server.storage, environ)
        self._file_variables = Variables(environ, secrets=secrets)
        self._rpc_variables = Variables(environ, server.server.rpc_variables, secrets=secrets)
        self._parsed: dict[str, tuple[Content, ParsedFile]] = {}
        self._attempts: dict[tuple[str, int], _Attempt[A]] = {}
        self.shelf = Shelf(server.limits)
        self.building = ""  # the name of the agent, while it is

    def forget(self) -> None:
        """For when something outside the files may have changed, such as an installed package."""
        self._attempts = {}
        self._builder.forget()

    def survey(self, definitions: Mapping[str, Content], look: Look) -> Survey[A]:
        self._parsed = {path: (data, self._parse(path, data)) for path, data in definitions.items()}
        project = Project({path: parsed for path, (_, parsed) in self._parsed.items()})
        templates = {
            path: definitions[path]
            for path, file in project.files.items()
            if file.is_rejected or any(document.is_template for document in file.documents)
        }
        survey, attempts = Survey[A](), {}
        for path, file in sorted(project.files.items()):
            _note(survey, path, file.likely_name, file.problems)
            for index, document in enumerate(file.documents):
                if document.is_template:
                    _note(survey, path, str(document.name), project.check_template(document))
                    continue
                attempt = self._attempts.get((path, index))
                surroundings = _surroundings(project, document, templates)
                if attempt is None or not _still_holds(attempt, look, surroundings):
                    attempt = self._attempt(project, path, index, look, surroundings)
                attempts[path, index] = attempt
                survey.referenced.update(attempt.read.keys() - definitions.keys())
        self._attempts = attempts
        _sort_outcomes(survey, [attempt.outcome for attempt in attempts.values()])
        _check_casting(survey)

        def read(path: str) -> bytes:
            survey.referenced.add(path)
            return bytes_of(look(path))

        survey.skills = self.shelf.skills(SKILLS, read, self._file_variables)
        survey.patterns = self.shelf.patterns(PATTERNS, read)
        self.shelf.keep_only(survey.referenced)
        return survey

    def rebuild(self, revision: Revision) -> Built[A]:
        """From the revision's own bytes alone. Raises SpecError."""
        files = {
            path: self._parse(path, data)
            for path, data in revision.files.items()
            if path == revision.entry or is_definition(path)
        }
        _raise_if_rejected(files[revision.entry])

        def look(path: str) -> Content:
            is_folder = path.endswith("/")
            return (
                listing_of(path, revision.files)
                if is_folder
                else revision.files.get(path, errno.ENOENT)
            )

        return self._compile(Project(files), replace(revision, files={}), look, Shelf(self._limits))

    def plan(self, sent: Mapping[str, bytes], in_project: Look) -> Plan[A]:
        """An agent that came by RPC, in the first of these files."""
        paths: set[str] = set()
        # Code would run with all of the server's variables, which a sent spec may not read.
        code = {path for path in sent if path.lower().endswith(".py")}

        def look(path: str) -> Content:
            paths.add(path)
            if path.endswith("/") and (listing := listing_of(path, sorted(sent))):
                return listing
            return sent[path] if path in sent and path not in code else in_project(path)

        try:
            # With a shelf of its own if it brings skills, or they would pass for the project's.
            built = self._compile_sent(
                sent, look, self.shelf if len(sent) == 1 else Shelf(self._limits)
            )
            plan = Plan(built, built.warnings, paths)
        except SpecError as error:
            plan = Plan(None, error.problems, paths)
        used = code.intersection(plan.built.revision.files if plan.built else paths)
        if differing := [path for path in sorted(used) if sent[path] != in_project(path)]:
            return Plan(None, tuple(Problem(Place(path), _NO_CODE) for path in differing), paths)
        return plan

    def _compile_sent(self, sent: Mapping[str, bytes], look: Look, shelf: Shelf) -> Built[A]:
        entry = next(iter(sent))
        parsed = {p: self._parse(p, sent[p]) for p in sent if p == entry or is_definition(p)}
        _raise_if_rejected(parsed[entry])
        agents = [n for n, each in enumerate(parsed[entry].documents) if not each.is_template]
        if len(agents) != 1:
            raise rejected(Place(entry), f"it must define one agent, not {len(agents)}.")
        project = Project({name: file for name, (_, file) in self._parsed.items()} | parsed)
        return self._compile(
            project, Revision(entry, agents[0], from_rpc=True, files={}), look, shelf
        )

    def _parse(self, path: str, content: Content) -> ParsedFile:
        known, parsed = self._parsed.get(path, (None, None))
        if parsed is not None and known == content:
            return parsed
        if isinstance(content, bytes):
            return parse_file(path, content, self._limits)
        problem = Problem(Place(path), f"cannot read the file: {os.strerror(content)}.")
        return replace(parse_file(path, b"", self._limits), problems=(problem,))

    def _attempt(
        self, project: Project, path: str, index: int, look: Look, surroundings: object
    ) -> _Attempt[A]:
        document, read = project.files[path].documents[index], dict[str, Content]()
        outcome: Built[A] | Rejection
        try:
            outcome = self._compile(
                project,
                Revision(path, index, from_rpc=False, files={}),
                lambda name: read.setdefault(name, look(name)),
                self.shelf,
            )
        except SpecError as error:
            name = str(document.name or project.files[path].likely_name)
            outcome = Rejection(path, name, error.problems)
        read.setdefault(path, look(path))
        return _Attempt(outcome, read, surroundings)

    def _compile(self, project: Project, origin: Revision, look: Look, shelf: Shelf) -> Built[A]:
        document: Document = project.files[origin.entry].documents[origin.document]
        variables = self._rpc_variables if origin.from_rpc else self._file_variables
        sources = Sources(lambda path: bytes_of(look(path)), self._limits, variables, shelf)
        report = Report()
        report.add(project.files[origin.entry].problems)
        try:
            definition = project.define(document, sources, report)
            self.building = definition.spec.name
            agent = self._builder.build(definition, sources, report)
        except SpecError as error:
            raise SpecError(*sorted({*error.problems, *report.problems})) from None
        except Exception as error:  # one file must never take the other agents down
            log_bug("could not build an agent", error)
            raise rejected(document.place, "a bug in Treadle stopped this agent.") from error
        finally:
            self.building = ""
        report.raise_errors()
        return Built(agent, definition, replace(origin, files=sources.files), report.problems)


def _raise_if_rejected(file: ParsedFile) -> None:
    if file.is_rejected:
        raise SpecError(*file.problems)


def _surroundings(project: Project, document: Document, templates: object) -> object:
    if document.seat and document.seat.copies:
        return templates, [each.place for each in project.agents_called(document.seat.copies)]
    return templates if document.extends else None


def _still_holds(attempt: _Attempt[A], look: Look, surroundings: object) -> bool:
    return attempt.surroundings == surroundings and all(
        look(path) == content for path, content in attempt.read.items()
    )


def _note(survey: Survey[A], path: str, name: str, problems: tuple[Problem, ...]) -> None:
    if all(problem.is_warning for problem in problems):
        survey.other_warnings += problems
    else:
        survey.rejections.append(Rejection(path, name, problems))


def _check_casting(survey: Survey[A]) -> None:
    definitions = {name: built.definition for name, built in survey.built.items()}
    if not any(each.workflow for each in definitions.values()):
        return
    for name, problem in casting_problems(definitions, {agent_id(n): n for n in definitions}):
        if (built := survey.built.get(name)) and problem.is_warning:
            survey.built[name] = replace(built, warnings=(*built.warnings, problem))
        elif built:
            survey.rejections.append(
                Rejection(survey.built.pop(name).revision.entry, name, (problem,))
            )


def _sort_outcomes(survey: Survey[A], outcomes: list[Built[A] | Rejection]) -> None:
    rivals: dict[str, list[Built[A]]] = {}
    for outcome in outcomes:
        if isinstance(outcome, Rejection):
            survey.rejections.append(outcome)
        else:
            rivals.setdefault(outcome.name, []).append(outcome)
    for name, (first, *others) in rivals.items():
        if not others:
            survey.built[name] = first
        for other in others:
            message = f'the agent "{name}" is also defined at {first.definition.place("name")}.'
            problem = Problem(other.definition.place("name"), f"{message} Rename one of them.")
            for rival in (first, other):
                survey.rejections.append(Rejection(rival.revision.entry, name, (problem,)))
