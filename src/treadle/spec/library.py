"""The skills or patterns of a folder. In place of a broken file, its last good bytes are read."""

import errno
import posixpath
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Generic, TypeVar

from treadle.spec.decoding import decode
from treadle.spec.limits import Limits
from treadle.spec.pattern_files import Pattern, read_patterns
from treadle.spec.problems import Place, Problem, Report, SpecError
from treadle.spec.skill_files import Skill, is_markdown_skill, read_skills
from treadle.spec.variables import Variables
from treadle.spec.yaml_file import YAML_SUFFIXES

T = TypeVar("T", Skill, Pattern)
ReadFile = Callable[[str], bytes]  # by path in the project; a folder's, ending in /, lists it
Parse = Callable[[str, str, Report], list[T]]  # a path and its text
SKILLS, PATTERNS = "skills", "patterns"
MAX_LISTED = 10_000
_WHY_UNLISTED = {
    errno.E2BIG: f"it has more than {MAX_LISTED:,} text files. Move some out",
    errno.EACCES: "it, or a folder in it, cannot be read. Check their permissions",
}


@dataclass
class Library(Generic[T]):
    folder: str
    paths: list[str] = field(default_factory=list)  # of all the text files in it
    items: dict[str, T] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # that the items were read from
    problems: set[Problem] = field(default_factory=set)

    def warnings(self, about: Collection[str] | None = None) -> Iterator[Problem]:
        """Of these files and of those that give nothing, since one of them may be wanted."""
        for problem in self.problems:
            path = problem.place.file
            if about is None or path in about or path not in self.files:
                fate = "The file's last good version stays." if path in self.files else "Skipped."
                skipped = Problem(problem.place, f"{problem.message} {fate}", is_warning=True)
                yield problem if problem.is_warning else skipped

    def references(self, skill: Skill) -> dict[str, str]:
        """The paths of the other files in a SKILL.md's folder, by their names within it."""
        home = posixpath.dirname(skill.path)
        inside = (path for path in self.paths if path.startswith(f"{home}/") and path != skill.path)
        return {path[len(home) + 1 :]: path for path in inside if self.home_of(path) == home}

    def home_of(self, path: str) -> str:
        """The nearest folder above it that has a SKILL.md, if one has."""
        above = map(str, PurePosixPath(path).parents)
        return next((folder for folder in above if folder in self._homes), "")

    @cached_property
    def _homes(self) -> set[str]:
        return set(map(posixpath.dirname, filter(is_markdown_skill, self.paths))) - {self.folder}


class Shelf:
    """Parses each file once. Everything here blocks."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.good: dict[str, bytes] = {}  # what each file held when it last had no error
        self._listed: dict[str, list[str]] = {}  # by folder, when it last could be
        self._parsed: dict[tuple[str, object], tuple[bytes, list[Any], tuple[Problem, ...]]] = {}

    def skills(self, folder: str, read: ReadFile, variables: Variables) -> Library[Skill]:
        def parse(path: str, text: str, report: Report) -> list[Skill]:
            return read_skills(path, text, self._limits, variables, report)

        library = Library[Skill](folder)
        self._list(library, read)
        for path in library.paths:
            if is_markdown_skill(path) or (_is_yaml(path) and not library.home_of(path)):
                for skill in self._read(library, path, read, parse, variables.allowed is None):
                    _add(library, skill)
        return library

    def patterns(self, folder: str, read: ReadFile) -> Library[Pattern]:
        def parse(path: str, text: str, report: Report) -> list[Pattern]:
            return read_patterns(path, text, self._limits, report)

        library = Library[Pattern](folder)
        self._list(library, read)
        for path in filter(_is_yaml, library.paths):
            for pattern in self._read(library, path, read, parse, PATTERNS):
                group = pattern.library or posixpath.dirname(path.removeprefix(f"{folder}/"))
                if group and pattern.name in library.items:  # as in Loom's, for several backends
                    pattern = replace(pattern, name=f"{group}/{pattern.name}")
                _add(library, pattern)
        return library

    def keep_only(self, paths: Collection[str]) -> None:
        self.good = {path: data for path, data in self.good.items() if path in paths}
        self._parsed = {key: each for key, each in self._parsed.items() if key[0] in paths}

    def _list(self, library: Library[T], read: ReadFile) -> None:
        prefix = f"{library.folder}/"
        try:
            paths = [prefix + name for name in read(prefix).decode().split("\n") if name]
            self._listed[prefix] = paths
        except FileNotFoundError:
            paths = []
        except OSError as error:
            paths = self._listed.get(prefix) or [p for p in self.good if p.startswith(prefix)]
            why = _WHY_UNLISTED.get(error.errno or 0, error.strerror)
            message = f"cannot list the folder: {why}. What was in it stays."
            library.problems.add(Problem(Place(library.folder, 0), message, is_warning=True))
        library.paths = sorted(paths, key=lambda path: (path.count("/"), path))

    def _read(
        self, library: Library[T], path: str, read: ReadFile, parse: Parse[T], how: object
    ) -> list[T]:
        items: list[T] = []
        try:
            items, problems = self._parse(path, data := read(path), parse, how)
        except FileNotFoundError:
            return []
        except OSError as error:
            problems = (Problem(Place(path), f"cannot read the file: {error.strerror}."),)
        library.problems.update(problems)
        if items:
            self.good[path] = data
        elif path in self.good:
            items = self._parse(path, self.good[path], parse, (how, "good"))[0]
        if items:
            library.files[path] = self.good[path]
        return items

    def _parse(
        self, path: str, data: bytes, parse: Parse[T], how: object
    ) -> tuple[list[T], tuple[Problem, ...]]:
        if (known := self._parsed.get((path, how))) is None or known[0] != data:
            report, items = Report(), list[T]()
            try:
                items = parse(path, decode(path, data, self._limits), report)
            except SpecError as error:
                report.add(error.problems)
            known = self._parsed[path, how] = data, items, report.problems
        return known[1:]


def _is_yaml(path: str) -> bool:
    return path.lower().endswith(YAML_SUFFIXES)


def _add(library: Library[T], item: T) -> None:
    if (first := library.items.setdefault(item.name, item)) is not item:
        message = f'"{item.name}" is also defined in {first.path}, which applies. Rename one.'
        library.problems.add(Problem(Place(item.path), message, is_warning=True))
