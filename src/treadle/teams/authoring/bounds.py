"""What no approval lets an agent write."""

import posixpath
from collections.abc import Collection, Iterator

from treadle.core.records import agent_id
from treadle.core.tool import ToolError
from treadle.registry.compiler import Built
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Turn
from treadle.spec.layouts import Document
from treadle.spec.problems import Problem
from treadle.spec.tree import Items, Map, Node, Text
from treadle.spec.variables import has_placeholder

TOOL = "agent_management"
# The keys that name a file or a folder of the project. File tools cannot write these folders.
_HOMES = {
    ("tools", "custom", "implementation"): "tools",
    ("system_prompt_file",): "prompts",
    ("backend_path",): "backends",
    ("backend", "config_file"): "backends",
    ("metadata", "backend_path"): "backends",
    ("patterns_dir",): "patterns",
    ("metadata", "patterns_dir"): "patterns",
    ("config", "skills", "skills_dir"): "skills",
}
_FOR_VARIABLES = [
    *[("system_prompt",), ("description",)],
    *(("backend", "config", key) for key in ("dsn", "base_url", "endpoint", "headers")),
    *(("backend", "config", "auth", key) for key in ("token", "username", "password")),
]


def stray_files(body: Map, in_use: Collection[str]) -> Iterator[Problem]:
    """Building a draft reads the files that it names, and runs Python ones, before any approval."""
    for keys, text in _texts(body, ()):
        if home := _HOMES.get(keys):
            written = text.rpartition(":")[0] if home == "tools" else text
            path = posixpath.normpath(written.replace("\\", "/"))
            if has_placeholder(text) or not (path.split("/")[0] == home or path in in_use):
                form = "tools/FILE.py:FUNCTION" if home == "tools" else f"{home}/NAME"
                fix = f"Write {form}, with no variable."
                yield Problem(text.place, f'a draft\'s "{keys[-1]}" must lie in {home}/. {fix}')


def stray_variables(document: Document, readable: Collection[str]) -> Iterator[Problem]:
    """Elsewhere, an error or a warning could quote the value to the model."""
    for root in (document.body, document.parameters):
        for keys, text in _texts(root, ()):
            is_free = root is document.body and any(keys[: len(e)] == e for e in _FOR_VARIABLES)
            if not is_free and any(f"${{{name}" in text for name in readable):
                where = "the prompt, the description, and a backend's address, auth or headers"
                yield Problem(text.place, f"a draft may use a variable only in {where}.")


def require_other(engine: Engine, turn: Turn, name: str) -> None:
    """An agent cannot promote itself, nor those that it works for or through."""
    registry = engine.registry
    live = {slot.id: built for slot in registry.listed() if (built := slot.live or slot.candidate)}
    target = agent_id(name)
    if target == turn.agent_id:
        raise _refused("an agent cannot change itself")
    if target in live and is_author(live[target]):
        raise _refused(f'"{name}" has {TOOL}, and only a person changes such an agent')
    circle = {each.agent_id for each in (turn, *turn.ancestors())}
    waiting = list(circle)
    while waiting:
        if built := live.get(waiting.pop()):
            # A name that no agent has yet counts too, and so does an id.
            helpers = {each for helper in _helpers(built) for each in (helper, agent_id(helper))}
            waiting += helpers - circle
            circle |= helpers
    if target in circle:
        raise _refused(f'"{name}" hands work to you or can be handed work on your behalf')


def require_no_author(built: Built[Deployment]) -> None:
    if is_author(built):
        raise _refused(f"only a person gives an agent {TOOL}")


def is_author(built: Built[Deployment]) -> bool:
    return TOOL in built.definition.spec.tools.builtin


def _helpers(built: Built[Deployment]) -> Iterator[str]:
    definition = built.definition
    yield from (each.agent for each in definition.spec.delegates)
    yield from definition.workflow.members if definition.workflow else ()
    yield from definition.team.members if definition.team else ()


def _refused(why: str) -> ToolError:
    return ToolError(f"refused: {why}. Ask the user to edit the file. Nothing was done.")


def _texts(node: Node, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Text]]:
    if isinstance(node, Items):
        for item in node:
            yield from _texts(item, keys)
    elif isinstance(node, Map):
        for key, value in node.items():
            yield from _texts(value, (*keys, key))
    elif node:
        yield keys, node
