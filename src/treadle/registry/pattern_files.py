"""Putting patterns into a project's folder, for RPCs. Everything here blocks."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from treadle.core.errors import Code, TreadleError
from treadle.registry.folder import bytes_of, read_bounded
from treadle.spec.decoding import decode
from treadle.spec.library import Library, Shelf
from treadle.spec.limits import Limits
from treadle.spec.pattern_files import Pattern, read_patterns
from treadle.spec.problems import Place, Problem, Report, SpecError, rejected
from treadle.spec.saving import saving

_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,99}", re.ASCII)


def create_pattern(
    root: Path, library: Library[Pattern], name: str, data: bytes, limits: Limits
) -> str:
    """Returns the file's path in the project. Raises SpecError."""
    if not _NAME.fullmatch(name):
        raise rejected(
            Place("name", 0), "it must be letters, digits, _ and -, such as top_sellers."
        )
    path = f"{library.folder}/{name}.yaml"
    for pattern in read_patterns(path, decode(path, data, limits), limits, Report()):
        if (other := library.items.get(pattern.name)) and other.path != path:
            raise rejected(Place(other.path), f'"{other.name}" is defined here. Use another name.')
    _save(root, path, data, limits, may_replace=False)
    return path


def copy_patterns(
    root: Path, source: str, folder: str, domains: Collection[str], limits: Limits, force: bool
) -> tuple[list[str], list[Problem]]:
    """Returns the paths in the project that hold them now, and why others do not."""
    origin = os.path.abspath(root / source)
    if not source.isprintable() or not os.path.isdir(origin):
        raise TreadleError(Code.INVALID_ARGUMENT, "source must be a folder on the server.")
    found = Shelf(limits).patterns(
        origin, lambda path: bytes_of(read_bounded(path, limits.file_bytes))
    )
    paths, problems = [], [each for each in found.problems if each.place.file not in found.files]
    for path in dict.fromkeys(each.path for each in of_domains(found.items.values(), domains)):
        if (there := Path(path).resolve()).is_relative_to(home := (root / folder).resolve()):
            paths.append(f"{folder}/{there.relative_to(home)}")
            continue
        target = folder + path.removeprefix(origin)
        try:
            _save(root, target, found.files[path], limits, may_replace=force)
            paths.append(target)
        except SpecError as error:
            problems += error.problems
    return paths, problems


def of_domains(patterns: Collection[Pattern], domains: Collection[str]) -> list[Pattern]:
    wanted = {domain.lower() for domain in domains if domain}
    return [each for each in patterns if not wanted or each.text("backend_type").lower() in wanted]


def _save(root: Path, path: str, data: bytes, limits: Limits, *, may_replace: bool) -> None:
    file = root / path
    if read_bounded(str(file), limits.file_bytes) == data:
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with saving(file, data, mode=0o644, may_replace=may_replace):
            pass
    except FileExistsError:
        raise rejected(
            Place(path), "the file exists and differs, so it is left as it is."
        ) from None
    except OSError as error:
        raise rejected(Place(path), f"cannot write the file: {error.strerror}.") from None
