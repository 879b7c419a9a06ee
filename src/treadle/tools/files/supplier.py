"""file_read, file_write and workspace."""

import asyncio
import os
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.core.tool import Tool, ToolContext, ToolSource
from treadle.spec.backend_reader import backend_file_of
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.files.folder import Folder
from treadle.tools.files.guard import project_stays_closed, real
from treadle.tools.files.tools import FileMethods
from treadle.tools.files.workspace import Workspace, as_tool_errors, granted_folders
from treadle.tools.function import FunctionTool
from treadle.tools.host import Host

_SWEEP_SECONDS = 3600
_USE_FOLDERS = {"file_read", "file_write", "parse_document", "shell_execute", "run_python"}


class FileTools:
    builtins: Collection[str] = ("file_read", "file_write", "workspace")

    def __init__(self, host: Host) -> None:
        self._host, self._guard = host, host.guard

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        self._protect(definition, sources)
        folders = self.folders(definition)
        self._check(definition, folders, report)
        methods = FileMethods(lambda call: Workspace(self._host, folders, call), self._host.threads)
        for name in self.builtins:
            if name in definition.spec.tools.builtin:
                tool = FunctionTool(getattr(methods, name), self._host.threads)
                yield tool if name == "workspace" else naming_folders(tool, folders)

    async def read(
        self, definition: Definition, path: str, context: ToolContext, max_bytes: int
    ) -> bytes:
        """A whole file of the call's workspace or of a folder that the agent is granted.

        Raises ToolError, also for a file of more than `max_bytes`.
        """
        with as_tool_errors():
            files = Workspace(self._host, self.folders(definition), context)
            return await files.read(path, max_bytes)

    def folders(self, definition: Definition) -> list[Folder]:
        granted = definition.spec.tools.folders
        return [Folder(self._guard, each.path, each.writable) for each in granted]

    async def run(self) -> None:
        while self._host.artifacts:
            try:
                await self._host.artifacts.sweep()
            except TreadleError as error:
                log.error("cannot purge deleted artifacts; will try again", why=error.loggable)
            await asyncio.sleep(_SWEEP_SECONDS)

    def _protect(self, definition: Definition, sources: Sources) -> None:
        """Prompts, tools and backends may lie anywhere in the project, or be missing as yet."""
        spec = definition.spec
        code = (each.implementation.rpartition(":")[0] for each in spec.tools.custom)
        skills = spec.config.skills.skills_dir if spec.config.skills else ""
        named = (*sources.files, *code, backend_file_of(definition), skills, spec.pattern_folder)
        paths = (path.replace("\\", "/") for path in named)
        self._guard.sources.update([path for path in paths if path and "\0" not in path])

    def _check(self, definition: Definition, folders: Sequence[Folder], report: Report) -> None:
        if folders and not _USE_FOLDERS.intersection(definition.spec.tools.builtin):
            problem = '"folders" has no effect: list a tool that uses it, such as file_read.'
            report.warn(definition.place("tools", "folders"), problem)
        for index, folder in enumerate(folders):
            place, path = definition.place("tools", "folders", index), real(folder.path)
            if self._guard.secrets().hold(path):
                report.warn(place, f"{folder.written} is private to the server, and stays closed.")
            elif folder.writable and self._guard.frozen().hold(path):
                report.warn(place, f"{folder.written} holds definitions or code: it is read-only.")
            elif folder.writable and self._guard.holds_project(path):
                report.warn(place, project_stays_closed(folder.written))
            elif not os.path.isdir(path) and (os.path.exists(path) or not folder.writable):
                report.warn(place, f"{folder.written} is no folder. Paths start at the project.")


def naming_folders(tool: FunctionTool, folders: Sequence[Folder]) -> FunctionTool:
    description = tool.schema.description + granted_folders(folders)
    tool.schema = replace(tool.schema, description=description)
    return tool
