"""The settled bytes of a project's files. Everything here blocks."""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from treadle.spec.library import MAX_LISTED
from treadle.spec.yaml_file import YAML_SUFFIXES

DEFINITION_FOLDERS = ("agents", "templates", "workflows")
_TEXT_SUFFIXES = (  # of what a skill may keep beside its SKILL.md
    *(*YAML_SUFFIXES, ".md", ".txt", ".rst", ".json", ".toml", ".xml", ".html"),
    *(".csv", ".tsv", ".sql", ".py", ".sh", ".js", ".ts"),
)
_PACKAGES = "node_modules"  # that a skill's scripts need
QUIET_SECONDS = 0.1  # a file that was cut off can be valid, so wait until it stays the same
_PATIENCE_SECONDS = 2.0  # for a file that never does
_COARSE_CLOCK_SECONDS = 2.0  # within this time, two writes may leave the same time stamps
_MAX_DEPTH = 32
_MISSING = (errno.ENOENT, errno.ENOTDIR)

Content = bytes | int  # a file's bytes, or the errno that reading it gave


def is_definition(path: str) -> bool:
    return path.partition("/")[0] in DEFINITION_FOLDERS and path.lower().endswith(YAML_SUFFIXES)


def files_under(
    folder: str, failed: list[str] | None = None, suffixes: tuple[str, ...] = YAML_SUFFIXES
) -> Iterator[str]:
    """Follows links but no loops. Skips hidden names: swap files, ConfigMap internals, .git."""

    def walk(path: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(path)
        if real in above or len(above) > _MAX_DEPTH or os.path.basename(path) == _PACKAGES:
            return
        try:
            with os.scandir(path) as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
        except OSError as error:
            if error.errno not in _MISSING and failed is not None:
                failed.append(path)
            return
        for entry in entries:
            if _is_folder(entry):
                yield from walk(entry.path, above | {real})
            elif entry.name.lower().endswith(suffixes) and entry.name.isprintable():
                yield entry.path

    return walk(folder, frozenset())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def read_bounded(path: str, limit: int) -> Content:
    """Reads one byte past the limit, so that the parser can tell. A path with a / at its end gives
    the text files under that folder, one a line."""
    if path.endswith("/"):
        return _listing(path)
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return errno.EINVAL
            return file.read() if status.st_size <= limit else file.read(limit + 1)
    except OSError as error:
        return error.errno or errno.EIO


def _listing(folder: str) -> Content:
    failed: list[str] = []
    paths = sorted(islice(files_under(folder, failed, _TEXT_SUFFIXES), MAX_LISTED + 1))
    if failed or len(paths) > MAX_LISTED:
        return errno.EACCES if failed else errno.E2BIG
    return listing_of(folder, paths)


def listing_of(folder: str, paths: Iterable[str]) -> bytes:
    return "\n".join(path[len(folder) :] for path in paths if path.startswith(folder)).encode()


def bytes_of(content: Content) -> bytes:
    if isinstance(content, int):
        raise OSError(content, os.strerror(content))
    return content


@dataclass(slots=True)
class _Sighting:
    signature: tuple[int, ...]
    content: Content
    since: float
    may_change_unseen: bool


class Folder:
    def __init__(self, root: Path, file_bytes: int) -> None:
        self.root, self.file_bytes = root, file_bytes
        self._prefix = f"{root}{os.sep}"
        self._sightings: dict[str, _Sighting] = {}
        self._settled: dict[str, Content] = {}
        self._referenced: set[str] = set()
        self._listed: set[str] = set()
        self._waiting: list[str] = []
        self.version = 0  # goes up when a settled file changes

    @property
    def paths(self) -> Collection[str]:
        return self._sightings.keys()

    def definitions(self) -> dict[str, Content]:
        return {
            path: content
            for path, content in self._settled.items()
            if is_definition(path) and content not in _MISSING
        }

    def scan(self, *, trust_age: bool = False) -> float | None:
        """Take in what has stayed the same for long enough. Returns when `settle` is due, if so."""
        self._list()
        return self._look_at(self._listed | self._referenced | self._sightings.keys(), trust_age)

    def settle(self) -> float | None:
        """As `scan`, for the files alone that it left waiting."""
        return self._look_at(self._waiting, trust_age=False)

    def scan_until_settled(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (due := self.scan(trust_age=True)) and time.monotonic() < deadline:
            time.sleep(max(due - time.monotonic(), 0))

    def content(self, path: str) -> Content:
        """From the first call on, scans follow this file."""
        if path not in self._settled:
            self._referenced.add(path)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while due := self._look(path, trust_age=True):
                if time.monotonic() > deadline:
                    return errno.EBUSY
                time.sleep(max(due - time.monotonic(), 0))
        return self._settled[path]

    def follow_only(self, referenced: set[str]) -> None:
        self._referenced = referenced

    def _list(self) -> None:
        failed: list[str] = []
        listed = {
            path.removeprefix(self._prefix)
            for folder in DEFINITION_FOLDERS
            for path in files_under(self._prefix + folder, failed)
        }
        # A folder that cannot be listed is not an empty one.
        self._listed = listed | self._listed if failed else listed

    def _look_at(self, paths: Iterable[str], trust_age: bool) -> float | None:
        dues = {path: due for path in paths if (due := self._look(path, trust_age))}
        self._waiting = list(dues)
        return min(dues.values(), default=None)

    def _look(self, path: str, trust_age: bool) -> float:
        """Returns when the file will have settled, or 0 if it has."""
        began, is_wanted = time.monotonic(), path in self._listed or path in self._referenced
        signature, age = self._signature(path) if is_wanted else ((), 0.0)
        last = self._sightings.get(path)
        is_folder = path.endswith("/")  # whose own signature says nothing of its subfolders
        if last is None or last.signature != signature or last.may_change_unseen or is_folder:
            file = self._prefix + path
            content = read_bounded(file, self.file_bytes) if is_wanted else errno.ENOENT
            is_recent = is_wanted and abs(age) < _COARSE_CLOCK_SECONDS
            if last is None or last.signature != signature or last.content != content:
                # Age spares the wait for a file that was complete before we ever looked.
                since = time.monotonic() - (max(age, 0) if trust_age and last is None else 0)
                last = self._sightings[path] = _Sighting(signature, content, since, is_recent)
            last.may_change_unseen = is_recent
        if self._settled.get(path) != last.content:
            if (due := last.since + QUIET_SECONDS) > began:
                return due
            self._settled[path] = last.content
            self.version += 1
        if not is_wanted:
            del self._settled[path], self._sightings[path]
        return 0

    def _signature(self, path: str) -> tuple[tuple[int, ...], float]:
        try:
            status = os.stat(self._prefix + path)
        except OSError as error:
            return (error.errno or errno.EIO,), _COARSE_CLOCK_SECONDS
        signature = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        return signature, time.time() - status.st_ctime
