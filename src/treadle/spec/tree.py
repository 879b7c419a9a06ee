"""Parsed YAML that remembers where each part was written.

Every scalar stays text until the key it belongs to says what type is wanted.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

from treadle.spec.problems import Place


class Text(str):
    place: Place
    plain: bool  # unquoted, so it may mean a number or a boolean

    def __new__(cls, value: str, place: Place, plain: bool = False) -> Self:
        text = super().__new__(cls, value)
        text.place, text.plain = place, plain
        return text


class Items(list["Node"]):
    def __init__(self, place: Place, items: Iterable["Node"] = ()) -> None:
        super().__init__(items)
        self.place = place


class Map(dict[str, "Node"]):
    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.places: dict[str, Place] = {}  # of the keys

    def put(self, key: str, value: "Node", place: Place) -> None:
        self[key] = value
        self.places[key] = place

    def take(self, other: "Map", key: str, *, named: str = "") -> None:
        self.put(named or key, other[key], other.places[key])

    def without(self, *keys: str) -> "Map":
        copy = Map(self.place)
        for key in self:
            if key not in keys:
                copy.take(self, key)
        return copy

    def overlaid(self, other: "Map") -> "Map":
        """A copy in which the keys of `other` win."""
        merged = self.without()
        merged.place = other.place
        for key in other:
            merged.take(other, key)
        return merged


Node: TypeAlias = Text | Items | Map | None


def locate(root: Map, path: Sequence[str | int]) -> tuple[Node, Place]:
    """The node at `path`, or None, and the nearest place that the file has on the way to it."""
    node: Node = root
    place = root.place
    for step in path:
        if isinstance(node, Map) and isinstance(step, str) and step in node:
            place, node = node.places[step], node[step]
        elif isinstance(node, Items) and isinstance(step, int) and step < len(node):
            node = node[step]
            place = node.place if node is not None else place
        else:
            return None, place
    return node, place


def describe(node: Node) -> str:
    match node:
        case Map():
            return "a block of keys"
        case Items():
            return "a list"
        case Text() if ":\xa0" in node:
            return "text with a non-breaking space after its colon"
        case Text():
            return f'"{node}"' if len(node) <= 40 and node.isprintable() else "a long text"
    return "nothing"


_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]{1,18}\.[0-9]*)([eE][-+]?[0-9]{1,2})?")
_BOOLEAN = re.compile(r"true|True|TRUE|false|False|FALSE")


def typed_scalar(text: str) -> Any:
    """What an unquoted scalar means in YAML 1.2 when no type is asked for."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return text.lower() == "true" if _BOOLEAN.fullmatch(text) else text


def as_values(node: Node) -> object:
    if isinstance(node, Text):
        return typed_scalar(node) if node.plain else str(node)
    if isinstance(node, Map):
        return {key: as_values(value) for key, value in node.items()}
    return None if node is None else list(map(as_values, node))
