"""Posting JSON to a provider. What goes wrong comes back classified, and without secrets."""

import asyncio
import base64
import json
import re
import ssl
import urllib.request
from collections.abc import AsyncGenerator, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any, Protocol
from urllib.parse import quote

import aiohttp
import msgspec
from multidict import CIMultiDict
from yarl import URL

from treadle.core.errors import Fault, ProviderError
from treadle.core.text import shorten, well_formed
from treadle.providers.failures import classify

_CONNECT_SECONDS = 10
_MAX_REPLY_BYTES = 64 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": "treadle",
}
_BROKEN = (TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError)
_LAST_SEGMENT = re.compile(r"(//.+)/[^/]*$")
_SHORT_SECRET = 8  # a shorter one is hidden only as a whole word


def decode_json(data: bytes) -> Any:
    """Raises ValueError. Text in the result may hold lone surrogates."""
    try:
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            return json.loads(data.decode("utf-8-sig", "replace"), strict=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None


class Signer(Protocol):
    @property
    def secrets(self) -> Iterable[str]: ...

    async def sign(self, method: str, url: str, body: bytes) -> Mapping[str, str]:
        """The headers to add. Raises ProviderError."""


class Endpoint:
    """The root of one provider's API. Holds no state of any request."""

    def __init__(
        self,
        provider: str,
        url: str,
        silence_seconds: float,
        headers: Mapping[str, str] = {},
        secrets: Iterable[str] = (),
        signer: Signer | None = None,
    ) -> None:
        """Raises ProviderError."""
        self.url, self.signer = URL(url), signer
        self.label = f'provider "{provider}" at {self.url.origin()}'
        self._root, self._secrets = url, tuple(secrets)
        self._headers = CIMultiDict(_HEADERS)
        self._headers.update(headers)
        self._timeout = aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=silence_seconds)
        self._sending_seconds = _CONNECT_SECONDS + silence_seconds
        self._proxy, self._proxy_headers = _proxy_for(self.url)
        if self.url.scheme == "http":  # only a tunnel has headers of its own
            self._headers.update(self._proxy_headers)
        self._tls = _trusted() if self.url.scheme == "https" else True
        self._client: aiohttp.ClientSession | None = None  # which needs the event loop

    async def post(self, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
        """The body of a successful response, as it arrives."""
        try:
            response, size = await self._send("POST", path, body), 0
            try:
                if not 200 <= response.status < 300:
                    raise await self._refusal(response)
                while chunk := await response.content.readany():
                    if (size := size + len(chunk)) > _MAX_REPLY_BYTES:
                        raise ProviderError(Fault.PASSING, f"The {self.label} does not stop")
                    yield chunk
            finally:
                response.release()
        except _BROKEN as error:
            raise self._failure(error) from None

    async def get(self, path: str, seconds: float) -> tuple[int, bytes]:
        """The status and the body."""
        try:
            async with asyncio.timeout(seconds), await self._send("GET", path, b"") as response:
                return response.status, await _start_of(response, _MAX_REPLY_BYTES)
        except _BROKEN as error:
            raise self._failure(error) from None

    async def _send(self, method: str, path: str, body: bytes) -> aiohttp.ClientResponse:
        url, headers = _joined(self._root, path), self._headers
        if self.signer:
            headers = headers.copy()
            headers.update(await self.signer.sign(method, str(url), body))
        self._client = self._client or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30, ssl=self._tls),
            proxy=self._proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept",),
            auto_decompress=False,
            timeout=self._timeout,
        )
        async with asyncio.timeout(self._sending_seconds):  # aiohttp has no limit for writing
            return await self._client.request(
                method,
                url,
                headers=headers,
                data=body or None,
                allow_redirects=False,
                proxy_headers=self._proxy_headers or None,
            )

    def _failure(self, error: Exception) -> ProviderError:
        if not isinstance(error, TimeoutError):
            said = self._redacted(str(error))
            return ProviderError(Fault.PASSING, f"Cannot reach the {self.label}", said=said)
        silence = ProviderError(Fault.PASSING, f"The {self.label} timed out")
        silence.output_tokens = None if isinstance(error, aiohttp.ConnectionTimeoutError) else 0
        return silence

    def error(self, status: int, report: Any, headers: Mapping[str, str] = {}) -> ProviderError:
        """For an error report, which may also come inside a 200 response."""
        found = classify(status, report, headers)
        return ProviderError(
            found.fault,
            f"The {self.label} {found.problem} (HTTP {found.status})",
            said=self._redacted(found.said),
            retry_after=found.wait,
        )

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()

    async def _refusal(self, response: aiohttp.ClientResponse) -> ProviderError:
        data = await _start_of(response, _MAX_ERROR_BYTES)
        try:
            report = decode_json(data)
        except ValueError:
            report = data.decode(errors="replace")
        headers = {name.lower(): value for name, value in response.headers.items()}
        return self.error(response.status, report, headers)

    def _redacted(self, text: str) -> str:
        secrets = filter(None, (*self._secrets, *(self.signer.secrets if self.signer else ())))
        forms = {
            form
            for each in secrets
            for form in (each, quote(each, safe=""), json.dumps(each)[1:-1], repr(each)[1:-1])
        }
        patterns = [
            re.escape(form) if len(form) >= _SHORT_SECRET else rf"(?<!\w){re.escape(form)}(?!\w)"
            for form in sorted(forms, key=len, reverse=True)
        ]
        hidden = re.sub("|".join(patterns), "[key]", text) if patterns else text
        return shorten(well_formed(hidden), 500)


async def _start_of(response: aiohttp.ClientResponse, limit: int) -> bytes:
    data = bytearray()
    while len(data) <= limit and (chunk := await response.content.readany()):
        data += chunk
    return bytes(data)


def _proxy_for(url: URL) -> tuple[URL | None, dict[str, str]]:
    """Its credentials go in a header, as errors quote its address."""
    host, named = url.raw_host or "", urllib.request.getproxies().get(url.scheme)
    if not named or host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(host):
        return None, {}
    try:
        proxy = URL(named if "://" in named else f"http://{named}")
    except ValueError:  # which may quote a part of the password
        proxy = URL()
    if (
        proxy.scheme not in ("http", "https")
        or not proxy.host
        or "@" in proxy.path_qs + proxy.fragment
    ):
        raise ProviderError(
            Fault.SETUP,
            f"{url.scheme.upper()}_PROXY is no address of an HTTP proxy. Write it as "
            "http://USER:PASSWORD@HOST:PORT, with #, / and ? in a password as %23, %2F and %3F",
        )
    if not (proxy.user or proxy.password):
        return proxy, {}
    login = base64.b64encode(f"{proxy.user or ''}:{proxy.password or ''}".encode()).decode()
    return proxy.with_user(None), {"proxy-authorization": f"Basic {login}"}


@cache
def _trusted() -> ssl.SSLContext:
    """Blocks. With certifi's roots, as not every Python finds the system's, or SSL_CERT_FILE's."""
    import httpx

    try:
        return httpx.create_ssl_context()
    except OSError as error:
        problem = f"Cannot read the certificates that SSL_CERT_FILE names: {error.strerror}"
        raise ProviderError(Fault.SETUP, f"{problem}. Name a PEM file, or unset it") from None


@lru_cache(maxsize=256)
def _joined(root: str, path: str) -> URL:
    """Either may have a query. The escapes in `path` stay as they are, which signatures need."""
    (root, _, first), (path, _, second) = str(URL(root)).partition("?"), path.partition("?")
    if path.startswith("/../"):
        root, path = _LAST_SEGMENT.sub(r"\1", root), path[3:]
    query = "&".join(filter(None, (first, second)))
    return URL(root.rstrip("/") + path + (query and f"?{query}"), encoded=True)
