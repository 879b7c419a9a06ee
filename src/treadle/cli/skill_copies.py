"""Reading the skills that `treadle skills add` is to copy."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle.registry.folder import bytes_of, read_bounded
from treadle.spec.library import SKILLS, Library, Shelf
from treadle.spec.limits import Limits
from treadle.spec.problems import Place, Problem
from treadle.spec.skill_files import Skill, is_markdown_skill
from treadle.spec.variables import Variables


@dataclass
class Copies:
    skills: list[Skill] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # by their paths in skills/
    problems: set[Problem] = field(default_factory=set)


def copies_of(paths: Sequence[Path], root: Path) -> Copies:
    copies, home = Copies(), Path(os.path.abspath(root / SKILLS))
    present = _library(home, follows_links=True).items
    taken = {name: os.path.relpath(skill.path, home) for name, skill in present.items()}
    for path in paths:
        library = _library(path.parent if is_markdown_skill(path.name) else path)
        copies.problems |= library.problems
        if not (library.items or library.problems):
            copies.problems.add(Problem(Place(str(path), 0), "there is no skill here."))
        for skill in library.items.values():
            files = _files_of(skill, library, copies)
            target = list(files)[-1]
            if taken.setdefault(skill.name, target) != target:
                message = f'skills/{taken[skill.name]} has the name "{skill.name}". Rename one.'
                copies.problems.add(Problem(skill.place("metadata", "name"), message))
            elif copies.files.get(target, files[target]) != files[target]:
                message = f"another file would also become skills/{target}. Rename one."
                copies.problems.add(Problem(Place(skill.path), message))
            copies.skills.append(skill)
            copies.files |= files
    return copies


def _files_of(skill: Skill, library: Library[Skill], copies: Copies) -> dict[str, bytes]:
    """Its own file comes last, so that a server never finds the skill without the others."""
    if not is_markdown_skill(skill.path):
        return {os.path.basename(skill.path): library.files[skill.path]}
    files = {}
    for name, path in library.references(skill).items():
        data = _content(path, os.path.dirname(skill.path))
        if isinstance(data, bytes) and len(data) <= Limits().file_bytes:
            files[f"{skill.name}/{name}"] = data
        else:
            message = "it is too large, unreadable, or a link that leads elsewhere. Left out."
            copies.problems.add(Problem(Place(path), message, is_warning=True))
    return files | {f"{skill.name}/SKILL.md": library.files[skill.path]}


def _library(path: Path, *, follows_links: bool = False) -> Library[Skill]:
    """Read as the only thing in the folder above it."""

    def read(name: str) -> bytes:
        if not name.endswith("/"):
            return bytes_of(_content(name, "/" if follows_links else str(path)))
        if path.is_file():
            return path.name.encode()
        inside = bytes_of(_content(f"{path}/", "/")).decode().split("\n")
        return "\n".join(f"{path.name}/{each}" for each in inside if each).encode()

    return Shelf(Limits()).skills(str(path.parent).rstrip("/"), read, Variables(os.environ))


def _content(path: str, within: str) -> bytes | int:
    """A stranger's link must not bring a file of this machine before a model."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(within)):
        return errno.EXDEV
    return read_bounded(path, Limits().file_bytes)
