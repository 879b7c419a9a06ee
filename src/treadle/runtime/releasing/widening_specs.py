"""Comparing two specs key by key, as widening_keys.py says."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from treadle.runtime.releasing.widening_keys import ITEMS, KEYS, Wider
from treadle.spec.conform import keys_of
from treadle.spec.fields import Spec
from treadle.spec.tree import Items, Map, Node, Text
from treadle.spec.variables import has_placeholder


class Side(Struct, frozen=True):
    """A value, and how it was written: even `shown` expands a variable where no text is wanted."""

    value: Any
    node: Node = None

    def __getitem__(self, key: str) -> "Side":
        node = self.node.get(key) if isinstance(self.node, Map) else self.node  # or a short form
        return Side(getattr(self.value, key, None), node)

    def __iter__(self) -> Iterator["Side"]:
        for index, item in enumerate(self.value or ()):
            node = self.node
            yield Side(item, node[index] if isinstance(node, Items) and index < len(node) else node)

    def __str__(self) -> str:
        if isinstance(self.node, Text) and has_placeholder(self.node):
            return str(self.node)
        if isinstance(self.value, bool):
            return str(self.value).lower()
        return str(self.value).removesuffix(".0" if isinstance(self.value, float) else "")

    def beyond(self, other: "Side") -> str:
        """The items of this list that the other lacks."""
        return ", ".join(str(each) for each in self if each.value not in (other.value or ()))


def compare(model: type[Spec], old: Side, new: Side, under: str = "") -> Iterator[str]:
    """A block that is missing counts as one with its defaults."""
    blank = Side(model.model_construct())
    old, new = (blank if each.value is None else each for each in (old, new))
    for key, when in KEYS[model].items():
        was, now, path = old[key], new[key], f"{under}{key}"
        if was.value == now.value:
            continue
        if when is Wider.PRESENT and was.value is None:
            yield from [f"{path} is switched on."] * now.value.enabled
        if when not in (Wider.INSIDE, Wider.PRESENT):
            yield from filter(None, [sentence(when, was, now, path)])
        elif isinstance(now.value, tuple):
            yield from _items(was, now, path)
        elif now.value is not None or not _is_optional_power(key):
            yield from compare(keys_of(model)[key].type, was, now, f"{path}.")


def sentence(when: Wider, old: Side, new: Side, path: str) -> str:
    """Of two values that differ. Empty unless the new one is wider."""
    was, now = old.value, new.value
    match when:
        case Wider.HIGHER | Wider.LOWER if now is None:
            return f"{path} is no longer set (it was {old})."
        case Wider.HIGHER if now > (math.inf if was is None else was):
            return f"{path} rises from {old} to {new}."
        case Wider.LOWER if was is not None and now < was:
            return f"{path} falls from {old} to {new}."
        case Wider.ON if now:
            return f"{path} is switched on."
        case Wider.OFF if not now:
            return f"{path} is switched off."
        case Wider.ONLY if was and not now:
            return f"{path} is no longer limited to {old.beyond(new)}."
        case Wider.ONLY if was and (added := new.beyond(old)):
            return f"{path} now has {added}."
        case Wider.LOSING if lost := old.beyond(new):
            return f"{path} no longer has {lost}."
        case Wider.CHANGED if now in (None, ""):
            return f"{path} is no longer set."
        case Wider.CHANGED | Wider.SET if now not in (None, ""):
            is_short = isinstance(now, str | int | float) and len(str(new)) <= 80
            return f"{path} is now {new}." if is_short else f"{path} changed."
    return ""


def _is_optional_power(key: str) -> bool:
    """Without such a block the agent has less. Without any other, defaults take its place."""
    return key in ("patterns", "skills", "graph_memory", "task_board", "knowledge")


def _items(old: Side, new: Side, path: str) -> Iterator[str]:
    for item in new:
        key, granted = ITEMS[model := type(item.value)]
        under = f"{path}[{item[key]}]."
        namesakes = [each for each in old if each[key].value == item[key].value]
        if not namesakes:
            yield f"{granted}: {item[key]}."
        changes = [list(compare(model, each, item, under)) for each in namesakes or [Side(None)]]
        yield from min(changes, key=len)
