"""Saving a change to one MCP server in the server's own file. It blocks."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.core.errors import Code, TreadleError
from treadle.spec import yaml_patch
from treadle.spec.mcp import McpServerSpec
from treadle.spec.problems import Report, SpecError
from treadle.spec.saving import saving
from treadle.spec.server import FILE_NAMES, ServerSpec
from treadle.spec.server_reader import load_server_spec
from treadle.spec.settings import Settings

Entry = dict[str, Any]  # a server's keys as the file has them, with no variable expanded
# From a server's entry and spec, or empty and None, to the new ones. None removes the server.
Change = Callable[[Entry, McpServerSpec | None], tuple[Entry, McpServerSpec] | None]


def save_server(settings: Settings, name: str, change: Change) -> McpServerSpec | None:
    """Returns the spec that was saved. Raises TreadleError, and then the file is as it was."""
    shown = settings.file or settings.root / FILE_NAMES[0]
    file = Path(os.path.realpath(shown))
    try:
        before = _read(file)
        try:
            old = _parse(settings, None if before is None else file)
        except SpecError:
            raise _refusal(shown, "it has an error, which `treadle validate` shows") from None
        text = (before or b"").decode()
        document = yaml_patch.load(text)
        servers = _block(_block(document, "mcp"), "servers")
        entry = _block(servers, name)
        spelling = {key.lower(): key for key in entry}
        changed = change({k.lower(): v for k, v in entry.items()}, old.mcp.servers.get(name))
        specs = {key: each for key, each in old.mcp.servers.items() if key != name}
        if changed:
            servers[_key(servers, name)] = {spelling.get(k, k): v for k, v in changed[0].items()}
            specs[name] = changed[1]
        else:
            del servers[_key(servers, name)]
        meant = old.model_copy(update={"mcp": old.mcp.model_copy(update={"servers": specs})})
        after = yaml_patch.patched(text, document).encode()
        _replace(file, before, after, lambda draft: _parse(settings, draft) == meant)
    except (yaml_patch.CannotPatch, SpecError, UnicodeError):
        why = "its size, encoding or layout (such as anchors) allows no safe edit"
        raise _refusal(shown, why) from None
    except OSError as error:
        raise _refusal(shown, f"it cannot be written ({error.strerror})") from None
    return specs.get(name)


def _read(file: Path) -> bytes | None:
    return file.read_bytes() if file.exists() else None


def _parse(settings: Settings, file: Path | None) -> ServerSpec:
    return load_server_spec(file, settings.environ, settings.flags, Report())


def _key(block: Entry, name: str) -> str:
    """The file may write a key in any case."""
    return next((key for key in block if key.lower() == name), name)


def _block(parent: Entry, name: str) -> Entry:
    """A copy takes its place, as an alias may share it."""
    key = _key(parent, name)
    block = parent[key] = dict(parent[key]) if isinstance(parent.get(key), dict) else {}
    return block


def _replace(
    file: Path, before: bytes | None, after: bytes, is_right: Callable[[Path], bool]
) -> None:
    with saving(file, after, mode=0o600) as draft:  # `env` may hold secrets
        if not is_right(draft):
            raise yaml_patch.CannotPatch
        if _read(file) != before:
            raise TreadleError(Code.ABORTED, f"{file.name} was edited meanwhile. Try again.")


def _refusal(file: Path, why: str) -> TreadleError:
    message = f"{file.name} was not changed, because {why}. Edit mcp.servers in it yourself."
    return TreadleError(Code.FAILED_PRECONDITION, message)
