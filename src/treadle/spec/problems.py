"""What is wrong with a file, and where."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice

# Each problem may cost a search for what was meant, among so many words at most.
_MAX_PROBLEMS, _MAX_COMPARED = 1_000, 1_000


@dataclass(frozen=True, slots=True, order=True)
class Place:
    file: str
    line: int = 1  # 0 for a source without lines, such as a variable

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@dataclass(frozen=True, slots=True, order=True)
class Problem:
    place: Place
    message: str
    is_warning: bool = False

    def __str__(self) -> str:
        return f"{self.place}: {'warning: ' if self.is_warning else ''}{self.message}"


class SpecError(Exception):
    """A file was rejected."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


def rejected(place: Place, message: str) -> SpecError:
    return SpecError(Problem(place, message))


class Report:
    """Collects problems, so that one look at a file shows all. Too many raise SpecError."""

    def __init__(self) -> None:
        self._problems: set[Problem] = set()
        self._room = _MAX_PROBLEMS

    def error(self, place: Place, message: str) -> None:
        self._note(Problem(place, message))

    def warn(self, place: Place, message: str) -> None:
        self._note(Problem(place, message, is_warning=True))

    def _note(self, problem: Problem) -> None:
        if not self._room:
            message = f"the file has over {_MAX_PROBLEMS:,} problems. Correct those shown first."
            raise SpecError(*self.problems, Problem(Place(problem.place.file), message))
        self._room -= 1
        self._problems.add(problem)

    def add(self, problems: Iterable[Problem]) -> None:
        self._problems.update(problems)

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(sorted(self._problems))

    def raise_errors(self) -> None:
        if any(not problem.is_warning for problem in self._problems):
            raise SpecError(*self.problems)


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is probably a slip for, whatever its case and separators."""

    def bare(text: str) -> str:
        return "".join(filter(str.isalnum, text[:100].lower()))

    by_bare = {bare(name): name for name in islice(known, _MAX_COMPARED)}
    matches = get_close_matches(bare(word), by_bare, n=1, cutoff=0.8)
    if not matches:  # two swapped letters in a short word score too low
        matches = [name for name in by_bare if sorted(name) == sorted(bare(word))]
    return by_bare[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    guess = near_miss(word, known)
    return f' Did you mean "{guess}"?' if guess else ""
