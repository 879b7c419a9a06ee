"""Writes baseline/surface.txt: the names that users' code, scripts and files rely on.

One fact a line, so that a removal or a change shows as a line that is gone.
"""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from pathlib import Path
from typing import Literal, get_args, get_origin

import click
import msgspec

import treadle
from treadle import testing
from treadle._proto.treadle.v1 import options_pb2
from treadle.api.rpcs.dispatch import SERVICES
from treadle.cli import main
from treadle.core import checks
from treadle.spec.agent import AgentSpec
from treadle.spec.backend import BackendFileSpec
from treadle.spec.conform import is_spec, keys_of
from treadle.spec.coordinator import CoordinatorSpec
from treadle.spec.schedule import ScheduleSpec
from treadle.spec.server import ServerSpec
from treadle.spec.skills import SkillSpec
from treadle.spec.templates import ParameterSpec
from treadle.spec.workflow import TYPES

FILE = Path(__file__).with_name("baseline") / "surface.txt"
IN_TURN_CHECKS = ("Checks", "CheckedClaim", "Judgement", "PlanReport", "PlanStep")
# Members that the server uses among its parts, and that no page offers to users.
INTERNAL = re.compile(
    r"Database\.(begin_write|drop_older|fleet)|Error\.(settles_nothing|loggable)"
    r"|Message.encoded|ModelRequest.(intact_from|rough_tokens)|Client\.explain"
)
SPECS = {
    "agent": AgentSpec,
    "parameter": ParameterSpec,
    "skill": SkillSpec,
    "backend": BackendFileSpec,
    **TYPES,
    "coordinator": CoordinatorSpec,
    "schedule": ScheduleSpec,
    "server": ServerSpec,
}


def arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        is_plain = isinstance(each.default, str | int | float | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        at = f" at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        if each.name not in ("self", "cls"):
            yield f"{name}({stars}{each.name}{default}){at}"


def set_in(constructor):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and ast.unparse(node.value) == "self":
            yield node.attr


def class_lines(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{each.name}" for each in kind)
        return
    ours = [each for each in kind.__mro__ if each.__module__.startswith("treadle.")]
    members = {key: value for each in reversed(ours) for key, value in vars(each).items()}
    fields = {key for each in ours for key in inspect.get_annotations(each)}
    if dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct | tuple):
        yield from arguments(name, kind)
    elif getattr(kind.__init__, "__module__", "").startswith("treadle."):
        yield from arguments(name, kind)
        fields |= {
            key for each in ours if "__init__" in vars(each) for key in set_in(each.__init__)
        }
    for key in fields | set(members):
        if not key.startswith("_"):
            yield from python_lines(f"{name}.{key}", members.get(key))


def python_lines(name, value):
    value = getattr(value, "__func__", value)
    is_async = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
    yield name + " async" * is_async
    if inspect.ismodule(value):
        for key in value.__all__:
            yield from python_lines(f"{name}.{key}", getattr(value, key))
    elif inspect.isclass(value):
        yield from class_lines(name, value)
    elif inspect.isfunction(value):
        yield from arguments(name, value)


def command_lines(name, command):
    yield name
    shared = {each.name for each in main.params} - {"version"} if command is not main else set()
    is_client = shared and shared <= {each.name for each in command.params}
    if is_client:
        yield f"{name} takes the flags of treadle"
    place = 0
    for each in command.params:
        needed = " required" * each.required
        if isinstance(each, click.Argument):
            words = [f"argument {(place := place + 1)}{' and more' * (each.nargs < 0)}"]
        elif is_client and each.name in shared:
            continue
        else:
            value = "" if each.is_flag else " VALUE" + "..." * each.multiple
            words = [flag + value for flag in (*each.opts, *each.secondary_opts)]
        if each.envvar:
            yield f"{name} reads {each.envvar}"
        for word in words:
            yield f"{name} {word}{needed}"
            yield from (f"{name} {word} = {choice}" for choice in getattr(each.type, "choices", ()))
    if isinstance(command, click.Group):
        for child in command.list_commands(None):
            yield from command_lines(f"{name} {child}", command.get_command(None, child))


def route_lines():
    for method in (method for service in SERVICES for method in service.methods):
        rule = method.GetOptions().Extensions[options_pb2.rule]
        yield f"{method.full_name} {rule.http} for {options_pb2.Role.Name(rule.role)}"


def choices_of(kind):
    if get_origin(kind) is Literal:
        return get_args(kind)
    return [choice for inner in get_args(kind) for choice in choices_of(inner)]


def key_lines(path, spec, listed):
    if spec in listed:
        yield f"{path} has the keys of {listed[spec]}"
        return
    listed[spec] = path
    for name, key in sorted(keys_of(spec).items()):
        yield f"{path}.{name}"
        inner = get_args(key.type) if get_origin(key.type) else (key.type,)
        yield from (f"{path}.{name} = {choice}" for choice in choices_of(key.type))
        for each in filter(is_spec, inner):
            yield from key_lines(f"{path}.{name}", each, listed)


def surface():
    listed = {}
    parts = {
        "python": [
            *python_lines("treadle", treadle),
            *python_lines("treadle.testing", testing),
            *python_lines("treadle.testing.StoreContract.open", testing.StoreContract.open),
            *(line for key in IN_TURN_CHECKS for line in python_lines(key, getattr(checks, key))),
        ],
        "cli": command_lines("treadle", main),
        "http": route_lines(),
        "yaml": [line for name, spec in SPECS.items() for line in key_lines(name, spec, listed)],
    }
    found = {f"{part} {line}" for part, lines in parts.items() for line in lines}
    return sorted(line for line in found if not INTERNAL.search(line))


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in surface()))
