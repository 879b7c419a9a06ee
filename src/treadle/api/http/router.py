"""Finding a request's route. Paths are matched still encoded, so a variable may hold any text."""

import re
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import unquote

from treadle.api.http.routes import Refusal, Route

VARIABLE = re.compile(r"\{([\w.]+)(:path)?\}")  # a dot leads into a field of the request


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        # The more of a path is literal, the sooner it is tried.
        self._routes = sorted(routes, key=lambda route: -len(VARIABLE.sub("", route.path)))

    @cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], Route]]:
        return [(_pattern(route.path), route) for route in self._routes]

    def find(self, method: str, path: str) -> tuple[Route | None, dict[str, str]]:
        for pattern, route in self._patterns:
            is_probe = method == "HEAD" and route.method == "GET" and route.rule.role == "anyone"
            if (is_probe or route.method == method) and (found := pattern.fullmatch(path)):
                names = (name for name, _ in VARIABLE.findall(route.path))
                return route, dict(zip(names, found.groups(), strict=True))
        return None, {}

    def methods(self, path: str) -> list[str]:
        return sorted({route.method for each, route in self._patterns if each.fullmatch(path)})


def unquoted(variables: dict[str, str]) -> dict[str, str]:
    try:
        return {name: unquote(text, errors="strict") for name, text in variables.items()}
    except UnicodeDecodeError:
        raise Refusal(400, "The path is not percent-encoded UTF-8.") from None


def _pattern(path: str) -> re.Pattern[str]:
    source, end = "", 0
    for found in VARIABLE.finditer(path):
        source += re.escape(path[end : found.start()])
        source += f"({'.+' if found[2] else '[^/]+'})"
        end = found.end()
    return re.compile(source + re.escape(path[end:]) + "/?")
