"""What the adapters have in common: finding an agent, and beginning and following its turn."""

from collections.abc import AsyncGenerator, Awaitable, Callable

from google.protobuf.empty_pb2 import Empty
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from treadle.api.access.agents import agent_for
from treadle.api.access.rules import Rule
from treadle.api.http.routes import Route
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface
from treadle.core.entries import Asked
from treadle.core.text import shorten
from treadle.registry.slots import Slot
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.turn import Event, Turn

AgentSlot = Slot[Deployment]
_FOLLOWING = Rule("Following a turn", "caller")


def route(
    surface: Surface,
    method: str,
    path: str,
    handle: Callable[[Request, Call], Awaitable[ASGIApp]],
    refuse: Callable[[Exception, Call], Response],
) -> Route:
    """For any caller, and audited as an RPC is: when it is denied, or made for another user."""
    rule, audit = Rule(f"{method} {path}", "caller"), surface.gate.audit

    async def audited(request: Request, call: Call) -> ASGIApp:
        async with audit.watching(call, rule, Empty()):
            return await handle(request, call)

    return Route(method, path, rule, audited, refuse)


def usable_agents(surface: Surface, call: Call) -> list[AgentSlot]:
    slots = surface.engine.registry.listed()
    return [slot for slot in slots if slot.status == "running" and call.caller.may_use(slot.name)]


async def agent_named(surface: Surface, call: Call, reference: str) -> AgentSlot:
    """One that runs, and that the caller may use. With no name, the default."""
    registry = surface.engine.registry
    agent_id, _ = await registry.ready(await agent_for(surface.engine, call, reference))
    return registry.find(agent_id)


def description_of(agent: AgentSlot) -> str:
    described = agent.live.definition.shown.description if agent.live else ""
    return described or f"The agent {agent.name}."


def pulse_seconds(surface: Surface) -> float:
    """Half of the longest silence, as a silence is noticed only at the next event."""
    return surface.engine.spec.server.heartbeat_seconds / 2


async def follow(surface: Surface, call: Call, turn: Turn) -> AsyncGenerator[Event, None]:
    """Raises TreadleError as soon as the caller has lost access."""
    async for event in turn.watch(pulse_seconds(surface)):
        await surface.gate.confirm(call, _FOLLOWING)
        yield event


def waiting_note(asked: Asked) -> str:
    if asked.about == "question":
        return f"Waiting for an answer to {asked.id}: {shorten(asked.question, 500)}"
    what = "approve" if asked.about == "approval" else "settle the outcome of"
    return f"Waiting for a person to {what} {shorten(asked.tool, 200)} ({asked.id})."
