"""What other packages offer. They are trusted code, and load only when a file names them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from treadle.core.text import shorten

PROVIDERS, TOOLS = "treadle.providers", "treadle.tools"
PROTOCOLS, STORES = "treadle.council_protocols", "treadle.stores"


class PluginError(Exception):
    pass


@cache
def offered(group: str) -> Mapping[str, list[Any]]:
    """Blocks, once: a package that is installed later needs a restart."""
    from importlib.metadata import entry_points

    found: dict[str, list[Any]] = {}
    for point in entry_points(group=group):
        found.setdefault(point.name.lower() if group == PROVIDERS else point.name, []).append(point)
    return found


def load(group: str, name: str) -> Any:
    """Blocks. Raises PluginError."""
    point, *rivals = offered(group)[name]
    if rivals:
        packages = " and ".join(sorted(each.dist.name for each in (point, *rivals)))
        raise PluginError(f'{packages} each offer "{name}". Uninstall all but one.')
    try:
        return point.load()
    except (Exception, SystemExit) as error:
        why = shorten(f"{type(error).__name__}: {error}", 200)
        raise PluginError(
            f'"{name}" of the package {point.dist.name} does not load: {why}'
        ) from None
