"""Changing a YAML text's data while touching as few of its lines as possible."""

import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

_Edit = tuple[int, int, str]  # start, end, replacement


class CannotPatch(Exception):
    pass


def load(text: str) -> dict[str, Any]:
    """Every scalar stays text, and nothing is expanded."""
    try:
        data = yaml.load(text, yaml.BaseLoader) or {}
    except yaml.YAMLError:
        raise CannotPatch from None
    if not isinstance(data, dict):
        raise CannotPatch
    return data


def patched(text: str, wanted: dict[str, Any]) -> str:
    """`wanted` is what `load` gave, with changes. Raises CannotPatch."""
    newline = "\r\n" if "\r\n" in text else "\n"
    text += newline if text and not text.endswith("\n") else ""
    if not (old := load(text)):
        edits = [(len(text), len(text), _lines(wanted, 0))]
    elif _is_block(root := yaml.compose(text, yaml.BaseLoader)):
        edits = list(_edits(text, root, old, wanted))
    else:
        raise CannotPatch
    # From the end, so that positions hold. Of two at one position, the first ends up first.
    for start, end, lines in sorted(edits, key=lambda edit: edit[0])[::-1]:
        text = text[:start] + lines.replace("\n", newline) + text[end:]
    if load(text) != load(_lines(wanted, 0)):  # an anchor, say, carried the change elsewhere
        raise CannotPatch
    return text


def appended(text: str, block: str, key: str, item: dict[str, Any]) -> str:
    """With one more item in the list at block.key, which need not exist. Raises CannotPatch."""
    newline = "\r\n" if "\r\n" in text else "\n"
    text, wanted = text + newline * (not text.endswith("\n")), load(text)
    parent = _child(yaml.compose(text, yaml.BaseLoader), block)
    if not _is_block(parent):
        raise CannotPatch
    items, lines = _child(parent, key), list_text(item)
    if items is None:
        last, margin = parent, parent.value[0][0].start_mark.column
        lines = f"{key}:\n{textwrap.indent(lines, '  ')}"
    elif isinstance(items, yaml.SequenceNode) and not items.flow_style:
        first = items.value[0].start_mark
        last, margin = (
            items,
            text.find("-", first.index - first.column) - first.index + first.column,
        )
    else:
        raise CannotPatch
    end = _line_end(text, _end(last))
    text = text[:end] + textwrap.indent(lines, " " * margin).replace("\n", newline) + text[end:]
    wanted[block][key] = [*wanted[block].get(key, ()), *yaml.load(list_text(item), yaml.BaseLoader)]
    if load(text) != wanted:
        raise CannotPatch
    return text


def list_text(item: dict[str, Any]) -> str:
    """A list of this one item, with a line for each key."""
    return yaml.dump([item], Dumper=_TextDumper, sort_keys=False, allow_unicode=True, width=2**30)


def _child(block: Any, key: str) -> Any:
    pairs = block.value if _is_block(block) else ()
    return next((value for name, value in pairs if name.value == key), None)


def _edits(text: str, block: Any, old: dict[str, Any], new: dict[str, Any]) -> Iterator[_Edit]:
    indent, end = block.value[0][0].start_mark.column, 0
    for key, value in block.value:
        name, start = key.value, key.start_mark.index - key.start_mark.column
        end = _line_end(text, max(_end(value), key.end_mark.index))
        if name not in new:
            yield start, end, ""
        elif new[name] == old[name]:
            continue
        elif _is_block(value) and isinstance(new[name], dict) and new[name]:
            yield from _edits(text, value, old[name], new[name])
        else:
            rest = text[max(_end(value), key.end_mark.index) : end].rstrip()
            first, _, others = _lines({name: new[name]}, indent).partition("\n")
            yield start, end, f"{first}{rest if rest.lstrip().startswith('#') else ''}\n{others}"
    if added := {name: value for name, value in new.items() if name not in old}:
        yield end, end, _lines(added, indent)


def _is_block(node: Any) -> bool:
    return isinstance(node, yaml.MappingNode) and not node.flow_style


def _end(node: Any, depth: int = 0) -> int:
    """A block's own end mark lies past the comments that follow it."""
    if depth > 100:
        raise CannotPatch
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        return int(node.end_mark.index)
    return _end(node.value[-1][1] if _is_block(node) else node.value[-1], depth + 1)


def _line_end(text: str, index: int) -> int:
    return index if text[index - 1] == "\n" else text.index("\n", index) + 1


class _TextDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Always on one line."""
        style = None if data.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


class _Dumper(_TextDumper):
    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_TextDumper.add_representer(str, _TextDumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def _lines(data: dict[str, Any], indent: int) -> str:
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return "".join(f"{' ' * indent}{line}\n" for line in text.split("\n")[:-1])
