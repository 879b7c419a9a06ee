"""Hiding credentials that were written into a file, and not left to a variable."""

import re
from collections.abc import Iterator

import yaml

MASK = "<hidden secret>"
_SECRET = {"token", "password", "api_key", "headers", "env", "args"}
_ADDRESS = {"dsn", "url", "base_url", "endpoint"}  # secret with a user, a query or a setting
_ONLY_A_VARIABLE = re.compile(r"(\w+ )?\$\{\w+\}")  # as in "Bearer ${TOKEN}"


def masked(text: str) -> str:
    """Blocks. Of YAML that has been accepted before. All else stays as it was written."""
    seen: set[tuple[int, str]] = set()  # an alias is the same node again

    def secrets(node: yaml.Node, under: str) -> Iterator[tuple[int, int]]:
        if (id(node), under) in seen:
            return
        seen.add((id(node), under))
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                yield from secrets(value, under if under in _SECRET else str(key.value))
        elif isinstance(node, yaml.SequenceNode):
            for item in node.value:
                yield from secrets(item, under)
        elif _is_secret(under, node.value):
            yield node.start_mark.index, node.end_mark.index

    documents = list(yaml.compose_all(text, yaml.BaseLoader))
    for start, end in sorted({span for each in documents for span in secrets(each, "")})[::-1]:
        ending = "\n" * text[start:end].endswith("\n")
        text = f"{text[:start]}{MASK}{ending}{text[end:]}"
    return text


def _is_secret(key: str, value: str) -> bool:
    if not value or _ONLY_A_VARIABLE.fullmatch(value):
        return False
    return key in _SECRET or (key in _ADDRESS and any(mark in value for mark in "@?="))
