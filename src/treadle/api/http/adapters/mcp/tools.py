"""Each agent as an MCP tool."""

import re
from typing import Any
from weakref import WeakValueDictionary

from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from msgspec import Struct

from treadle.api.http.adapters import turns
from treadle.api.http.adapters.wire import failure, shaped
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.questions import checked, traceparent_of
from treadle.api.rpcs.weave import owned_by_call
from treadle.api.surface import Surface
from treadle.core.entries import Asked, Entry, Question, Queued, Reply
from treadle.core.model import Waiting
from treadle.core.records import digest_of
from treadle.core.text import shorten
from treadle.runtime.turn import Calling, Event, Heartbeat, Turn

Running = WeakValueDictionary[tuple[str, str, str], Turn]  # by running_name
_Context = ServerRequestContext[Any, Any]
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")  # stricter than MCP, as model providers are
_HASHED = re.compile(r".*_[0-9a-f]{12}")
_INPUT = {
    "type": "object",
    "properties": {
        "message": {"type": "string", "description": "What to ask or tell the agent."},
        "session_id": {
            "type": "string",
            "description": "From an earlier result, to go on with that conversation.",
        },
    },
    "required": ["message"],
    "additionalProperties": False,
}
_OUTPUT = {
    "type": "object",
    "properties": {"answer": {"type": "string"}, "session_id": {"type": "string"}},
    "required": ["answer", "session_id"],
}


class _Arguments(Struct, forbid_unknown_fields=True):
    message: str
    session_id: str | None = None


def tool_name(agent: str) -> str:
    """It depends on no other agent. A name that looks hashed is hashed, so that none collide."""
    clean = _NOT_IN_A_NAME.sub("_", agent)
    if clean == agent and len(agent) <= 64 and not _HASHED.fullmatch(agent):
        return agent
    return f"{clean[:51]}_{digest_of(agent.encode())[:12]}"


def running_name(call: Call, request_id: object) -> tuple[str, str, str] | None:
    """Before 2026-07-28 a client cancels a call by its id, in another request."""
    client = str(call.metadata.get("mcp-session-id", ""))
    return (call.owner, client, repr(request_id)) if client else None


class AgentTools(Struct, frozen=True):
    surface: Surface
    call: Call
    running: Running

    async def list_tools(
        self, context: _Context, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=tool_name(agent.name),
                title=agent.name,
                description=turns.description_of(agent),
                input_schema=_INPUT,
                output_schema=_OUTPUT,
            )
            for agent in turns.usable_agents(self.surface, self.call)
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        self, context: _Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        call, slots = self.call, self.surface.engine.registry.listed()
        agents = {tool_name(slot.name): slot for slot in slots if call.caller.may_use(slot.name)}
        if params.name not in agents:
            message = f'There is no tool "{shorten(params.name, 128)}". tools/list names them.'
            raise MCPError(types.INVALID_PARAMS, message)
        try:
            arguments = shaped(params.arguments or {}, _Arguments)
            turn = await self._run(context, agents[params.name].id, arguments)
        except Exception as error:
            text = types.TextContent(type="text", text=failure(error, call)[1])
            meta = {"treadle/error": call.facts}
            return types.CallToolResult(content=[text], is_error=True, _meta=meta)
        answer, reply = turn.progress.answer, turn.progress.last_reply
        texts = [answer, *(["[The answer was cut short.]"] * bool(reply and reply.stop != "end"))]
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=text) for text in texts],
            structured_content={"answer": answer, "session_id": turn.session.id},
        )

    async def _run(self, context: _Context, agent_id: str, arguments: _Arguments) -> Turn:
        call = self.call
        turn = await self.surface.engine.runtime.submit(
            call.owner,
            call.session(arguments.session_id).id if arguments.session_id else "",
            (await turns.agent_named(self.surface, call, agent_id)).id,
            checked(Question(arguments.message, traceparent=traceparent_of(call)), "message"),
            watched=True,
        )
        with owned_by_call(turn):
            if name := running_name(call, context.request_id):
                self.running[name] = turn
            await turn.require_stored()
            call.facts["session_id"] = turn.session.id
            steps, latest = 0, "Working"
            async for event in turns.follow(self.surface, call, turn):
                if note := latest if isinstance(event, Heartbeat) else _note(event):
                    steps, latest = steps + 1, note
                    await context.session.report_progress(steps, message=note)
        turn.raise_if_failed()
        return turn


def _note(event: Event) -> str:
    match event:
        case Calling():
            return "Asking the model"
        case Waiting():
            return event.reason
        case Entry(body=Queued()):
            return "Waiting for the session's earlier turns"
        case Entry(body=Reply(calls=calls)) if calls:
            return shorten(f"Calling {', '.join(call.name for call in calls)}", 200)
        case Entry(body=Asked() as asked):
            return turns.waiting_note(asked)
    return ""
