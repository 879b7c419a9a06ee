"""Reading patterns: the flat file and the PatternLibrary. A pattern may carry any key."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.spec.limits import Limits
from treadle.spec.problems import Place, Report, did_you_mean, rejected
from treadle.spec.tree import Items, Map, Node, Text, describe, locate
from treadle.spec.yaml_file import parse_yaml

_TEXTS = ("name", "title", "description", "category", "difficulty", "backend_type", "priority")
_LISTS = ("use_cases", "intents", "related_patterns", "tags", "trigger_conditions")
_SUBSTANCE = ("description", "templates", "template", "example", "examples", "rule")


@dataclass(frozen=True)
class Pattern:
    name: str
    keys: Map
    library: str = ""  # the name of the PatternLibrary that it is an entry of

    @property
    def path(self) -> str:
        return self.keys.place.file

    @property
    def priority(self) -> int:
        return int(text) if (text := self.text("priority")[:9]).isdecimal() else 0

    def text(self, key: str) -> str:
        return text_in(self.keys, key)

    def texts(self, *keys: str) -> list[str]:
        return [text for key in keys for text in _texts(self.keys.get(key))]

    def blocks(self, key: str) -> list[Map]:
        node = self.keys.get(key)
        return [each for each in node if isinstance(each, Map)] if isinstance(node, Items) else []


def text_in(block: Map, *keys: str) -> str:
    """Of the first of these keys that holds text."""
    return next((str(text).strip() for key in keys if isinstance(text := block.get(key), Text)), "")


def read_patterns(path: str, text: str, limits: Limits, report: Report) -> list[Pattern]:
    """Raises SpecError."""
    trees, patterns = parse_yaml(path, text, limits, report), list[Pattern]()
    if not trees:
        raise rejected(Place(path), "the file is empty. Write a pattern in it, or delete it.")
    stem = posixpath.splitext(posixpath.basename(path))[0]
    for tree in map(_as_block, trees):
        kind = text_in(tree, "kind").lower()
        if kind == "patternlibrary":
            patterns += _entries(tree, stem)
        elif kind in ("", "pattern"):
            name = stem if len(trees) == 1 else _name_in(tree)
            patterns.append(Pattern(name, tree.without("apiVersion", "kind")))
        else:
            raise rejected(tree.places["kind"], f"{describe(tree['kind'])} is no kind of pattern.")
    for pattern in patterns:
        _check(pattern.keys, report)
    report.raise_errors()
    return patterns


def _entries(library: Map, stem: str) -> Iterator[Pattern]:
    entries, place = locate(library, ("spec", "entries"))
    if not (entries and isinstance(entries, Items)):
        raise rejected(place, 'a PatternLibrary needs a list of patterns under "spec.entries".')
    metadata = library.get("metadata")
    about = metadata if isinstance(metadata, Map) else Map(place)
    shared = Map(place)
    for key, path in (("backend_type", ["domain"]), ("category", ["labels", "category"])):
        if value := locate(about, path)[0]:
            shared.put(key, value, value.place)
    for entry in map(_as_block, filter(None, entries)):
        yield Pattern(_name_in(entry), shared.overlaid(entry), text_in(about, "name") or stem)


def _as_block(node: Node) -> Map:
    assert node is not None
    if not isinstance(node, Map):
        raise rejected(node.place, f"a pattern is a block of keys, not {describe(node)}.")
    return node


def _name_in(block: Map) -> str:
    if not (name := text_in(block, "name")):
        raise rejected(block.place, 'the pattern has no name. Add "name".')
    return name


def _check(keys: Map, report: Report) -> None:
    for key, node in keys.items():
        is_nested = isinstance(node, Map) or (key in _TEXTS and isinstance(node, Items))
        if key in (*_TEXTS, *_LISTS) and is_nested:
            wanted = "text" if key in _TEXTS else "a list"
            report.error(keys.places[key], f'"{key}" must be {wanted}, not {describe(node)}.')
        elif key not in _LISTS and (hint := did_you_mean(key, ["use_cases", "trigger_conditions"])):
            report.warn(keys.places[key], f'"{key}" does not help to choose the pattern.{hint}')
    if not any(map(keys.get, _SUBSTANCE)):
        report.error(keys.place, 'the pattern says nothing. Give it "description" or "templates".')


def _texts(node: Node) -> Iterator[str]:
    """An item with a colon in it, which YAML takes for a key, still counts."""
    if isinstance(node, Text):
        yield node.strip()
    elif isinstance(node, Items):
        yield from (text for item in node for text in _texts(item))
    elif isinstance(node, Map):
        yield from (f"{key}: {' '.join(_texts(value))}" for key, value in node.items())
