"""What a revision's backend allows beyond another's. No value is told, as any may be a secret."""

import posixpath
from collections.abc import Iterator
from typing import Any

from treadle.registry.compiler import Built
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.releasing.widening_keys import KEYS, Wider
from treadle.spec.backend import BackendConfig
from treadle.spec.backend_reader import backend_file_of
from treadle.spec.decoding import decode
from treadle.spec.layouts import is_backend
from treadle.spec.problems import Report
from treadle.spec.tree import Map, as_values, locate
from treadle.spec.yaml_file import parse_yaml


def backend_tree(built: Built[Deployment] | None) -> Map | None:
    """Its type and the keys of BackendConfig as they were written, in the agent or in a file."""
    if built is None:
        return None
    definition, limits = built.definition, built.agent.host.settings().spec.limits
    tree, blocks = locate(definition.tree, ["backend"])[0], ["config"]
    if not (definition.spec.backend and definition.spec.backend.config):
        path = posixpath.normpath(backend_file_of(definition).replace("\\", "/"))
        if (data := built.revision.files.get(path)) is None:
            return None
        trees = parse_yaml(path, decode(path, data, limits), limits, Report())
        tree, blocks = next(filter(is_backend, trees)), ["database", "rest", "graphql"]
    assert isinstance(tree, Map)
    flat = tree.without(*blocks)
    for block in map(tree.get, blocks):
        flat = flat.overlaid(block) if isinstance(block, Map) else flat
    return flat


def backend_widened(before: Built[Deployment] | None, after: Built[Deployment]) -> Iterator[str]:
    old, new = _keys(before), _keys(after)
    if not new:
        return
    if not old:
        yield f"New backend, of type {new['type']}."
    for key, when in {"type": Wider.APART, **KEYS[BackendConfig]}.items():
        field = BackendConfig.model_fields.get(key)
        was, now = (keys.get(key, field and field.default) for keys in (old, new))
        if was == now or when is Wider.NEVER:
            continue
        if when is Wider.ON:
            yield from ["The backend can now write."] * (now is not False)
        elif not old:
            continue
        elif when is Wider.APART:
            yield f'The backend may point elsewhere: its "{key}" changed.'
        elif when is Wider.HIGHER and isinstance(was, int) and isinstance(now, int) and was and now:
            yield from [f'The backend\'s "{key}" is higher.'] * (now > was)
        elif not (when is Wider.OFF and now is True):
            yield f'The backend\'s "{key}" changed.'


def _keys(built: Built[Deployment] | None) -> dict[str, Any]:
    if built is None or (tree := backend_tree(built)) is None:
        return {}
    if (inline := built.definition.shown.backend) and inline.config:  # with parameters filled in
        return {"type": tree["type"], **inline.config.model_dump(exclude_defaults=True)}
    return {key: as_values(node) for key, node in tree.items() if node is not None}
