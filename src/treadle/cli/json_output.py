"""Protobuf messages as JSON for scripts: snake_case keys, every field, numbers as numbers."""

import base64
import dataclasses
import json
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from treadle.cli.output import say


def say_json(value: object, *, indent: int | None = 2) -> None:
    """`value` may hold messages and dataclasses at any depth."""
    say(json.dumps(value, indent=indent, default=_plain))


def _plain(message: Any) -> Any:
    if dataclasses.is_dataclass(message):
        return vars(message)
    if message.DESCRIPTOR.full_name.startswith("google.protobuf."):
        from google.protobuf.json_format import MessageToDict

        return MessageToDict(message)
    return {field.name: _field(message, field) for field in message.DESCRIPTOR.fields}


def _field(message: Message, field: Any) -> Any:
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        value_field = field.message_type.fields_by_name["value"]
        return {key: _single(value[key], value_field) for key in sorted(value)}
    if field.is_repeated:
        return [_single(each, field) for each in value]
    is_unset = field.has_presence and not message.HasField(field.name)
    return None if is_unset else _single(value, field)


def _single(value: Any, field: Any) -> Any:
    match field.type:
        case FieldDescriptor.TYPE_ENUM if value in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[value].name
        case FieldDescriptor.TYPE_BYTES:
            return base64.b64encode(value).decode()
        case FieldDescriptor.TYPE_FLOAT:
            return float(f"{value:.7g}")  # 0.7, not 0.699999988
    return value
