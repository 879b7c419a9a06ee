"""One HTTP exchange, guarded and bounded in time and size.

For a service whose URL an operator gave (it may be private, and redirects stay on it):

    guard = Guard.for_service(base_url, host.ports)  # connects to nothing; raises ValueError
    response = await fetch(guard, "POST", url, headers=headers, body=b"{}", seconds=30)
    response.status, response.body, response.is_cut, await response.text()

Calls share no connection or cookie, and nothing comes from proxy variables or .netrc.
"""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from msgspec import Struct
from yarl import URL

from treadle.core.text import well_formed
from treadle.core.tool import OutcomeUnknown, ToolError, ToolFault
from treadle.tools.network.addresses import Address, authority, parse_host
from treadle.tools.network.bodies import as_text
from treadle.tools.network.guard import Guard, parse_url

MAX_BYTES = 4 * 1024 * 1024
_MAX_REDIRECTS = 5
_MAX_HEADER_BYTES = 32 * 1024
_REDIRECTS = (301, 302, 303, 307, 308)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_FRAMING = ("accept-encoding", "connection", "content-length", "transfer-encoding", "upgrade")
_HARMLESS = ("accept", "accept-language", "user-agent")  # any other header may be a credential
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Response(Struct, frozen=True):
    url: URL  # after redirects
    status: int
    reason: str
    headers: Mapping[str, str]  # by lower-case name
    body: bytes  # decompressed
    is_cut: bool  # there was more than `max_bytes`

    async def text(self) -> str:
        """The body in its own character set, or a short description if it is binary."""
        kind = self.headers.get("content-type", "")
        return await asyncio.to_thread(as_text, self.body, kind, self.is_cut)


@dataclass(frozen=True)
class _Request:
    method: str
    url: URL
    headers: dict[str, str]
    body: bytes | None


async def fetch(
    guard: Guard,
    method: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    seconds: float = 30,
    max_bytes: int = MAX_BYTES,
    read_only: bool = False,
) -> Response:
    """The response, whatever its status. `seconds` covers DNS, redirects and the body.

    Raises ToolError for a bad or refused request, ToolFault if nothing took effect, and
    OutcomeUnknown if something may have. `read_only` says that even a POST changes nothing.
    Errors name a host and port, never a path, a query or a header's value.
    """
    try:
        request = _Request(method.upper(), parse_url(url), _checked(headers or {}), body)
    except ValueError as error:
        raise ToolError(f"invalid_url: {error}.") from None
    if request.url.user is not None and "authorization" in request.headers:
        raise ToolError("invalid_url: give credentials in the URL or in a header, not in both.")
    exchange = _Exchange(guard, max_bytes)
    try:
        async with asyncio.timeout(seconds):
            return await exchange.follow(request)
    except TimeoutError:
        failure: ToolError = ToolFault(f"timeout: {exchange.target} took more than {seconds:g} s.")
    except ToolError as error:
        failure = error
    said = f"{failure}{' A redirect led there.' if exchange.was_redirected else ''}"
    if exchange.has_connected and not read_only and request.method not in _SAFE_METHODS:
        raise OutcomeUnknown(f"{said} The {request.method} was sent, and may have taken effect.")
    raise type(failure)(said)


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    kept = {"user-agent": "treadle"}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or _CONTROL.search(value):
            raise ToolError(f"invalid_header: {name[:60]!a} holds a character that HTTP forbids.")
        if name.lower() == "host":  # it would reach another site behind an allowed address
            raise ToolError("invalid_header: Host comes from the URL. Leave it out.")
        if name.lower() not in _FRAMING:
            kept[name.lower()] = well_formed(value)
    return kept


class _Exchange:
    """A request and its redirects, with how far they got."""

    def __init__(self, guard: Guard, max_bytes: int) -> None:
        self._guard, self._max_bytes = guard, max_bytes
        self.target = ""
        self.has_connected = self.was_redirected = False

    async def follow(self, request: _Request) -> Response:
        for _ in range(_MAX_REDIRECTS + 1):
            host, port = parse_host(request.url.raw_host or ""), request.url.port or 0
            self.target = authority(host, port)
            addresses = await self._guard.check(host, port, request.url.path)
            try:
                response = await self._send(request, addresses)
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                raise self._fault(error) from None
            except ValueError:
                raise ToolError("invalid_url: HTTP cannot carry it as it is written.") from None
            if not _is_redirect(response.status, response.headers):
                return response
            request = _redirected(request, response)
            self.was_redirected = True
        raise ToolError(f"too_many_redirects: {self.target} went past {_MAX_REDIRECTS}.")

    async def _send(self, request: _Request, addresses: Sequence[Address]) -> Response:
        trace = aiohttp.TraceConfig()
        trace.on_connection_create_end.append(self._note_connection)
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(resolver=_Pinned(addresses), use_dns_cache=False),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                trust_env=False,
                trace_configs=[trace],
                middlewares=[self._only_once],
                max_field_size=_MAX_HEADER_BYTES,
            ) as session,
            session.request(
                request.method,
                request.url,
                headers=request.headers,
                data=request.body,
                allow_redirects=False,
            ) as reply,
        ):
            headers = {
                name.lower(): well_formed(", ".join(reply.headers.getall(name)))
                for name in reply.headers
            }
            body = bytearray()
            if not _is_redirect(reply.status, headers):
                while len(body) <= self._max_bytes and (chunk := await reply.content.read(65536)):
                    body += chunk
                    await asyncio.sleep(0)  # a compressed body can be read without ever waiting
            kept, reason = bytes(body[: self._max_bytes]), well_formed(reply.reason or "")
            return Response(request.url, reply.status, reason, headers, kept, len(body) > len(kept))

    async def _note_connection(self, *_: object) -> None:
        self.has_connected = True

    async def _only_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Left to itself, aiohttp sends a PUT or DELETE again when the connection drops."""
        try:
            return await send(request)
        except aiohttp.ClientConnectionError as error:
            raise self._fault(error) from None

    def _fault(self, error: Exception) -> ToolFault:
        """In our own words, because aiohttp's may quote the URL, and a key in it."""
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            why = getattr(error.certificate_error, "verify_message", "it is not trusted")
            return ToolFault(f"tls_failed: the certificate of {self.target} was refused: {why}")
        if isinstance(error, ssl.SSLError):
            return ToolFault(f"tls_failed: {self.target} did not agree on TLS. Is it plain http?")
        if isinstance(error, aiohttp.ClientConnectorError):
            why = os.strerror(error.errno) if error.errno else "no address answered"
            return ToolFault(f"unreachable: cannot connect to {self.target} ({why}).")
        if isinstance(error, aiohttp.ClientConnectionError | OSError):
            return ToolFault(f"connection_lost: {self.target} hung up before it had answered.")
        return ToolFault(f"bad_response: the reply of {self.target} is cut off or not valid HTTP.")


class _Pinned(AbstractResolver):
    """Answers with the addresses that were checked. Host and TLS still use the URL's name."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=str(address),
                port=port,
                family=socket.AF_INET if address.version == 4 else socket.AF_INET6,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for address in self._addresses
        ]

    async def close(self) -> None:
        pass


def _is_redirect(status: int, headers: Mapping[str, str]) -> bool:
    return status in _REDIRECTS and "location" in headers


def _redirected(request: _Request, response: Response) -> _Request:
    try:
        url = parse_url(response.headers["location"], base=request.url)
    except ValueError as error:
        raise ToolError(f"bad_redirect: its target was not followed, as {error}.") from None
    if response.status == 303 or (response.status < 303 and request.method == "POST"):
        headers = {k: v for k, v in request.headers.items() if not k.startswith("content-")}
        request = _Request("HEAD" if request.method == "HEAD" else "GET", url, headers, None)
    if _keeps_origin(response.url, url):
        has_own_credentials = "authorization" in request.headers
        return replace(request, url=url.with_user(None) if has_own_credentials else url)
    if request.method not in _SAFE_METHODS or request.body:
        raise ToolError(
            f"bad_redirect: the {request.method} was not sent on to {url.origin()}, "
            "which is another origin."
        )
    headers = {k: v for k, v in request.headers.items() if k in _HARMLESS}
    return replace(request, url=url, headers=headers)


def _keeps_origin(old: URL, new: URL) -> bool:
    before, after = (old.scheme, old.port), (new.scheme, new.port)
    is_upgrade = (before, after) == (("http", 80), ("https", 443))
    return old.raw_host == new.raw_host and (before == after or is_upgrade)
