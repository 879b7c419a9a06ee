"""What a model may know of the server's agents and their parts. No variable is expanded."""

from typing import Any, Literal

from treadle.core.entry_points import TOOLS, offered
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten
from treadle.core.tool import ToolError
from treadle.registry.folder import Folder
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.spec.decoding import decode
from treadle.spec.layouts import Document, parse_file
from treadle.spec.problems import did_you_mean
from treadle.spec.tree import Map, Node, as_values, locate
from treadle.teams.authoring.masking import masked

Kind = Literal["agent", "workflow", "template", "skill", "tool"]
_MAX_LISTED = 500


async def listed(engine: Engine, kind: Kind) -> dict[str, Any]:
    items: list[dict[str, Any]]
    match kind:
        case "tool":
            return await in_daemon_thread(lambda: _tools(engine))
        case "skill":
            skills = engine.registry.survey.skills.items
            items = [
                {"name": name, "description": _description(each.tree)}
                for name, each in skills.items()
            ]
        case "template":
            templates = await in_daemon_thread(lambda: _templates(engine))
            items = [
                {"name": name, "parameters": as_values(document.parameters) or []}
                for name, (document, _) in templates.items()
            ]
        case _:
            slots = engine.registry.listed()
            items = [_summary(s) for s in slots if s.is_of_workflow == (kind == "workflow")]
    return {f"{kind}s": items[:_MAX_LISTED], "total": len(items)}


async def read(engine: Engine, kind: Kind, name: str) -> str:
    """The file that defines it. For an agent, that of its live revision."""
    if not name:
        raise ToolError(f'invalid_arguments: give the {kind} in "name". The action list has them.')
    if kind == "tool":
        raise ToolError("not_supported: the action list tells all that there is to know of tools.")
    if kind in ("agent", "workflow"):
        revision = await engine.registry.revision(name)
        path, data = revision.entry, revision.files[revision.entry]
    else:
        files = await in_daemon_thread(lambda: _files(engine, kind))
        if name not in files:
            raise ToolError(f'there is no {kind} "{name[:200]}".{did_you_mean(name, files)}')
        path, data = files[name]
    text = await in_daemon_thread(lambda: decode(path, data, engine.spec.limits))
    return text if kind == "skill" else await in_daemon_thread(lambda: masked(text))


def _summary(slot: Slot[Deployment]) -> dict[str, Any]:
    about = slot.live.definition.shown.description if slot.live else ""
    summary = {"name": slot.name, "description": shorten(about, 200), "status": slot.status}
    if slot.record and slot.stage:
        summary["newer_revision"] = slot.stage
        newer = slot.candidate.definition if slot.candidate else None
        if slot.record.note and newer and newer.shown == newer.spec:  # as it may quote an answer
            summary["why"] = slot.record.note
    return summary


def _description(skill: Map) -> str:
    written: Node = locate(skill, ("metadata", "description"))[0]
    return shorten(str(written or ""), 200)


def _tools(engine: Engine) -> dict[str, Any]:
    """Blocks. No Python file is run to find its tools, so only those in use are known."""
    python = {
        each.implementation
        for slot in engine.registry.listed()
        if slot.live
        for each in slot.live.definition.shown.tools.custom
        if each.implementation.startswith("tools/")
    }
    return {
        "tools.builtin": [*engine.toolbox.builtins, *offered(TOOLS)],
        "tools.custom[].implementation": sorted(python)[:_MAX_LISTED],
        "tools.mcp[].server": [name for name, s in engine.toolbox.mcp.specs.items() if s.enabled],
    }


def _files(engine: Engine, kind: Kind) -> dict[str, tuple[str, bytes]]:
    """Blocks."""
    if kind == "template":
        return {name: (d.place.file, data) for name, (d, data) in _templates(engine).items()}
    library = engine.registry.survey.skills
    return {name: (each.path, library.files[each.path]) for name, each in library.items.items()}


def _templates(engine: Engine) -> dict[str, tuple[Document, bytes]]:
    """Blocks."""
    limits = engine.spec.limits
    folder = Folder(engine.settings.current.root, limits.file_bytes)
    folder.scan_until_settled()
    return {
        str(document.name): (document, data)
        for path, data in sorted(folder.definitions().items())
        if isinstance(data, bytes)
        for document in parse_file(path, data, limits).documents
        if document.is_template
    }
