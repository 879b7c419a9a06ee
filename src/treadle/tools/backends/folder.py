"""The tools of a `file` backend."""

import os
import posixpath
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from treadle.core.text import shorten, well_formed
from treadle.core.tool import ToolError
from treadle.spec.backend_reader import Backend
from treadle.spec.limits import MIB
from treadle.spec.problems import Report, rejected
from treadle.tools.backends.offer import Offer
from treadle.tools.files.folder import Folder, Mode
from treadle.tools.files.guard import project_stays_closed, real
from treadle.tools.files.tools import excerpt
from treadle.tools.function import tool
from treadle.tools.host import Host

_MAX_FILE_BYTES = 16 * MIB
_MAX_LISTED = 1000
_MAX_SEARCHED = 2000  # files and folders
_MAX_SEARCHED_BYTES = 64 * MIB
_MAX_MATCHES = 100


def folder_offer(backend: Backend, host: Host, report: Report) -> Offer:
    config, place, guard = backend.config, backend.place("dsn"), host.guard
    if "\0" in config.dsn:
        raise rejected(place, '"dsn" is not the name of a folder.')
    folder = Folder(guard, config.dsn.removeprefix("file://"), config.allow_writes)
    path = real(folder.path)
    if guard.secrets().hold(path):
        raise rejected(place, "this folder is private to the server. Name another.")
    if backend.is_sent and not path.is_relative_to(real(guard.root)):
        raise rejected(place, "an agent sent by RPC may only name a folder of the project.")
    if not os.path.isdir(path) and (os.path.exists(path) or not config.allow_writes):
        report.warn(place, "there is no such folder. Paths are relative to the project folder.")
    if config.allow_writes and guard.holds_project(path):
        report.warn(place, project_stays_closed(folder.written))
    tools = FolderTools(folder)
    reading: list[Callable[..., Any]] = [tools.list_files, tools.read_file, tools.search_files]
    return Offer([*reading, tools.write_file] if config.allow_writes else reading)


class FolderTools:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @tool(read_only=True)
    def list_files(self, path: str = ".") -> str:
        """List a folder of the file store."""
        lines = [
            f"{each.name}/" if each.is_folder else f"{each.name} ({each.size:,} bytes)"
            for each in self._folder.list(path, _MAX_LISTED)
        ]
        more = ["[There may be more.]"] if len(lines) == _MAX_LISTED else []
        return "\n".join(lines + more) or "No files."

    @tool(read_only=True)
    def read_file(
        self,
        path: str,
        start_line: Annotated[int, Field(ge=1)] = 1,
        max_lines: Annotated[int, Field(ge=0)] = 0,
    ) -> str:
        """Read a text file of the file store."""
        text = excerpt(self._folder.read(path, _MAX_FILE_BYTES), start_line, max_lines)
        body, mark, note = text.rpartition("\n[There is more.")
        return body + mark + note.replace("file_read", "read_file") if mark else text

    @tool(read_only=True)
    def search_files(self, text: Annotated[str, Field(min_length=1)], path: str = ".") -> str:
        """Find the lines that hold a text, in a folder of the file store and all below it."""
        matches, room, wanted = list[str](), _MAX_SEARCHED_BYTES, text.casefold()
        for count, (name, data) in enumerate(self._walk(path)):
            if (room := room - len(data)) < 0 or count > _MAX_SEARCHED:
                return "\n".join([*matches, "[Not all was searched. Name a smaller folder.]"])
            lines = [] if b"\0" in data[:8192] else data.decode(errors="replace").split("\n")
            for number, line in enumerate(lines, 1):
                if wanted in line.casefold():
                    if len(matches) == _MAX_MATCHES:
                        return "\n".join([*matches, "[There are more.]"])
                    matches.append(f"{name}:{number}: {shorten(line, 200)}")
        return "\n".join(matches) or "No line holds that."

    @tool(sequential=True)
    def write_file(self, path: str, content: str, mode: Mode = "create") -> str:
        """Write a text file in the file store."""
        data = well_formed(content).encode()
        self._folder.write(path, data, mode)
        return f"Wrote {len(data):,} bytes."

    def _walk(self, top: str) -> Iterator[tuple[str, bytes]]:
        """A folder, or a file that cannot be read, comes with no bytes."""
        waiting = deque((top, each) for each in self._folder.list(top, _MAX_SEARCHED + 2))
        while waiting:
            parent, entry = waiting.popleft()
            name, data = posixpath.normpath(posixpath.join(parent, entry.name)), b""
            with suppress(ToolError):
                if not entry.is_folder:
                    data = self._folder.read(name, _MAX_FILE_BYTES)
                elif len(waiting) <= _MAX_SEARCHED:
                    waiting += ((name, each) for each in self._folder.list(name, _MAX_SEARCHED))
            yield name, data
