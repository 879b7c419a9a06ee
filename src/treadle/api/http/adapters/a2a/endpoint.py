"""A2A 1.0 over JSON-RPC."""

from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp

from treadle.api.access.agents import agent_for
from treadle.api.http.adapters import wire
from treadle.api.http.adapters.a2a import requests
from treadle.api.http.adapters.a2a.methods import Methods, Results, no_push
from treadle.api.http.adapters.a2a.tasks import task_of
from treadle.api.http.adapters.jsonrpc import error_reply
from treadle.api.http.adapters.turns import pulse_seconds
from treadle.api.http.decoding import by_size, decoded
from treadle.api.rpcs.calls import Call
from treadle.api.surface import Surface
from treadle.core.errors import TreadleError, invalid
from treadle.core.text import shorten

_CODES = {
    "task_not_found": -32001,
    "task_not_cancelable": -32002,
    "push_notification_not_supported": -32003,
    "unsupported_operation": -32004,
    "content_type_not_supported": -32005,
    "version_not_supported": -32009,
}
_METHODS = "SendMessage, SendStreamingMessage, GetTask, ListTasks, CancelTask or SubscribeToTask"


async def serve(surface: Surface, request: Request, call: Call) -> ASGIApp:
    # A stopped agent's tasks can still be read and cancelled.
    named = await agent_for(surface.engine, call, request.path_params["agent"])
    methods = Methods(surface, call, surface.engine.registry.find(named).id)
    body = await request.body()
    given = await by_size(len(body), lambda: requests.without_nulls(decoded(body)))
    try:
        envelope = wire.shaped(given, requests.Envelope)
    except TreadleError as error:
        message = f"Send one JSON-RPC 2.0 request. {error.message}"
        raise invalid(message, "invalid_request") from None
    try:
        return await _Exchange(methods, envelope).response()
    except Exception as error:
        return wire.as_json(error_reply(error, call, envelope.id, _CODES)[1])


class _Exchange:
    def __init__(self, methods: Methods, envelope: requests.Envelope) -> None:
        self._methods, self._envelope = methods, envelope

    async def response(self) -> ASGIApp:
        methods, method, params = self._methods, self._envelope.method, self._envelope.params
        version = str(methods.call.metadata.get("a2a-version") or "1.0")
        if version.split(".")[0] != "1" or method.startswith(("message/", "tasks/")):
            message = f"This server speaks A2A 1.0. Call {_METHODS}."
            raise invalid(message, "version_not_supported")
        match method:
            case "SendMessage" | "SendStreamingMessage":
                return await self._send(wire.shaped(params, requests.Send))
            case "GetTask":
                one = wire.shaped(params, requests.OneTask)
                return self._now(task_of(await methods.find(one.id), one.history_length))
            case "ListTasks":
                return self._now(await methods.page(wire.shaped(params, requests.ManyTasks)))
            case "CancelTask":
                return self._now(await methods.cancel(wire.shaped(params, requests.OneTask).id))
            case "SubscribeToTask":
                turn = await methods.find_open(wire.shaped(params, requests.OneTask).id)
                return self._later(methods.updates(turn, None, to_the_end=True), as_events=True)
            case "GetExtendedAgentCard":
                raise invalid("The agent's card is its only one.", "unsupported_operation")
        if "PushNotificationConfig" in method:
            raise no_push()
        message = f'There is no method "{shorten(method, 100)}". Call {_METHODS}.'
        raise invalid(message, "method_not_found")

    async def _send(self, request: requests.Send) -> ASGIApp:
        methods, wishes = self._methods, request.configuration or requests.Configuration()
        turn = await methods.begin(request)
        if self._envelope.method == "SendStreamingMessage":
            return self._later(methods.updates(turn, wishes.history_length), as_events=True)
        if wishes.return_immediately:
            return self._now({"task": task_of(turn, wishes.history_length)})
        return self._later(methods.outcome(turn, wishes.history_length), as_events=False)

    def _reply(self, result: object) -> dict[str, object]:
        return {"jsonrpc": "2.0", "id": self._envelope.id, "result": result}

    def _now(self, result: object) -> ASGIApp:
        return wire.as_json(self._reply(result), headers=wire.warnings_of(self._methods.call))

    def _later(self, results: Results, *, as_events: bool) -> ASGIApp:
        encode = wire.event if as_events else msgspec.json.encode

        async def pieces() -> wire.Pieces:
            try:
                async with aclosing(results):
                    async for result in results:
                        yield encode(self._reply(result)) if result else b""
            except Exception as error:
                yield encode(error_reply(error, self._methods.call, self._envelope.id, _CODES)[1])

        respond = wire.event_stream if as_events else wire.slow_json
        surface, call = self._methods.surface, self._methods.call
        return respond(pieces(), pulse_seconds(surface), wire.warnings_of(call))
