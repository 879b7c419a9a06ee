"""shell_execute and run_python."""

from collections.abc import Collection, Iterable, Sequence

from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Tool, ToolSource
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.code.runner import Runner
from treadle.tools.code.scratch import sweep
from treadle.tools.code.tools import CodeMethods
from treadle.tools.files.folder import Folder
from treadle.tools.files.guard import real
from treadle.tools.files.supplier import FileTools, naming_folders
from treadle.tools.function import FunctionTool
from treadle.tools.host import Host


class CodeTools:
    builtins: Collection[str] = ("shell_execute", "run_python")

    def __init__(self, host: Host, files: FileTools) -> None:
        self._host, self._files = host, files
        self._runner = Runner(host, host.guard)

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        listed = definition.spec.tools.builtin
        names = [name for name in self.builtins if name in listed]
        if not (names and definition.spec.config.allow_code_execution):
            for name in names:
                report.warn(
                    definition.place("tools", "builtin", listed.index(name)),
                    f'"{name}" is left out. It needs "allow_code_execution: true" under "config".',
                )
            return ()
        folders = self._files.folders(definition)
        self._open_to_code(definition, folders, report)
        methods, threads = CodeMethods(self._runner, folders), self._host.threads
        return [
            naming_folders(FunctionTool(getattr(methods, name), threads), folders) for name in names
        ]

    async def run(self) -> None:
        await in_daemon_thread(sweep)

    def _open_to_code(
        self, definition: Definition, folders: Sequence[Folder], report: Report
    ) -> None:
        guard = self._host.guard
        for index, folder in enumerate(folders):
            if not folder.writable:
                continue
            guard.open_to_code.add(folder.path)
            path = real(folder.path)
            if not (guard.lets_code_write(path) or guard.holds_project(path)):  # warned of already
                report.warn(
                    definition.place("tools", "folders", index),
                    f"code cannot write in {folder.written}, which holds files of the server. "
                    "Grant a folder of its own, such as out.",
                )
