"""Finding an agent's patterns, and the names that they go by."""

from collections.abc import Iterable

from treadle.knowledge.faculty import Blueprint
from treadle.spec.library import PATTERNS, Library
from treadle.spec.pattern_files import Pattern
from treadle.spec.problems import SpecError


def library_of(blueprint: Blueprint) -> Library[Pattern]:
    definition = blueprint.definition
    place = definition.place("patterns_dir" if definition.spec.patterns_dir else "metadata")
    try:
        return blueprint.sources.patterns(definition.spec.pattern_folder or PATTERNS, place)
    except SpecError as error:  # Loom's files name folders of their authors' machines
        for problem in error.problems:
            blueprint.report.warn(
                problem.place, f"{problem.message} Until then, {PATTERNS}/ applies."
            )
        return blueprint.sources.patterns(PATTERNS, place)


def index_of(patterns: Iterable[Pattern]) -> dict[str, list[Pattern]]:
    """By a pattern's name, else its `name` key or LIBRARY/NAME. A library stands for all of it."""
    own, written, libraries = {}, dict[str, list[Pattern]](), dict[str, list[Pattern]]()
    for pattern in patterns:
        own[pattern.name] = [pattern]
        written.setdefault(pattern.text("name") or pattern.name, [pattern])
        if pattern.library:
            libraries.setdefault(pattern.library, []).append(pattern)
            written.setdefault(f"{pattern.library}/{pattern.text('name')}", [pattern])
    return libraries | written | own


def phrases_of(pattern: Pattern) -> list[str]:
    """What a message that calls for it is like."""
    title = pattern.text("title").partition(" (")[0]
    name = pattern.name.rpartition("/")[2].replace("_", " ").replace("-", " ")
    summary = pattern.text("description").partition("\n\n")[0]
    return list(
        filter(None, (name, title, summary, *pattern.texts("use_cases", "trigger_conditions")))
    )
