"""OpenAI's Chat Completions. The model is the agent."""

from starlette.requests import Request
from starlette.responses import Response

from treadle.api.http.adapters.openai.completions import Completions
from treadle.api.http.adapters.openai.replies import refuse
from treadle.api.http.adapters.turns import AgentSlot, agent_named, route, usable_agents
from treadle.api.http.adapters.wire import as_json
from treadle.api.http.routes import Route
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface


def routes(surface: Surface) -> list[Route]:
    async def retrieve(request: Request, call: Call) -> Response:
        return as_json(_model(await agent_named(surface, call, request.path_params["model"])))

    return [
        route(surface, "POST", "/v1/chat/completions", Completions(surface).create, refuse),
        route(surface, "GET", "/v1/models/{model}", retrieve, refuse),
    ]


def model_list(surface: Surface, call: Call) -> dict[str, object]:
    """OpenAI's keys of GET /v1/models, which share that path with Loom's."""
    return {"object": "list", "data": list(map(_model, usable_agents(surface, call)))}


def _model(agent: AgentSlot) -> dict[str, object]:
    created = int(agent.record.created_at) if agent.record else 0
    return {"id": agent.name, "object": "model", "created": created, "owned_by": "treadle"}
