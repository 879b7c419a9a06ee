"""The checks that several vendors share."""

import base64
import re
from itertools import pairwise

from vendors.script import Turn

_MAGIC = {"png": b"\x89PNG", "jpeg": b"\xff\xd8", "gif": b"GIF8", "webp": b"RIFF"}


class Refusal(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


class UnknownField(Refusal):
    def __init__(self, name):
        super().__init__(f"Unrecognized request argument, an unknown field: {name}")


def demand(holds, message, status=400):
    if not holds:
        raise Refusal(message, status)


def fields(value, required, optional=""):
    """The names are separated by spaces."""
    demand(isinstance(value, dict), f"expected an object with {required or optional}")
    if unknown := value.keys() - {*required.split(), *optional.split()}:
        raise UnknownField(min(unknown))
    for name in required.split():
        demand(name in value, f"missing field {name}")
    return value


def matching(pattern, value, what):
    demand(re.fullmatch(pattern, value), f"{what} {value!r} does not match {pattern}")
    return value


def one_of(value, choices, what):
    demand(value in choices.split(), f"{what} {value!r} is none of: {choices}")
    return value


def filled(text, what="text"):
    demand(text.strip(), f"{what} is blank")
    return text


def some(items, what):
    demand(isinstance(items, list) and items, f"{what} must be a list that is not empty")
    return items


def an_object(value, what):
    demand(isinstance(value, dict), f"{what} must be an object")
    return value


def image(media_type, encoded):
    data = base64.b64decode(encoded, validate=True)
    magic = _MAGIC[media_type.removeprefix("image/")]
    demand(media_type.startswith("image/") and data.startswith(magic), "not such an image")
    return data


def image_at(url):
    found = re.fullmatch(r"data:(.+?);base64,(.+)", url)
    demand(found, "an image must be a data URL")
    return image(*found.groups())


def subschemas(schema):
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "$defs", "definitions"):
        children += schema.get(key, {}).values()
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        children += schema.get(key, ())
    for child in children:
        yield from subschemas(child)


def object_schema(schema, *, not_at_root="oneOf anyOf allOf", keys=r"(?s).*"):
    demand(schema.get("type") == "object", "a schema's root must be of type object")
    demand(not schema.keys() & set(not_at_root.split()), f"no {not_at_root} at a schema's root")
    for key in schema.get("properties", ()):
        matching(keys, key, "property")
    for each in subschemas(schema):
        followed(schema, each)
    return schema


def followed(root, schema):
    """What `schema` refers to, or itself."""
    if "$ref" not in schema:
        return schema
    for step in schema["$ref"].split("/")[1:]:
        demand(step in root, f"{schema['$ref']} refers to nothing")
        root = root[step]
    return root


def closed_schema(schema):
    for each in subschemas(schema):
        if each.get("type") == "object":
            demand(each.get("additionalProperties") is False, "additionalProperties must be false")
    return schema


def openai_schema(schema, is_strict):
    object_schema(schema, not_at_root="oneOf anyOf allOf enum const not")
    for each in subschemas(schema):
        demand("array" not in each.get("type", "") or "items" in each, "array schema missing items")
    for each in subschemas(closed_schema(schema)) if is_strict else ():
        demand(set(each.get("required", ())) == set(each.get("properties", ())), "not all required")
        banned = each.keys() & {"oneOf", "default", "uniqueItems", "patternProperties"}
        demand(not banned and ("$ref" not in each or len(each) == 1), "not a strict schema")
    return schema


def declare(seen, name, schema, pattern=r"[a-zA-Z0-9_-]{1,64}"):
    demand(name not in seen.tools, "tool names must be unique")
    seen.tools[matching(pattern, name, "tool name")] = schema
    demand(len(seen.tools) <= 128, "too many tools")


def paired(turns):
    for before, after in pairwise([Turn("user"), *turns, Turn("user")]):
        calls, results = [each.id for each in before.calls], [each.id for each in after.results]
        demand(calls == results, f"ids were found without their results: {calls}, then {results}")


def distinct_calls(seen):
    ids = [call.id for call in seen.every("calls")]
    demand(len(ids) == len(set(ids)), "tool call ids must be unique")
