"""Loading tools from the bytes of a revision."""

import importlib
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from treadle.core import entry_points
from treadle.core.records import digest_of
from treadle.core.text import shorten, well_formed
from treadle.core.tool import Tool
from treadle.spec.problems import Place, Report, SpecError, did_you_mean, rejected
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.spec.tools import CustomToolSpec
from treadle.tools.function import OPTIONS, FunctionTool
from treadle.tools.threads import ToolThreads

_IMPLEMENTATION = re.compile(r"(?P<file>.+\.py):(?P<function>\w+)")
_TOOL_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")
_IMPORT_SECONDS = 30


class _Loaded:
    """Keeps a module in sys.modules, where dataclasses and pydantic look, while it is in use."""

    def __init__(self, module: ModuleType) -> None:
        self.module = sys.modules[module.__name__] = module
        weakref.finalize(self, _forget, module)


def _forget(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]


class ToolLoader:
    """A file runs once for each content, so editing a prompt keeps its tools' state."""

    def __init__(self, root: Path, threads: ToolThreads) -> None:
        self._root = root
        self._threads = threads
        self._loaded: weakref.WeakValueDictionary[str, _Loaded] = weakref.WeakValueDictionary()
        self._failed: dict[str, SpecError] = {}  # so that one agent runs a broken file once

    def load(
        self, definition: Definition, taken: Collection[str], sources: Sources, report: Report
    ) -> dict[str, Tool]:
        """Blocks, as it runs the tool files."""
        tools: dict[str, Tool] = {}
        self._failed = {}
        for index, spec in enumerate(definition.spec.tools.custom):
            place = definition.place("tools", "custom", index)
            try:
                tool = self._custom(spec, place, sources, report)
            except SpecError as error:
                report.add(error.problems)
                continue
            if tool and tool.schema.name in taken:
                report.error(
                    place, f'"{tool.schema.name}" is a built-in tool. Give yours a "name".'
                )
            elif tool and tools.setdefault(tool.schema.name, tool) is not tool:
                report.error(place, f'two tools are named "{tool.schema.name}". Rename one.')
        return tools

    def installed(self, name: str, place: Place, report: Report) -> Tool | None:
        """Blocks. A tool that another package offers under this name."""
        try:
            function = entry_points.load(entry_points.TOOLS, name)
            if not (hasattr(function, OPTIONS) and _TOOL_NAME.fullmatch(name)):
                raise TypeError("it needs @treadle.tool, and a name of letters, digits, _ or -")
            return FunctionTool(function, self._threads, name)
        except entry_points.PluginError as error:
            report.error(place, str(error))
        except Exception as error:
            report.error(place, f'"{name}" cannot be a tool: {_brief(error)}')
        return None

    def forget(self) -> None:
        self._loaded.clear()
        importlib.invalidate_caches()

    def _custom(
        self, spec: CustomToolSpec, place: Place, sources: Sources, report: Report
    ) -> Tool | None:
        form = 'Write "implementation: tools/FILE.py:FUNCTION".'
        named = _IMPLEMENTATION.fullmatch(spec.implementation)
        if named is None and ".py" in spec.implementation:
            raise rejected(place, f"the implementation names no function. {form}")
        if named is None:  # Loom ignores this key, so its files may hold anything
            report.warn(place, f'the tool "{spec.name}" is not Python, so it is left out. {form}')
            return None
        path, source = sources.referenced(named["file"], place)
        loaded = self._module(path, source)
        name, members = named["function"], vars(loaded.module)
        if name not in members:
            hint = did_you_mean(name, members)
            raise rejected(place, f'{path} has no function "{name}".{hint}')
        function = members[name]
        defined_at = Place(path, getattr(getattr(function, "__code__", None), "co_firstlineno", 1))
        if not hasattr(function, OPTIONS):
            raise rejected(defined_at, f'"{name}" is not a tool. Put @treadle.tool above it.')
        try:
            tool = FunctionTool(function, self._threads, spec.name, loaded)
        except Exception as error:
            raise rejected(defined_at, f'"{name}" cannot be a tool: {_brief(error)}') from None
        if not _TOOL_NAME.fullmatch(tool.schema.name):
            raise rejected(
                place, "a tool's name is 1 to 64 letters, digits, _ or -, and starts with a letter."
            )
        return tool

    def _module(self, path: str, source: bytes) -> _Loaded:
        file = self._root / path
        name = f"treadle_tool_{digest_of(bytes(file) + source)[:16]}"
        if loaded := self._loaded.get(name):
            return loaded
        if name in self._failed:
            raise self._failed[name]
        for folder in map(str, (file.parent, self._root)):
            if folder not in sys.path:
                sys.path.append(folder)  # last, so that a project's file shadows no library
        loaded = _Loaded(ModuleType(name))
        loaded.module.__file__ = str(file)
        try:
            _execute(loaded.module, path, source)
        except SpecError as error:
            self._failed[name] = error
            raise
        self._loaded[name] = loaded
        return loaded


def _execute(module: ModuleType, path: str, source: bytes) -> None:
    file, raised = str(module.__file__), list[BaseException]()

    def run() -> None:
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException as error:  # sys.exit() too
            raised.append(error)

    thread = threading.Thread(target=run, name="tool-import", daemon=True)
    thread.start()
    thread.join(_IMPORT_SECONDS)
    if thread.is_alive():
        raise rejected(
            Place(path),
            f"loading takes over {_IMPORT_SECONDS} s. Move the slow work into the function.",
        )
    for error in raised:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == file]
        if isinstance(error, SyntaxError) and not lines:
            raise rejected(Place(path, error.lineno or 1), f"invalid Python: {error.msg}.")
        raise rejected(Place(path, lines[-1] if lines else 1), f"cannot load: {_brief(error)}")


def _brief(error: BaseException) -> str:
    return shorten(well_formed(f"{type(error).__name__}: {error}"), 300)
