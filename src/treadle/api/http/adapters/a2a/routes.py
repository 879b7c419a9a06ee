"""A2A: each agent's endpoint, and its card."""

from functools import partial
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from treadle.api.http.adapters.a2a.endpoint import serve
from treadle.api.http.adapters.jsonrpc import refuse
from treadle.api.http.adapters.turns import agent_named, description_of, route
from treadle.api.http.adapters.wire import as_json
from treadle.api.http.routes import Route
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface
from treadle.core.errors import Code, TreadleError

_CARD = "/.well-known/agent-card.json"
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def routes(surface: Surface) -> list[Route]:
    card = partial(_card, surface)
    return [
        route(surface, "POST", "/a2a/{agent}", partial(serve, surface), refuse),
        route(surface, "GET", "/a2a/{agent}" + _CARD, card, refuse),
        route(surface, "GET", _CARD, card, refuse),
    ]


async def _card(surface: Surface, request: Request, call: Call) -> Response:
    try:
        agent = await agent_named(surface, call, request.path_params.get("agent", ""))
    except TreadleError as error:
        if error.code is not Code.INVALID_ARGUMENT:
            raise
        message = f"No agent is the default. Each one's card is at /a2a/AGENT{_CARD}."
        raise TreadleError(Code.NOT_FOUND, message) from None
    segment = agent.name if agent.name.strip(".") else agent.id  # clients resolve "." and ".."
    is_behind_tls = request.headers.get("x-forwarded-proto", "").lower().startswith("https")
    scheme = "https" if is_behind_tls else request.url.scheme  # never the other way round
    url = f"{scheme}://{request.url.netloc}/a2a/{quote(segment, safe='')}"
    about = {"name": agent.name, "description": description_of(agent)}
    card: dict[str, object] = {
        **about,
        "version": agent.record.revision[:12] if agent.record else "",
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {"streaming": True, "pushNotifications": False},
        "defaultInputModes": ["text/plain", "application/json", *_IMAGES],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": agent.name, **about, "tags": ["chat"]}],
    }
    if not surface.gate.is_open:
        card["securitySchemes"] = {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}}
        card["securityRequirements"] = [{"schemes": {"bearer": {"list": []}}}]
    return as_json(card)
