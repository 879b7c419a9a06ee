"""Loom's AgentConfig message, to and from an agent file. The keys have the same names."""

from contextlib import suppress
from typing import Any

import yaml
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from treadle._proto.loom.v1.agent_pb2 import AgentConfig
from treadle.spec.agent import AgentSpec
from treadle.spec.fields import Spec

_SWITCHES = ("enabled", "enable_extraction", "enable_tracking")  # unset, they are true in a file


def to_file(config: AgentConfig) -> bytes:
    """In the legacy layout, so that it goes through the one parser and is stored like any file."""
    return yaml.safe_dump({"agent": keys_in(config)}, allow_unicode=True, sort_keys=False).encode()


def from_spec(spec: AgentSpec) -> AgentConfig:
    keys = set_keys_of(spec)
    behavior = keys.pop("config", {})
    keys.get("memory", {}).pop("dsn", None)  # which may hold a password
    config = AgentConfig()
    fill(config, keys | {"skills": behavior.pop("skills", None), "behavior": behavior or None})
    return config


def keys_in(message: Message) -> dict[str, Any]:
    keys = MessageToDict(message, preserving_proto_field_name=True)
    for field, value in message.ListFields():
        if field.enum_type:
            keys[field.name] = str(keys[field.name]).removeprefix(_prefix(field)).lower()
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            keys[field.name] = list(map(keys_in, value)) if field.is_repeated else keys_in(value)
    for switch in filter(None, map(message.DESCRIPTOR.fields_by_name.get, _SWITCHES)):
        if not switch.has_presence:
            keys.setdefault(switch.name, False)
    return keys


def _prefix(field: Any) -> str:
    return str(field.enum_type.values[0].name).removesuffix("UNSPECIFIED")


def set_keys_of(value: Any) -> Any:
    if isinstance(value, Spec):
        wanted = value.model_fields_set | set(_SWITCHES)
        return {name: set_keys_of(each) for name, each in value if name in wanted}
    return list(map(set_keys_of, value)) if isinstance(value, tuple) else value


def fill(message: Message, keys: Any) -> None:
    """Leaves out what the message has no place for; ExportAgent has the whole file."""
    for name, value in keys.items() if isinstance(keys, dict) else ():
        field = message.DESCRIPTOR.fields_by_name.get(name)
        if field and value is not None:
            with suppress(TypeError, ValueError):  # free-form blocks may hold anything
                _fill_field(message, field, value)


def _fill_field(message: Message, field: Any, value: Any) -> None:
    target = getattr(message, field.name)
    if field.enum_type:
        names = (f"{_prefix(field)}{value}".upper(), str(value).upper())
        known = [name for name in names if name in field.enum_type.values_by_name]
        setattr(message, field.name, known[0] if known else int(value))
    elif field.message_type is None:
        target.extend(value) if field.is_repeated else setattr(message, field.name, value)
    elif field.message_type.GetOptions().map_entry:
        target.update(dict(value))
    elif field.is_repeated:
        for item in value:
            fill(target.add(), item)
    else:
        target.SetInParent()
        fill(target, value)
