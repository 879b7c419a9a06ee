"""OpenAI's Chat Completions."""

from treadle.api.http.routes import Route
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface


def routes(surface: Surface) -> list[Route]:
    return []


def model_list(surface: Surface, call: Call) -> dict[str, object]:
    """OpenAI's keys of GET /v1/models, which share that path with Loom's."""
    return {}
