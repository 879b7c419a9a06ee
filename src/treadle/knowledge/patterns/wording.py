"""How a pattern reads to the model. Whatever keys it has are shown, the most useful first."""

from collections.abc import Callable
from textwrap import indent

from treadle.core.text import shorten
from treadle.spec.pattern_files import Pattern, text_in
from treadle.spec.tree import Items, Map, Node, Text

_FIRST = (
    *("description", "rule", "template", "example", "parameters", "templates"),
    *("best_practices", "common_errors", "syntax", "examples"),
)
_FOR_CHOOSING = ("name", "title", "priority", "intents", "tags", "category", "difficulty")


def line_of(pattern: Pattern) -> str:
    return shorten(pattern.text("description") or pattern.text("title"), 200)


def sections_of(pattern: Pattern) -> dict[str, str]:
    """Each template is a section of its own."""
    keys, sections = pattern.keys, dict[str, str]()
    for key in dict.fromkeys((*_FIRST, *keys)):
        node = keys.get(key)
        if key == "templates" and isinstance(node, Map):
            sections |= {f"template {name}": _template(each) for name, each in node.items()}
        elif key not in _FOR_CHOOSING:
            sections[key] = _plain(node)
    return {name: text for name, text in sections.items() if text}


def shown(pattern: Pattern, limit: int, size_of: Callable[[str], int]) -> str:
    """As many whole sections as fit, and the names of the others. Empty if those do not fit."""
    sections, parts, left = sections_of(pattern), [], []
    title = f"# {pattern.text('title') or pattern.name}"
    room = limit - size_of(f"{title}\n\n{_pointer(pattern, list(sections))}")
    if room < 0:
        return ""
    for name, text in sections.items():
        part = f"\n\n## {name}\n{text}"
        if (size := size_of(part)) <= room:
            room -= size
            parts.append(part)
        else:
            left.append(name)
    return "".join([title, *parts, f"\n\n{_pointer(pattern, left)}" if left else ""])


def _pointer(pattern: Pattern, sections: list[str]) -> str:
    return f'[load_pattern has more sections of "{pattern.name}": {", ".join(sections)}]'


def _template(node: Node) -> str:
    """Its text stays as it is, with no indent, so that it can be copied."""
    if not isinstance(node, Map):
        return _plain(node)
    return f"{_plain(node.without('content', 'sql'))}\n{text_in(node, 'content', 'sql')}".strip()


def _plain(node: Node) -> str:
    match node:
        case Text():
            return str(node).strip()
        case Items():
            return "\n".join(f"- {indent(_plain(item), '  ').lstrip()}" for item in node if item)
        case Map():
            return "\n".join(_pair(key, value) for key, value in node.items() if value)
    return ""


def _pair(key: str, value: Node) -> str:
    text = _plain(value)
    is_inline = isinstance(value, Text) and "\n" not in text
    return f"{key}: {text}" if is_inline else f"{key}:\n{indent(text, '  ')}"
