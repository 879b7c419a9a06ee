"""From the tools that a server lists to those that are safe to show a model. It blocks."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import SchemaError
from msgspec import Struct
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from treadle.core.text import shorten
from treadle.core.tool import ToolError
from treadle.tools.mcp.listing import Listing, RemoteTool

Schema = dict[str, Any]
_SCHEMA_CHARACTERS = 100_000
_DESCRIPTION_CHARACTERS = 10_000
_NAME_CHARACTERS = 256
_PATTERN_SECONDS = 0.02
_SHOWN_ERRORS = 5
_COMBINERS = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_ROOT = (*_COMBINERS, "not", "enum", "const", "$ref")  # by OpenAI or Anthropic


class _Unusable(Exception):
    pass


def read_listing(entries: Iterable[Any]) -> Listing:
    tools, unusable = dict[str, RemoteTool](), dict[str, str]()
    for entry in entries:
        name = entry.get("name") if isinstance(entry, dict) else None
        if not isinstance(name, str) or not 0 < len(name) <= _NAME_CHARACTERS:
            unusable["?"] = "it has no usable name"
        elif name not in tools:
            try:
                tools[name] = _tool(name, entry)
            except _Unusable as error:
                unusable[name] = str(error)
            except Exception:  # whatever else is wrong with it must not cost the other tools
                unusable[name] = "its input schema cannot be read"
    # Sorted, because a server that shuffles its list would break providers' caches.
    return Listing(dict(sorted(tools.items())), unusable)


def _tool(name: str, entry: dict[str, Any]) -> RemoteTool:
    given = entry.get("inputSchema") or {}
    if not isinstance(given, dict) or given.get("type", "object") not in ("object", ["object"]):
        raise _Unusable("its input schema does not describe an object")
    text = json.dumps(given, allow_nan=False)
    if len(text) > _SCHEMA_CHARACTERS:
        raise _Unusable(f"its input schema has more than {_SCHEMA_CHARACTERS:,} characters")
    # Go servers write null for an empty list or map.
    schema = {key: value for key, value in json.loads(text).items() if value is not None}
    schema["type"] = "object"
    dialect = _dialect(schema)
    schema.pop("$schema", None)
    shown = _shown(json.loads(json.dumps(schema)), dialect)
    hints = entry["annotations"] if isinstance(entry.get("annotations"), dict) else {}
    description, output = entry.get("description") or entry.get("title"), entry.get("outputSchema")
    defaults = {
        key: each["default"]
        for key, each in shown["properties"].items()
        if isinstance(each, dict) and each.get("default") is not None
    }
    return RemoteTool(
        name,
        description[:_DESCRIPTION_CHARACTERS] if isinstance(description, str) else "",
        schema,
        shown,
        output if isinstance(output, dict) else None,
        read_only=hints.get("readOnlyHint") is True,
        idempotent=hints.get("idempotentHint") is True,
        # With a registry of its own, a validator fetches nothing.
        checked=_Checker(_with_timed_patterns(dialect)(schema, registry=Registry()), defaults),
    )


def _dialect(schema: Schema) -> Any:
    named = validators.validator_for(schema, default=Draft202012Validator)
    dialects: list[Any] = [named, Draft7Validator]  # which many servers write without saying so
    for dialect in dialects:
        with suppress(SchemaError):
            dialect.check_schema(schema, format_checker=None)
            return dialect
    raise _Unusable("its input schema is not valid JSON Schema")


def _shown(schema: Schema, dialect: Any) -> Schema:
    """Loosens what providers refuse. Arguments are still checked against the original."""
    root = specification_with(dialect.ID_OF(dialect.META_SCHEMA)).create_resource(schema)
    resolver = Registry().resolver_with_root(root)
    for part, scope in _parts(root, resolver):
        if "$ref" in part:
            try:
                scope.lookup(part["$ref"])
            except Unresolvable:
                raise _Unusable("its input schema has a $ref to something outside it") from None
        kinds = part.get("type", ())
        if kinds == "array" or (isinstance(kinds, list) and "array" in kinds):
            part.setdefault("items", {})
    properties: Schema = {}
    required = list(schema.get("required", ()))
    for branch in (schema, *(each for key in _COMBINERS for each in schema.get(key, ()))):
        if isinstance(branch, dict):
            target = resolver.lookup(branch["$ref"]).contents if "$ref" in branch else {}
            properties |= target.get("properties", {}) | branch.get("properties", {})
            required += target.get("required", ()) if branch is schema else ()
    kept = {key: value for key, value in schema.items() if key not in _REFUSED_AT_ROOT}
    kept["properties"] = properties | schema.get("properties", {})
    return kept | ({"required": list(dict.fromkeys(required))} if required else {})


def _parts(resource: Resource[Any], resolver: Any) -> Iterator[tuple[Schema, Any]]:
    if isinstance(resource.contents, dict):
        yield resource.contents, resolver
        for inner in resource.subresources():
            yield from _parts(inner, resolver.in_subresource(inner))


@cache
def _with_timed_patterns(dialect: Any) -> Any:
    return validators.extend(dialect, {"pattern": _pattern})  # type: ignore[no-untyped-call]


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """A pattern that is slow, or that only JavaScript can read, is left to the server."""
    with suppress(regex.error, TimeoutError):
        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
            yield ValidationError(f"does not match {pattern!r}")


class _Checker(Struct, frozen=True):
    validator: Any
    defaults: dict[str, Any]

    def __call__(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self._errors(filled := self.defaults | arguments):
            return filled
        if errors := self._errors(arguments):  # a default may break its own schema
            raise ToolError(f"invalid_arguments: {'; '.join(errors)}. The tool did not run.")
        return arguments

    def _errors(self, arguments: dict[str, Any]) -> list[str]:
        try:
            found = list(islice(self.validator.iter_errors(arguments), _SHOWN_ERRORS))
        except RecursionError:
            return ["they are nested too deeply to check"]
        except Exception:  # a schema that jsonschema cannot apply; the server checks too
            return []
        return [_explain(error) for error in found]


def _explain(error: ValidationError) -> str:
    value = repr(error.instance)
    message = shorten(error.message.replace(value, shorten(value, 60)), 300)
    return f"{'.'.join(map(str, error.path))}: {message}" if error.path else message
