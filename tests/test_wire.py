"""Our loom.v1 descriptors must match Loom's, or its clients would misread what we send."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto

from treadle._proto.loom.v1 import admin_pb2, graph_memory_pb2, loom_pb2, task_pb2

WIRE = Path(__file__).parents[2] / "shared/loom/wire.tsv"


def loom_files(file):
    found = {file.name: file}
    for dependency in file.dependencies:
        if dependency.package == "loom.v1":
            found |= loom_files(dependency)
    return found


def with_nested(messages):
    for message in messages:
        if not message.GetOptions().map_entry:
            yield message
            yield from with_nested(message.nested_types)


FILES = {}
for served in (loom_pb2, admin_pb2, graph_memory_pb2, task_pb2):
    FILES |= loom_files(served.DESCRIPTOR)
RPCS = [rpc for f in FILES.values() for s in f.services_by_name.values() for rpc in s.methods]
MESSAGES = [m for f in FILES.values() for m in with_nested(f.message_types_by_name.values())]
ENUMS = [e for scope in [*FILES.values(), *MESSAGES] for e in scope.enum_types_by_name.values()]


def name(descriptor):
    return descriptor.full_name.removeprefix("loom.v1.")


def type_of(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, value = field.message_type.fields
        return f"map<{type_of(key)},{type_of(value)}>"
    if named := field.message_type or field.enum_type:
        return name(named)
    return FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()


def label_of(field):
    if field.is_repeated:
        return "map" if type_of(field).startswith("map<") else "repeated"
    if not field.containing_oneof:
        return "-"
    # An optional field sits in a made-up oneof, and only the descriptor's proto form tells which.
    message = DescriptorProto()
    field.containing_type.CopyToProto(message)
    if message.field[field.index].proto3_optional:
        return "optional"
    return f"oneof:{field.containing_oneof.name}"


@pytest.fixture(scope="module")
def wire():
    """The table's rows, keyed by their kind and the service, message or enum they belong to."""
    if not WIRE.exists():
        pytest.skip("wire.tsv, the table of Loom's API, is not part of this repository")
    rows = defaultdict(list)
    for line in WIRE.read_text(encoding="utf-8").splitlines():
        kind, owner, *rest = line.split("\t")
        rows[kind, owner].append(tuple(rest))
    return rows


def test_every_proto_file_is_compared():
    root = Path(__file__).parents[1] / "proto"
    assert set(FILES) == {p.relative_to(root).as_posix() for p in root.glob("loom/v1/*.proto")}


@pytest.mark.parametrize("rpc", RPCS, ids=name)
def test_rpc_matches_loom(wire, rpc):
    theirs = {row[0]: row[1:4] for row in wire["rpc", name(rpc.containing_service)]}
    streaming = "server_stream" if rpc.server_streaming else "unary"
    assert (name(rpc.input_type), name(rpc.output_type), streaming) == theirs.get(rpc.name)
    assert not rpc.client_streaming


@pytest.mark.parametrize("message", MESSAGES, ids=name)
def test_message_matches_loom(wire, message):
    ours = {(str(f.number), f.name, label_of(f), type_of(f)) for f in message.fields}
    assert ours == set(wire["field", name(message)])


@pytest.mark.parametrize("enum", ENUMS, ids=name)
def test_enum_matches_loom(wire, enum):
    ours = {(str(value.number), value.name) for value in enum.values}
    assert ours == set(wire["enum", name(enum)])


def test_the_manual_names_each_rpc_that_is_not_served(wire):
    manual = (Path(__file__).parents[1] / "docs" / "loom.md").read_text()
    section = manual.split("## RPCs that are not served")[1].split("\n## ")[0]
    theirs = [(key[1], row[0]) for key, rows in wire.items() if key[0] == "rpc" for row in rows]
    missing = set(theirs) - {(name(rpc.containing_service), rpc.name) for rpc in RPCS}

    assert sorted(re.findall(r"`([A-Z]\w+)`", section)) == sorted(rpc for _, rpc in missing)
    assert f"{len(RPCS)} of Loom's {len(theirs)} RPCs" in section
