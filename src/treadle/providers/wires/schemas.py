"""JSON Schemas as vendors accept them. Arguments and answers are checked against the originals."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.core.model import ToolCall, ToolSchema
from treadle.providers.wires.base import Json, raw

_COMBINERS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_ROOT = (*_COMBINERS, "enum", "const", "not", "$ref")
_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_SINGLES = ("items", "additionalProperties", "not")
_STRICT_KEYS = {
    *("type", "properties", "required", "additionalProperties", "items"),
    *("enum", "const", "anyOf", "description", "title"),
}
_MAX_INLINED = 200


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str
    parameters: msgspec.Raw


def fitted(tools: Sequence[ToolSchema], names: str = "", *, plain: bool = False) -> Sequence[Tool]:
    """`names` has the characters of an argument's name. `plain` is for readers of few keywords."""
    return _fitted(msgspec.json.encode(tools), names, plain) if tools else ()


def with_own_names(call: ToolCall, tools: Sequence[ToolSchema], names: str) -> ToolCall:
    """Gives the arguments that `fitted` renamed their names back."""
    schema = next((tool.parameters for tool in tools if tool.name == call.name), {})
    back = {new: old for old, new in _new_names(_rooted(schema), names).items()}
    try:
        arguments = json.loads(call.arguments) if back else None
    except (ValueError, RecursionError):
        return call
    if not isinstance(arguments, dict):
        return call
    restored = {back.get(name, name): value for name, value in arguments.items()}
    return replace(call, arguments=json.dumps(restored))


def closed(schema: Json, *, all_required: bool = False) -> Json | None:
    """The schema for a vendor's strict mode, or None if it says more than that mode can."""
    fits = "anyOf" not in schema

    def close(part: Json) -> Json:
        nonlocal fits
        fits = fits and part.keys() <= _STRICT_KEYS and bool(part.keys() - {"description", "title"})
        if _may_be(part, "array"):
            fits = fits and isinstance(part.get("items"), dict)
        if not _may_be(part, "object"):
            return part
        known, required = set(part.get("properties", ())), set(part.get("required", ()))
        fits = fits and bool(known) and part.get("additionalProperties", False) is False
        fits = fits and (required == known if all_required else required <= known)
        return part | {"additionalProperties": False}

    result: Json = _mapped({k: v for k, v in schema.items() if k != "$schema"}, close)
    return result if fits else None


@lru_cache(maxsize=1024)
def _fitted(encoded: bytes, names: str, plain: bool) -> tuple[Tool, ...]:
    return tuple(
        Tool(tool.name, tool.description, raw(_parameters(tool.parameters, names, plain)))
        for tool in msgspec.json.decode(encoded, type=list[ToolSchema])
    )


def _parameters(original: Json, names: str, plain: bool) -> Any:
    schema = _rooted(original)
    if new := _new_names(schema, names):
        schema["properties"] = {new.get(k, k): v for k, v in schema["properties"].items()}
        schema["required"] = [new.get(name, name) for name in schema.get("required", ())]
    return _mapped(_plain(schema) if plain else schema, _with_items)


def _rooted(schema: Json) -> Json:
    """An object at the root, with the properties of all its branches."""
    properties: Json = {}
    required = list(schema.get("required", ()))
    for branch in (*(each for key in _COMBINERS for each in schema.get(key, ())), schema):
        if isinstance(branch, dict):
            target = _target(schema, branch.get("$ref"))
            properties |= target.get("properties", {}) | branch.get("properties", {})
            required += target.get("required", ()) if branch is schema else ()
    kept = {key: value for key, value in schema.items() if key not in _REFUSED_AT_ROOT}
    kept |= {"type": "object", "properties": properties}
    return kept | ({"required": list(dict.fromkeys(required))} if required else {})


def _new_names(schema: Json, names: str) -> dict[str, str]:
    new: dict[str, str] = {}
    for name in schema["properties"] if names else ():
        if not re.fullmatch(f"[{names}]{{1,64}}", name):
            stem = candidate = re.sub(f"[^{names}]", "_", name)[:58] or "_"
            number = 1
            while candidate in schema["properties"] or candidate in new.values():
                candidate = f"{stem}_{(number := number + 1)}"
            new[name] = candidate
    return new


def _plain(root: Json) -> Any:
    """With references written out, as far as a recursive schema lets them be."""
    left = _MAX_INLINED

    def simplified(part: Json, within: tuple[Any, ...]) -> Json:
        nonlocal left
        part = dict(part)
        if (ref := part.pop("$ref", None)) is not None:
            target, left = _target(root, ref), left - 1
            if ref in within or left < 0 or len(within) > 8:
                return {"type": target.get("type", "object")} | part
            part = _mapped(_bare(target), lambda each: simplified(each, (*within, ref))) | part
        if len(both := part.pop("allOf", ())) == 1:
            part = both[0] | part
        if "oneOf" in part:
            part.setdefault("anyOf", part.pop("oneOf"))
        if "const" in part:
            part["enum"] = [part.pop("const")]
        return part

    return _mapped(_bare(root), lambda part: simplified(part, ()))


def _bare(schema: Json) -> Json:
    return {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}


def _target(root: Json, ref: Any) -> Json:
    if not isinstance(ref, str) or not ref.startswith("#"):
        return {}
    found = root
    for step in ref.split("/")[1:]:
        inner = found.get(step.replace("~1", "/").replace("~0", "~"))
        found = inner if isinstance(inner, dict) else {}
    return found


def _with_items(part: Json) -> Json:
    return part | {"items": {}} if _may_be(part, "array") and "items" not in part else part


def _may_be(part: Json, kind: str) -> bool:
    kinds = part.get("type")
    return kinds == kind or (isinstance(kinds, list) and kind in kinds)


def _mapped(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to each schema within, the innermost first."""
    if not isinstance(schema, dict):
        return change({})  # `true`, which not every vendor reads
    result = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            result[key] = {name: _mapped(each, change) for name, each in value.items()}
        elif key in (*_COMBINERS, "prefixItems") and isinstance(value, list):
            result[key] = [_mapped(each, change) for each in value]
        elif key in _SINGLES and isinstance(value, dict):
            result[key] = _mapped(value, change)
    return change(result)
