"""Which documents a folder holds now. Everything here blocks."""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from treadle.core.text import well_formed
from treadle.core.tool import ToolError
from treadle.knowledge.documents.globs import Globs
from treadle.knowledge.documents.reading import type_of
from treadle.tools.files.descriptors import entries_of, opened_folder
from treadle.tools.files.folder import Folder
from treadle.tools.files.guard import Guard, real

MAX_FILES = 50_000
_MAX_ENTRIES = 500_000
_MAX_PATH = 1_024
_DRAFTS = (".", "~$")  # hidden files, and the locks of Office
_STAY = "What was indexed from it stays."


@dataclass
class Scan:
    signatures: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # by path; "" is the folder itself
    unlisted: list[str] = field(default_factory=list)  # starts of paths of which nothing is known

    def lacks(self, path: str) -> bool:
        return path not in self.signatures and not path.startswith(tuple(self.unlisted))

    def give_up(self, prefix: str, why: str) -> None:
        self.problems[prefix.rstrip("/")] = why
        self.unlisted.append(prefix)


def signature_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def changed_at(signature: str) -> float:
    """When the file was last written or replaced here, whatever date it came with."""
    return int(signature.split()[2]) / 1e9


class Scanner:
    def __init__(self, guard: Guard, folder: Folder, include: Globs, exclude: Globs) -> None:
        self._guard, self._folder, self._include, self._exclude = guard, folder, include, exclude

    def scan(self) -> Scan:
        scan, secrets = Scan(), self._guard.secrets()
        try:
            top = self._folder.resolved()
        except ToolError as error:
            scan.give_up("", str(error))
            return scan
        if secrets.hold(top):
            scan.give_up("", "it is private to the server, and stays closed.")
            return scan
        waiting, seen = [""], 0
        while waiting:
            prefix = waiting.pop()
            may_hold_secrets = secrets.lie_in(top / prefix)
            try:
                with opened_folder(top / prefix) as folder:
                    for name, status in entries_of(folder):
                        seen += 1
                        if seen > _MAX_ENTRIES or len(scan.signatures) > MAX_FILES:
                            return _too_large()
                        path = prefix + name
                        if name.startswith(_DRAFTS) or self._exclude.match(path):
                            continue
                        if not (may_hold_secrets and secrets.hold(top / path)):
                            waiting += self._visit(scan, top, path, status)
            except FileNotFoundError:
                if not prefix:
                    scan.give_up("", f"there is no such folder. {_STAY}")
            except OSError as error:
                scan.give_up(prefix, f"it cannot be listed: {error.strerror}. {_STAY}")
        return scan

    def _visit(self, scan: Scan, top: Path, path: str, status: os.stat_result) -> list[str]:
        """Returns the folder to go into, if it is one."""
        is_folder, is_link = stat.S_ISDIR(status.st_mode), stat.S_ISLNK(status.st_mode)
        is_wanted = type_of(path) and (not self._include or self._include.match(path))
        if is_link and os.path.isdir(top / path):
            why = "it is a link to a folder. Name that under knowledge.folders, or exclude it."
            scan.problems[well_formed(path)] = why
        elif (is_folder or is_wanted) and (well_formed(path) != path or len(path) > _MAX_PATH):
            why = "its name is not UTF-8, or its path is too long. Rename it."
            scan.problems[well_formed(path)[:_MAX_PATH]] = why
        elif is_folder:
            return [f"{path}/"]
        elif is_wanted and not is_link:
            scan.signatures[path] = signature_of(status)
        elif is_wanted and not real(top / path).is_relative_to(top):
            scan.problems[path] = "it is a link that leads outside the folder. Copy the file here."
        elif is_wanted:
            try:
                scan.signatures[path] = signature_of(os.stat(top / path))
            except OSError as error:
                scan.problems[path] = f"it is a link that leads nowhere: {error.strerror}."
        return []


def _too_large() -> Scan:
    scan = Scan()
    why = f"it has over {MAX_FILES:,} documents or {_MAX_ENTRIES:,} entries. Exclude some."
    scan.give_up("", f"{why} {_STAY}")
    return scan
