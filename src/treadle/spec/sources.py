"""The files that one agent is built from."""

import posixpath
from pathlib import PureWindowsPath

from treadle.spec.decoding import check_size, decode
from treadle.spec.library import Library, ReadFile, Shelf
from treadle.spec.limits import Limits
from treadle.spec.pattern_files import Pattern
from treadle.spec.problems import Place, rejected
from treadle.spec.skill_files import Skill
from treadle.spec.tree import Text
from treadle.spec.variables import Variables


class Sources:
    """Reads project files for one agent and remembers their bytes, which become its revision."""

    def __init__(self, read: ReadFile, limits: Limits, variables: Variables, shelf: Shelf) -> None:
        self._read, self.limits, self._shelf = read, limits, shelf
        self.variables = variables  # that those files may expand
        self.files: dict[str, bytes] = {}

    def add(self, path: str) -> None:
        self.files[path] = self._read(path)

    def exists(self, path: str) -> bool:
        try:
            self._read(path)
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
        return True

    def skills(self, written: str, place: Place) -> Library[Skill]:
        """Of a folder that a key names. None is part of the revision until it is in `files`."""
        return self._shelf.skills(_in_project(written, place), self._read, self.variables)

    def patterns(self, written: str, place: Place) -> Library[Pattern]:
        return self._shelf.patterns(_in_project(written, place), self._read)

    def referenced(self, written: str, place: Place) -> tuple[str, bytes]:
        """The path in the project, and the bytes, of a file that a key names."""
        path = _in_project(written, place)
        try:
            self.add(path)
        except OSError as error:
            raise rejected(
                place,
                f'cannot read "{path}": {error.strerror}. '
                "Paths are relative to the project folder (--dir).",
            ) from None
        check_size(path, self.files[path], self.limits)
        return path, self.files[path]

    def text(self, written: str, place: Place) -> Text:
        path, data = self.referenced(written, place)
        text = decode(path, data, self.limits)
        if not text.strip():
            raise rejected(Place(path), "the file is empty. Write its text, or stop naming it.")
        return Text(text, Place(path))


def _in_project(written: str, place: Place) -> str:
    path = posixpath.normpath(written.replace("\\", "/"))
    hidden = any(part.startswith(".") for part in path.split("/"))
    if hidden or path.startswith(("/", "~/")) or PureWindowsPath(path).drive or "\0" in path:
        raise rejected(
            place,
            f'"{written}" is hidden or outside the project folder. '
            "Give a path relative to that folder; a symbolic link there may lead elsewhere.",
        )
    return path
