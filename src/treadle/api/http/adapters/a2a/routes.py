"""A2A."""

from treadle.api.http.routes import Route
from treadle.api.surface import Surface


def routes(surface: Surface) -> list[Route]:
    return []
