"""Keeping web pages from driving the server, and CORS for those that may."""

import re
from collections.abc import Mapping

from starlette.responses import Response

from treadle.api.surface import Surface
from treadle.core.errors import Code, StartupError, TreadleError

_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[^:\[\]]+)(:[0-9]*)?")
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
Headers = Mapping[str, str]


class BrowserGuard:
    def __init__(self, surface: Surface) -> None:
        """Raises StartupError."""
        self._gate, self._spec = surface.gate, surface.engine.spec.server
        self._cors, self._origins = self._spec.cors, self._spec.cors.origins
        named = (*_LOOPBACK, self._spec.host, *self._spec.allowed_hosts)
        self._hosts = {name.lower().strip("[]") for name in named}
        if "*" in self._origins and self._needs_no_token:
            raise StartupError(
                'server.cors allows every origin ("*"), so any web page could use this server, '
                "which needs no token. Name your pages in server.cors.allowed_origins, or make a "
                "key with `treadle keys create`."
            )

    def check(self, headers: Headers, own_address: str, *, is_linkable: bool) -> None:
        """Raises TreadleError."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self._spec.is_loopback or self._spec.allowed_hosts or self._needs_no_token:
            # A page can point a name of its own at this server, but not an address.
            name = found[1].strip("[]") if (found := _HOST.fullmatch(host)) else ""
            if name not in self._hosts and name != own_address.removeprefix("::ffff:"):
                raise _refused("The Host header is not this server's. See server.allowed_hosts.")
        is_followed_link = origin is None and headers.get("sec-fetch-dest") == "document"
        if self._allows(origin) or (is_linkable and is_followed_link):
            return
        is_own = origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
        if not is_own or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise _refused("Another site's page may not call. See server.cors.allowed_origins.")

    def preflight(self, method: str, headers: Headers) -> Response | None:
        """A browser sends it without the token. The answer is the same for every path."""
        is_asking = method == "OPTIONS" and "access-control-request-method" in headers
        if not (is_asking and self._allows(headers.get("origin"))):
            return None
        allowed = ", ".join(self._cors.allowed_headers)
        if "*" in self._cors.allowed_headers:  # which to a browser leaves Authorization out
            asked = headers.get("access-control-request-headers", "")
            allowed = ", ".join(re.findall(r"[A-Za-z0-9_.-]+", asked))
        answer = {
            "access-control-allow-methods": ", ".join(self._cors.allowed_methods),
            "access-control-allow-headers": allowed,
            "access-control-max-age": str(self._cors.max_age),
        }
        return Response(status_code=204, headers=answer)

    def reply_headers(self, headers: Headers) -> list[tuple[str, str]]:
        if not self._allows(origin := headers.get("origin")):
            return []
        added = [
            ("access-control-allow-origin", "*" if "*" in self._origins else str(origin)),
            ("access-control-expose-headers", ", ".join(self._cors.exposed_headers)),
            ("vary", "origin"),
        ]
        if self._cors.allow_credentials:
            added.append(("access-control-allow-credentials", "true"))
        return added

    @property
    def _needs_no_token(self) -> bool:
        return self._gate.is_open or self._spec.auth.mode == "optional"

    def _allows(self, origin: str | None) -> bool:
        return origin not in (None, "null") and ("*" in self._origins or origin in self._origins)


def _refused(message: str) -> TreadleError:
    return TreadleError(Code.PERMISSION_DENIED, message)
