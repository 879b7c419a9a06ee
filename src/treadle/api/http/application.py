"""What every request goes through, in order."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.api.access.rules import Rule
from treadle.api.http.browsers import BrowserGuard
from treadle.api.http.exchange import Exchange
from treadle.api.http.router import Router, unquoted
from treadle.api.http.routes import Refusal, Route, as_status
from treadle.api.http.table import all_routes
from treadle.api.surface import Surface
from treadle.core.errors import Code, TreadleError
from treadle.core.logs import log_bug

_UNKNOWN = Rule("unknown route", "caller")


class Application:
    def __init__(self, surface: Surface) -> None:
        self._gate, self._limits = surface.gate, surface.engine.spec.limits
        self._guard, self._router = BrowserGuard(surface), Router(all_routes(surface))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Exchange(scope, receive, send, self._limits)
        route, scope["path_params"] = self._router.find(scope["method"], scope["raw_path"].decode())
        try:
            respond = await self._response(scope, call, route)
            await respond(scope, call.receive, call.send)
        except Exception as raised:
            error = raised
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not call.has_started:
                refusal = (route.refuse if route else as_status)(error, call)
                if isinstance(error, Refusal):
                    refusal.status_code = error.status
                await refusal(scope, call.receive, call.send)
            elif not isinstance(error, TreadleError):  # either way, the connection is cut
                log_bug("response failed", error)

    async def _response(self, scope: Scope, call: Exchange, route: Route | None) -> ASGIApp:
        # Before the gate, or a foreign page could fill the audit log.
        own_address = (scope["server"] or ("-",))[0]
        self._guard.check(call.headers, own_address, is_linkable=bool(route and route.is_linkable))
        call.reply_headers += self._guard.reply_headers(call.headers)
        if preflight := self._guard.preflight(scope["method"], call.headers):
            return preflight
        await self._gate.admit(call, route.rule if route else _UNKNOWN)
        if route is None:
            if allowed := ", ".join(self._router.methods(scope["raw_path"].decode())):
                call.reply_headers.append(("allow", allowed))
                raise Refusal(405, f"This path takes {allowed}.", Code.NOT_FOUND)
            raise TreadleError(Code.NOT_FOUND, "There is no such route. /openapi.json lists them.")
        call.check_length()
        scope["path_params"] = unquoted(scope["path_params"])
        return await route.handle(Request(scope, call.receive), call)
