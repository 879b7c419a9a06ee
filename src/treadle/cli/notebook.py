"""A session's code as a Jupyter notebook that runs it again.

On the server each call is a new process, and only files last. So it is here: the cells are run by
magics that start the server's own cell runner in a new workspace.
"""

import base64
import json
import posixpath
import re
from collections.abc import AsyncIterator
from importlib import resources
from typing import Any

from treadle._proto.loom.v1 import artifact_pb2 as pb
from treadle.cli.artifacts import pieces_of
from treadle.cli.journal_formats import fenced, journal_lines, remark_on
from treadle.cli.output import note
from treadle.connection import Connection, paged

Json = dict[str, Any]
_CODE = {"run_python": "code", "shell_execute": "command"}
_OPTIONS = ("working_dir", "env", "shell", "timeout_seconds")
_EXITED = re.compile(r"^\[Exit code -?\d+\]$", re.MULTILINE)
_SAVED = re.compile(r"^\[Saved in the workspace: (.*)\]$", re.MULTILINE)
_EMBEDDED_BYTES = 10 * 1024 * 1024  # of inputs, and again of figures
_INTRODUCTION = """The outputs are those that were recorded. As on the server, each cell runs in \
a process of its own: files last, and variables do not. A cell that fails shows its exit code, and \
the next one runs.

**A model wrote this code, and here it runs without a sandbox. Read it first.**

If it read a granted folder, put that beside the notebook and call `bring("NAME")` first."""


async def notebook(client: Connection, session_id: str) -> AsyncIterator[bytes]:
    story = _Story()
    async for line in journal_lines(client, session_id):
        story.add(json.loads(line))
    files = await _visible(client, session_id)
    await _add_figures(client, story.cells, files)
    cells = [
        _markdown(f"# Session {session_id}\n\n{_INTRODUCTION}"),
        _code(_setup(), is_folded=True),
        *await _inputs(client, story, files),
        *story.cells,
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    document = {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {"kernelspec": kernel, "language_info": {"name": "python"}},
        "cells": [{"id": f"cell-{number}", **cell} for number, cell in enumerate(cells)],
    }
    yield json.dumps(document, ensure_ascii=False, indent=1).encode() + b"\n"


class _Story:
    def __init__(self) -> None:
        self.cells: list[Json] = []
        self.texts: list[str] = []  # in which the code, or its output, may name a file
        self._arguments: dict[str, str] = {}
        self._answer = ""

    def add(self, entry: Json) -> None:
        match entry:
            case {"kind": "started", "question": {"text": text}}:
                self.cells.append(_markdown(f"## Question\n\n{text}"))
            case {"kind": "reply"}:
                self._arguments = {call["id"]: call["arguments"] for call in entry.get("calls", ())}
                self._answer = entry.get("text", "")
            case {"kind": "notice", "purpose": "no_answer"}:
                self._answer = entry["text"]
            case {"kind": "tool_result", "call_id": call_id}:
                self._result(entry, _object_in(self._arguments.get(call_id, "")))
            case {"kind": "checked"}:
                self._answer += f"\n\n{remark_on(entry)}"
            case {"kind": "ended", "outcome": "completed"}:
                self.cells.append(_markdown(f"## Answer\n\n{self._answer.rstrip()}"))
            case {"kind": "ended", "outcome": outcome}:
                self.cells.append(_markdown(f"*Turn {outcome}.* {entry.get('error', '')}".rstrip()))

    def _result(self, result: Json, arguments: Json) -> None:
        tool, text = result["name"], result["text"]
        if tool in _CODE and (code := str(arguments.get(_CODE[tool], ""))).strip():
            # Code that failed keeps its files. Code that was stopped, or refused, has left none.
            is_stopped = result["outcome"] != "ok" and "The workspace is unchanged.]" in text
            if _EXITED.search(text) and not is_stopped:
                options = {key: arguments[key] for key in _OPTIONS if key in arguments}
                first = f"%%{tool} {json.dumps(options)}" if options else f"%%{tool}"
                self.cells.append(_code(f"{first}\n{code}", output=f"{text}\n"))
                self.texts += [code, text]
            else:
                shown = fenced(code, "python" if tool == "run_python" else "sh")
                why = "This call did not run to its end, and is not run here."
                self.cells.append(_markdown(f"*{why}*\n\n{shown}\n\n{fenced(text)}"))
        elif result["outcome"] == "ok" and (change := _file_change(tool, arguments, text)):
            self.cells.append(_code(change))
            self.texts.append(change)


def _file_change(tool: str, arguments: Json, result: str) -> str:
    """Code that does what a file tool did to the workspace, on which later code may rely."""
    content = arguments.get("content")
    if tool == "file_write" and result.endswith(" in the workspace."):
        name, append = _inside(arguments.get("path")), arguments.get("mode") == "append"
        return name and f"write_file({name!r}, {content!r}{', append=True' * append})"
    if tool == "workspace" and (name := _inside(arguments.get("filename"))):
        if arguments.get("scope") == "scratchpad":
            name = f"scratchpad/{name.removeprefix('scratchpad/')}"
        changes = {
            "write": f"write_file({name!r}, {content!r})",
            "delete": f"delete_file({name!r})",
        }
        return changes.get(str(arguments.get("action")), "")
    return ""


def _inside(path: object) -> str:
    name = posixpath.normpath(path) if isinstance(path, str) else ""
    return "" if name.partition("/")[0] in ("", ".", "..") else name


async def _visible(client: Connection, session_id: str) -> dict[str, list[pb.Artifact]]:
    """By name: the session's own files and the user's uploads."""
    found: dict[str, list[pb.Artifact]] = {}
    listed, _ = await paged(client.loom.ListArtifacts, pb.ListArtifactsRequest(), "artifacts")
    for each in listed:
        if each.metadata.get("session_id", "") in ("", session_id):
            found.setdefault(each.name, []).append(each)
    return found


async def _inputs(
    client: Connection, story: _Story, files: dict[str, list[pb.Artifact]]
) -> list[Json]:
    """Not the uploads that nothing names, as a notebook is made to be passed on."""
    text, lines, room = "\n".join(story.texts), [], _EMBEDDED_BYTES
    for name, versions in sorted(files.items()):
        own = [each for each in versions if "session_id" in each.metadata]
        uploads = [each for each in own if each.source == "user"]
        if re.search(rf"(?<![\w.-]){re.escape(posixpath.basename(name))}(?![\w-])", text):
            uploads += [each for each in versions if each not in own]
        if not (uploads and text):
            continue
        if uploads[0].size_bytes > room:
            lines.append(f"bring({name!r})  # treadle artifacts export {uploads[0].id}")
            note(f"{name} is too large to embed. Put it beside the notebook.", fg="yellow")
        else:
            room -= uploads[0].size_bytes
            encoded = await _base64(client, uploads[0])
            lines.append(f"write_file({name!r}, base64.b64decode({encoded!r}))")
    source = "\n".join(["# The user's files, as they were at the export.", *lines])
    return [_code(source, is_folded=True)] if lines else []


async def _add_figures(
    client: Connection, cells: list[Json], files: dict[str, list[pb.Artifact]]
) -> None:
    """The store has only a file's last content, which belongs to the last cell that saved it."""
    room = _EMBEDDED_BYTES
    figures = [
        each
        for versions in files.values()
        for each in versions
        if each.source == "generated" and each.content_type in ("image/png", "image/jpeg")
    ]
    for outputs in (cell["outputs"] for cell in reversed(cells) if cell.get("outputs")):
        saved = f", {', '.join(_SAVED.findall(outputs[0]['text']))}"
        for each in [each for each in figures if f", {each.name} ({each.size_bytes:,} b" in saved]:
            figures.remove(each)
            if (room := room - each.size_bytes) >= 0:
                data = {each.content_type: await _base64(client, each), "text/plain": each.name}
                outputs.append({"output_type": "display_data", "data": data, "metadata": {}})


async def _base64(client: Connection, artifact: pb.Artifact) -> str:
    return base64.b64encode(b"".join([each async for each in pieces_of(client, artifact)])).decode()


def _setup() -> str:
    package = resources.files("treadle")
    scripts = {
        name: (package / "tools" / "code" / "inside" / name).read_text("utf-8")
        for name in ("treadle_cell.py", "treadle_figures.py")
    }
    source = (package / "cli" / "notebook_setup.py.txt").read_text("utf-8")
    return source.replace("= SCRIPTS", f"= {scripts!r}").rstrip()


def _object_in(text: str) -> Json:
    try:
        found = json.loads(text)
        json.dumps(found, ensure_ascii=False).encode()  # or it holds half a character
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _markdown(text: str) -> Json:
    return {"cell_type": "markdown", "metadata": {}, "source": text}


def _code(source: str, *, output: str = "", is_folded: bool = False) -> Json:
    return {
        "cell_type": "code",
        "metadata": {"jupyter": {"source_hidden": True}} if is_folded else {},
        "source": source,
        "execution_count": None,
        "outputs": [{"output_type": "stream", "name": "stdout", "text": output}] if output else [],
    }
