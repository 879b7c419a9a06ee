"""Reading the server's settings: flags, then variables, then treadle.yaml."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from treadle.spec.conform import conform, is_spec, key_paths, keys_of
from treadle.spec.decoding import decode
from treadle.spec.limits import Limits
from treadle.spec.llm import PoolEntrySpec
from treadle.spec.problems import Place, Report, did_you_mean, rejected
from treadle.spec.server import DATABASE, FILE_NAMES, ServerSpec
from treadle.spec.tree import Items, Map, Node, Text, describe, locate
from treadle.spec.variables import Variables
from treadle.spec.yaml_file import parse_yaml


def find_server_file(root: Path) -> Path | None:
    return next((root / name for name in FILE_NAMES if (root / name).exists()), None)


def load_server_spec(
    file: Path | None, environ: Mapping[str, str], flags: Mapping[str, str], report: Report
) -> ServerSpec:
    """`flags` maps a key's path, such as server.port, to its value. Raises SpecError."""
    tree = _read(file, report) if file else Map(Place("settings", 0))
    _apply_variables(tree, environ, report)
    if url := flags.get(DATABASE) or environ.get("TREADLE_DATABASE"):
        flags = {**flags, DATABASE: url, "storage.backend": "postgres"}
    for dotted, value in flags.items():
        _override(tree, tuple(dotted.split(".")), value, Place(dotted, 0))
    spec = conform(tree, ServerSpec, Variables(environ), report)
    for key in ("base_url", "api_key", "headers", "api"):
        if getattr(spec.llm, key) and not spec.llm.provider:
            message = f'"llm.{key}" needs "llm.provider", to say whose it is.'
            report.error(locate(tree, ("llm", key))[1], message)
    _check_pool(spec, tree, report)
    report.raise_errors()
    return spec


def _check_pool(spec: ServerSpec, tree: Map, report: Report) -> None:
    names = [entry.name for entry in spec.providers]
    for index, name in enumerate(names):
        place = locate(tree, ("providers", index, "name"))[1]
        if name in names[:index]:
            report.error(place, f'two entries of the pool are named "{name}". Rename one.')
        elif "/" in name:
            report.error(place, 'the name of an entry cannot hold "/". Use "-" in its place.')
    if spec.active_provider and spec.active_provider not in names:
        hint = did_you_mean(spec.active_provider, names) or " Add it to providers."
        place = locate(tree, ("active_provider",))[1]
        report.error(place, f'the pool has no entry "{spec.active_provider}".{hint}')


def _read(file: Path, report: Report) -> Map:
    name, limits = str(file), Limits()
    try:
        with file.open("rb") as stream:
            data = stream.read(limits.file_bytes + 1)
    except OSError as error:
        raise rejected(Place(name), f"cannot read the file: {error.strerror}.") from None
    trees = parse_yaml(name, decode(name, data, limits), limits, report) or [Map(Place(name))]
    if len(trees) > 1 or not isinstance(trees[0], Map):
        raise rejected(
            Place(name), f"the server's file is one block of keys, not {describe(trees[-1])}."
        )
    return _lower_keys(trees[0], ServerSpec)


def _lower_keys(block: Map, wanted: Any) -> Map:
    """Loom reads the keys of this file in any case. Variables and headers keep theirs."""
    item = (get_args(wanted) or [None])[-1]
    if not (is_spec(wanted) or is_spec(item)):
        return block
    lowered = Map(block.place)
    for written, value in block.items():
        name, place = written.lower(), block.places[written]
        if name in lowered:
            raise rejected(place, f'the key "{name}" is already set at {lowered.places[name]}.')
        key = keys_of(wanted).get(name) if is_spec(wanted) else None
        inner = key.type if key else item
        if isinstance(value, Map):
            value = _lower_keys(value, inner)
        elif isinstance(value, Items) and name == "providers" and wanted is ServerSpec:
            entries = (_lower_keys(e, PoolEntrySpec) if isinstance(e, Map) else e for e in value)
            value = Items(value.place, entries)
        lowered.put(name, value, place)
    return lowered


def _apply_variables(tree: Map, environ: Mapping[str, str], report: Report) -> None:
    known = {"_".join(path).upper(): path for path in key_paths(ServerSpec) if len(path) > 1}
    known["ACTIVE_PROVIDER"] = ("active_provider",)
    sections = (*(f"{name.upper()}_" for name in keys_of(ServerSpec)), "ACTIVE_PROVIDER")
    for prefix in ("LOOM_", "TREADLE_"):  # the later wins
        for name, value in environ.items():
            key = name.removeprefix(prefix)
            if value and key != name and key in known:
                _override(tree, known[key], value, Place(name, 0))
            elif value and key != name and key.startswith(sections):
                hint = did_you_mean(name, (prefix + each for each in known))
                report.warn(Place(name, 0), f"this variable has no effect.{hint}")


def _override(tree: Map, path: tuple[str, ...], value: str, place: Place) -> None:
    block, model = tree, ServerSpec
    for name in path[:-1]:
        if not isinstance(child := block.get(name), Map):
            block.put(name, child := Map(place), place)
        block, model = child, keys_of(model)[name].type
    literal = value.replace("${", "$${")
    node: Node = Text(literal, place)
    if get_origin(keys_of(model)[path[-1]].type) is tuple:
        node = Items(place, (Text(item.strip(), place) for item in literal.split(",")))
    block.put(path[-1], node, place)
