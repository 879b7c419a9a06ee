"""From a tree to a spec: unknown keys, variables and types, each reported at its line."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from msgspec import Struct
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from treadle.spec.fields import NoEffect, Prose, Spec, ZeroIsUnset
from treadle.spec.problems import Report, did_you_mean, near_miss
from treadle.spec.tree import Items, Map, Node, Text, describe, locate, typed_scalar
from treadle.spec.variables import Expansion, Variables, has_placeholder

S = TypeVar("S", bound=Spec)
_ZERO = re.compile(r"\s*[-+]?0[0_]*(\.0*)?\s*")
_MAX_UNKNOWN_KEYS = 20  # in one block; looking for near misses is slow
_WANTED = {
    "string_type": "text",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number, such as 0.5",
    "float_type": "a number",
    "finite_number": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "dict_type": "a block of keys",
    "model_type": "a block of keys",
}
_DEMANDS = {
    "too_long": "may have at most {max_length:,} items. Take some out",
    "too_short": "is empty. Give it an item",
    "string_too_long": "may have at most {max_length:,} characters. Shorten it",
    "string_too_short": "is empty. Write its text",
    "string_pattern_mismatch": "must match {pattern}",
}


class Key(Struct, frozen=True):
    """What a spec's annotation says about one key."""

    type: Any
    prose: bool
    zero_is_unset: bool
    no_effect: NoEffect | None


@cache
def keys_of(model: type[Spec]) -> Mapping[str, Key]:
    keys = {}
    for name, info in model.model_fields.items():
        wanted, markers = _unwrap(info.annotation, list(info.metadata))
        no_effect = next((marker for marker in markers if isinstance(marker, NoEffect)), None)
        keys[info.alias or name] = Key(
            wanted, Prose() in markers, ZeroIsUnset() in markers, no_effect
        )
    return keys


def _unwrap(annotation: Any, markers: list[Any]) -> tuple[Any, list[Any]]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _unwrap(arguments[0], [*markers, *arguments[1:]])
    if origin in (Union, UnionType):
        return _unwrap(next(option for option in arguments if option is not NoneType), markers)
    return annotation, markers


def is_spec(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Spec)


def key_paths(model: type[Spec], under: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path of every key, through nested blocks but not into lists."""
    for name, key in keys_of(model).items():
        yield (*under, name)
        if is_spec(key.type):
            yield from key_paths(key.type, (*under, name))


def check_keys(
    block: Map, known: Collection[str], report: Report, elsewhere: Mapping[str, str] | None = None
) -> None:
    """A near miss of a known key is an error; any other unknown key is a warning."""
    unknown = [key for key in block if key not in known]
    for key in unknown[:_MAX_UNKNOWN_KEYS]:
        place = block.places[key]
        if guess := near_miss(key, known):
            report.error(place, f'unknown key "{key}". Did you mean "{guess}"?')
        elif elsewhere and key in elsewhere:
            report.warn(place, f'"{key}" is ignored here. It belongs at {elsewhere[key]}.')
        else:
            report.warn(place, f'unknown key "{key[:100]}" is ignored.')
    if more := unknown[_MAX_UNKNOWN_KEYS:]:
        report.warn(block.places[more[0]], f"{len(more)} more unknown keys are ignored.")


@cache
def homes(model: type[Spec], *under: str) -> Mapping[str, str]:
    """Where each key name belongs; of several places, the shallowest and first."""
    paths = sorted(key_paths(model, under), key=len)
    return {path[-1]: ".".join(path) for path in reversed(paths)}


def conform(
    tree: Map, model: type[S], variables: Variables | None, report: Report, *, reveal: bool = True
) -> S:
    """Raises SpecError if `report` has an error by the end."""
    expansion = Expansion(variables, report) if variables else None
    spec = _validate(tree, model, _Reader(model, expansion, report, reveal), partial=False)
    report.raise_errors()
    assert spec is not None
    return spec


def check_partial(tree: Map, model: type[Spec], report: Report) -> None:
    """Report what is wrong with a template whatever its parameters will be."""
    _validate(tree, model, _Reader(model, None, report, reveal=False), partial=True)


def _validate(tree: Map, model: type[S], reader: "_Reader", *, partial: bool) -> S | None:
    try:
        return model.model_validate(reader.block(tree, model))
    except ValidationError as invalid:
        for error in invalid.errors(include_url=False)[:100]:
            node, place = locate(tree, error["loc"])
            if error["type"] == "too_short" and node:  # pydantic counts only the valid items
                continue
            unfilled = isinstance(node, Text) and has_placeholder(node)
            if not (partial and (unfilled or error["type"] in ("missing", "value_error"))):
                reader.report.error(place, _explain(error, node))
        return None


def _explain(error: ErrorDetails, node: Node) -> str:
    """Quotes the file, never the expanded value, which may be a secret."""
    path = ".".join(step for step in error["loc"] if isinstance(step, str))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        return f'"{path}" is missing. Add it.'
    if error["type"] == "value_error":
        return f'"{path}" {message}.' if path else f"{message}."
    if demand := _DEMANDS.get(error["type"]):
        return f'"{path}" {demand.format(**error["ctx"])}.'
    wanted = _WANTED.get(error["type"]) or message.removeprefix("Input should be ")
    hint = ""
    if error["type"] == "literal_error" and isinstance(node, Text):
        hint = did_you_mean(node, wanted.split("'")[1::2])
    elif error["type"] == "tuple_type":
        hint = ' Put it in [brackets], or start each item with "- ".'
    return f'"{path}" must be {wanted}, not {describe(node)}.{hint}'


class _Reader(Struct, frozen=True):
    root: type[Spec]
    expansion: Expansion | None
    report: Report
    reveal: bool

    def block(self, block: Map, model: type[Spec]) -> dict[str, Any]:
        keys = keys_of(model)
        check_keys(block, keys, self.report, homes(self.root))
        values = {}
        for name, node in block.items():
            if (key := keys.get(name)) is None:
                continue
            value = self._value(node, key.type, key.prose)
            if value in (None, "") or (key.zero_is_unset and _ZERO.fullmatch(str(value))):
                continue
            if key.no_effect:
                reason = key.no_effect.reason
                self.report.warn(block.places[name], f'"{name}" has no effect: {reason}.')
            values[name] = value
        return values

    def _value(self, node: Node, wanted: Any, prose: bool) -> Any:
        """A node of the wrong shape passes through, for pydantic to refuse."""
        origin, arguments = get_origin(wanted), get_args(wanted)
        match node:
            case Text():
                # A word may stand for a list or a block.
                is_text = wanted in (str, Any) or origin is tuple or is_spec(wanted)
                text = self._text(node, prose, reveal=self.reveal or not is_text)
                return typed_scalar(text) if wanted is Any and node.plain else text
            case Items():
                item_type = _unwrap(arguments[0], [])[0] if origin is tuple else Any
                return [self._value(item, item_type, prose) for item in node]
            case Map() if is_spec(wanted):
                return self.block(node, wanted)
            case Map() if origin is tuple and is_spec(arguments[0]):
                return self.block(node, arguments[0])
            case Map() if arguments == (str, str):
                return {key: self._label(value, prose) for key, value in node.items()}
            case Map() if origin is dict and is_spec(arguments[1]):
                return {key: self._value(each, arguments[1], prose) for key, each in node.items()}
            case Map():
                return {key: self._value(value, Any, prose) for key, value in node.items()}
        return None

    def _label(self, node: Node, prose: bool) -> str:
        if isinstance(node, Text):
            return self._text(node, prose, reveal=self.reveal)
        return "" if node is None else json.dumps(self._value(node, Any, prose), ensure_ascii=False)

    def _text(self, text: Text, prose: bool, reveal: bool) -> str:
        if self.expansion is None:
            return str(text)
        return self.expansion.expand(text, prose=prose, reveal=reveal)
