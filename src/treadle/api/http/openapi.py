"""The OpenAPI 3.1 document, from the routes and their descriptors."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field
from google.rpc.status_pb2 import Status

from treadle import __version__
from treadle.api.http import streams
from treadle.api.http.decoding import WITH_BODY
from treadle.api.http.router import VARIABLE
from treadle.api.http.routes import Route

Json = dict[str, Any]
_TEXT = {"type": "string"}
_SCALARS: dict[int, Json] = {
    Field.CPPTYPE_BOOL: {"type": "boolean"},
    Field.CPPTYPE_INT32: {"type": "integer", "format": "int32"},
    Field.CPPTYPE_UINT32: {"type": "integer", "minimum": 0},
    Field.CPPTYPE_INT64: {"type": "string", "format": "int64"},
    Field.CPPTYPE_UINT64: {"type": "string", "format": "uint64"},
    Field.CPPTYPE_FLOAT: {"type": "number", "format": "float"},
    Field.CPPTYPE_DOUBLE: {"type": "number", "format": "double"},
    Field.CPPTYPE_STRING: _TEXT,
}
_WELL_KNOWN: dict[str, Json] = {
    "google.protobuf.Any": {"type": "object", "properties": {"@type": _TEXT}},
    "google.protobuf.Struct": {"type": "object"},
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Value": {},
}


def document(routes: Iterable[Route]) -> Json:
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    for route in routes:
        path = VARIABLE.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Treadle", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas.named,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


class _Schemas:
    def __init__(self) -> None:
        self.named: dict[str, Json] = {}

    def message(self, kind: Any) -> Json:
        name = kind.full_name
        if name in _WELL_KNOWN:
            return _WELL_KNOWN[name]
        if name not in self.named:
            schema = self.named[name] = {"type": "object"}  # first, as it may hold itself
            schema["properties"] = {field.json_name: self.field(field) for field in kind.fields}
        return {"$ref": f"#/components/schemas/{name}"}

    def field(self, field: Any) -> Json:
        if (kind := field.message_type) and kind.GetOptions().map_entry:
            values = self.field(kind.fields_by_name["value"])
            return {"type": "object", "additionalProperties": values}
        if kind:
            one = self.message(kind)
        elif field.enum_type:
            one = {"type": "string", "enum": [value.name for value in field.enum_type.values]}
        elif field.type == Field.TYPE_BYTES:
            one = {"type": "string", "contentEncoding": "base64"}
        else:
            one = _SCALARS[field.cpp_type]
        return {"type": "array", "items": one} if field.is_repeated else one


def _operation(route: Route, schemas: _Schemas) -> Json:
    in_path = [found[1] for found in VARIABLE.finditer(route.path)]
    parameters = [{"name": n, "in": "path", "required": True, "schema": _TEXT} for n in in_path]
    operation: Json = {
        "summary": route.rule.action,
        "parameters": parameters,
        "security": [] if route.rule.role == "anyone" else [{"token": []}],
        "x-treadle-rule": asdict(route.rule),
        "responses": {"default": {"description": "It is no RPC. See the manual."}},
    }
    if (rpc := route.rpc) is None:
        return operation
    if route.method in WITH_BODY:
        operation["requestBody"] = {"content": _json(schemas.message(rpc.input_type))}
    else:
        parameters += [
            {"name": field.json_name, "in": "query", "schema": schemas.field(field)}
            for field in rpc.input_type.fields
            if field.name not in in_path
        ]
    reply, status = schemas.message(rpc.output_type), schemas.message(Status.DESCRIPTOR)
    success = {"description": rpc.output_type.name, "content": _json(reply)}
    if rpc.server_streaming:
        line = {"type": "object", "properties": {"result": reply, "error": status}}
        success = {
            "description": f"A stream of {rpc.output_type.name}: one a line, or one an event.",
            "content": {
                framing.media_type: {"schema": line if framing is streams.LINES else _TEXT}
                for framing in streams.framings_of(rpc)
            },
        }
    return operation | {
        "operationId": rpc.name,
        "tags": [rpc.containing_service.full_name],
        "responses": {
            "200": success,
            "default": {"description": "An error.", "content": _json(status)},
        },
    }


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
