"""The one YAML parser: text to trees, within the limits."""

import re
from collections.abc import Iterator
from itertools import islice

import yaml
from msgspec import Struct

from treadle.spec.limits import Limits
from treadle.spec.problems import Place, Report, SpecError, rejected
from treadle.spec.tree import Items, Map, Node, Text

YAML_SUFFIXES = (".yaml", ".yml")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_END_MARKER = re.compile(r"^\.\.\.[ \t]*$", re.MULTILINE)
_CONTENT = re.compile(r"^[ \t]*[^#\s].*", re.MULTILINE)
_CUT_BY_COMMENT = re.compile(
    r"""^ {0,8}(?:system_prompt|description): +[^\s"'|>#][^\n#]*(?<= )#[^\s#]""", re.MULTILINE
)
_TEXT_GROWTH = 8  # how many times the size limit a file's text may be, with aliases expanded
_QUOTE_IT = 'Put quotes around a value that holds ": " or starts with one of { [ * & ! % @ `'


def parse_yaml(file: str, text: str, limits: Limits, report: Report) -> list[Node]:
    """The file's documents, without the empty ones."""
    text = _without_trailer(file, text, report)
    if control := _CONTROL.search(text):
        raise rejected(
            Place(file, text.count("\n", 0, control.start()) + 1),
            f"the control character U+{ord(control[0]):04X} is not allowed in YAML. Delete it.",
        )
    for cut in islice(_CUT_BY_COMMENT.finditer(text), 10):
        report.warn(
            Place(file, text.count("\n", 0, cut.start()) + 1),
            'this text ends at the "#", which starts a comment. Quote it to keep the rest.',
        )
    try:
        return list(_Builder(file, yaml.parse(text, _LOADER), limits).documents())
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(file, text, error) from None


def _without_trailer(file: str, text: str, report: Report) -> str:
    """Loom's files may carry free notes after a line of three dots."""
    for marker in _END_MARKER.finditer(text):
        following = _CONTENT.search(text, marker.end())
        if following and not following[0].startswith(("---", "%")):
            report.warn(
                Place(file, text.count("\n", 0, marker.start()) + 1),
                'the text after "..." is not read. Start another document with "---".',
            )
            return text[: marker.end()]
    return text


def _syntax_error(file: str, text: str, error: yaml.MarkedYAMLError) -> SpecError:
    problem, context = error.problem or "syntax error", error.context or ""
    # An unclosed quote or bracket is noticed far from where it has to be fixed.
    unclosed = any(word in context for word in ("quoted", "flow", "simple key"))
    mark = (unclosed and "escape" not in problem and error.context_mark) or error.problem_mark
    lines = text.split("\n")
    index = min(mark.line if mark else 0, len(lines) - 1)
    indent = lines[index][: len(lines[index]) - len(lines[index].lstrip())]
    if "\t" in indent:
        problem, fix = "this line is indented with a tab", "Indent with spaces"
    elif indent.strip(" "):
        problem, fix = "this line is indented with a non-breaking space", "Use plain spaces"
    elif text.lstrip().startswith("```"):
        index, problem, fix = 0, "the file starts with a Markdown fence", "Delete the ``` lines"
    elif odd := [at for at in range(max(index - 1, 0), index + 1) if ":\xa0" in lines[at]]:
        index, problem, fix = odd[0], "a non-breaking space follows the colon", "Use a plain space"
    elif lines[index].startswith(("<<<<<<<", "=======", ">>>>>>>")):
        problem, fix = "this is a merge conflict marker", "Resolve the conflict"
    elif "nesting" in problem:  # libyaml may look that far ahead before we see any of it
        fix = "Keep within limits.yaml_nesting"
    elif "escape" in problem or "hex" in problem:
        fix = "Use single quotes around text with backslashes"
    elif "simple key" in context:
        fix = 'Write the line as "key: value", or indent it if it continues a text'
    elif unclosed:
        fix = f"Close the quote or bracket that opens here. {_QUOTE_IT}"
    else:
        fix = f"Check the indentation. {_QUOTE_IT}"
    return rejected(Place(file, index + 1), f"invalid YAML: {problem}. {fix}.")


class _Anchor(Struct, frozen=True):
    node: Node
    nodes: int
    characters: int
    height: int


class _Builder:
    """Builds from parser events, so it can stop at a limit before any harm is done."""

    def __init__(self, file: str, events: Iterator[yaml.Event], limits: Limits) -> None:
        self._file, self._events, self._limits = file, events, limits
        self._anchors: dict[str, _Anchor] = {}
        self._nodes = self._characters = self._deepest = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 1)) is not None:
                yield node

    def _node(self, event: yaml.NodeEvent, depth: int) -> Node:
        place = Place(self._file, event.start_mark.line + 1 if event.start_mark else 1)
        if isinstance(event, yaml.AliasEvent):
            anchor = self._anchors.get(event.anchor or "")
            if anchor is None:
                raise rejected(
                    place,
                    f'the alias "*{event.anchor}" has no finished anchor before it. '
                    "Define the anchor first, or put quotes around a text that starts with *.",
                )
            self._spend(place, anchor.nodes, anchor.characters, depth + anchor.height)
            return anchor.node
        nodes, characters, deepest = self._nodes, self._characters, self._deepest
        self._deepest = depth
        node = self._written(event, place, depth)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                node, self._nodes - nodes, self._characters - characters, self._deepest - depth
            )
        self._deepest = max(deepest, self._deepest)
        return node

    def _written(self, event: yaml.NodeEvent, place: Place, depth: int) -> Node:
        tag = getattr(event, "tag", None)
        if tag and not re.fullmatch(r"tag:yaml.org,2002:(str|int|float|bool|map|seq)", tag):
            raise rejected(
                place, f'the tag "{tag}" is not supported. Quote a text that starts with "!".'
            )
        if isinstance(event, yaml.ScalarEvent):
            self._spend(place, 1, len(event.value), depth)
            plain = not event.style and tag != "tag:yaml.org,2002:str"
            return None if plain and event.value in _NULLS else Text(event.value, place, plain)
        self._spend(place, 1, 0, depth)
        children = self._children(depth + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            return Items(place, children)
        return _mapping(place, children)

    def _children(self, depth: int) -> Iterator[Node]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield self._node(event, depth)

    def _spend(self, place: Place, nodes: int, characters: int, depth: int) -> None:
        limits = self._limits
        self._nodes += nodes
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > limits.yaml_nesting:
            excess = f"is nested more than {limits.yaml_nesting} deep (limits.yaml_nesting)"
        elif self._nodes > limits.yaml_nodes:
            excess = f"has more than {limits.yaml_nodes:,} nodes (limits.yaml_nodes)"
        elif self._characters > limits.file_bytes * _TEXT_GROWTH:
            excess = f"is more than {_TEXT_GROWTH} times limits.file_bytes"
        else:
            return
        raise rejected(place, f"with its aliases expanded, the file {excess}. Simplify it.")


def _mapping(place: Place, children: Iterator[Node]) -> Map:
    own, inherited = Map(place), Map(place)
    for key in children:
        value = next(children)
        if not isinstance(key, Text):
            raise rejected(
                place, 'a key must be text. Put quotes around a value that starts with "{{".'
            )
        if key == "<<" and key.plain:
            for source in value if isinstance(value, Items) else [value]:
                if not isinstance(source, Map):
                    raise rejected(key.place, '"<<" takes a block of keys, or a list of them.')
                for name in source:
                    if name not in inherited:
                        inherited.take(source, name)
        elif key in own:
            raise rejected(
                key.place, f'the key "{key}" is already set at {own.places[key]}. Keep one of them.'
            )
        elif key[:1].isspace() and key.plain:
            raise rejected(
                key.place, "this line is indented with a non-breaking space. Use plain spaces."
            )
        else:
            own.put(str(key), value, key.place)
    return inherited.overlaid(own) if inherited else own
