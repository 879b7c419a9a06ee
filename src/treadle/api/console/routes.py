"""Serving the console's files. They hold no data, so they need no token."""

import hashlib
from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from treadle.api.access.rules import Rule
from treadle.api.http.routes import Route
from treadle.api.rpcs.calls import Call
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread

_FOLDER = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-cache",  # kept, but checked, so that an upgrade shows at once
}


def routes() -> list[Route]:
    rule = Rule("console", "anyone")
    return [
        Route("GET", "/", rule, _front, is_linkable=True),
        Route("GET", "/console", rule, _front, is_linkable=True),
        Route("GET", "/console/{file:path}", rule, _file),
    ]


async def _front(request: Request, call: Call) -> Response:
    if request.scope["raw_path"] == b"/console/":
        return await _file(request, call)
    # Relative, like every address in the console, so that a proxy may add a prefix.
    return RedirectResponse("console/")


async def _file(request: Request, call: Call) -> Response:
    name, files = request.path_params.get("file", "index.html"), await in_daemon_thread(_files)
    if name not in files:
        raise TreadleError(Code.NOT_FOUND, "The console has no such file. It is at /console/.")
    content, tag = files[name]
    headers = _HEADERS | {"etag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Each with its ETag. A request only picks among these, so no path of its reaches the disk."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    contents = {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
    return {
        name: (content, f'"{hashlib.sha256(content).hexdigest()[:16]}"')
        for name, content in contents.items()
    }
