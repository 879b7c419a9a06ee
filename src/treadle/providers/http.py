"""Posting JSON to a provider. What goes wrong comes back classified, and without secrets."""

import asyncio
import json
import re
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache
from typing import Any, Protocol
from urllib.parse import quote

import aiohttp
import httpx
import msgspec
from httpx_aiohttp import AiohttpTransport

from treadle.core.errors import Fault, ProviderError
from treadle.core.text import shorten, well_formed
from treadle.providers.failures import classify

_CONNECT_SECONDS = 10
_MAX_REPLY_BYTES = 64 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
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
        self.url, self.signer = httpx.URL(url), signer
        self.label = f'provider "{provider}" at {self.url.scheme}://{self.url.netloc.decode()}'
        self._root, self._secrets = url, tuple(secrets)
        self._headers = httpx.Headers(
            {"content-type": "application/json", "user-agent": "treadle", **headers}
        )
        self._extensions = {"timeout": {"connect": _CONNECT_SECONDS, "read": silence_seconds}}
        proxies = urllib.request.getproxies()
        local = self.url.host in ("localhost", "127.0.0.1", "::1")
        direct = local or urllib.request.proxy_bypass(self.url.host)
        proxy = None if direct else proxies.get(self.url.scheme)
        # httpx's own pool collapses under hundreds of calls, and its client adds only cookies
        # and redirects, which we do not want.
        self._transport = AiohttpTransport(
            limits=httpx.Limits(max_connections=None, keepalive_expiry=30),
            proxy=httpx.Proxy(proxy if "://" in proxy else f"http://{proxy}") if proxy else None,
        )

    async def post(self, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
        """The body of a successful response, as it arrives."""
        async with self._exchange("POST", path, body) as (response, chunks):
            if not response.is_success:
                raise await self._failure(response, chunks)
            async for chunk in chunks:
                yield chunk

    async def get(self, path: str, seconds: float) -> tuple[int, bytes]:
        """The status and the body."""
        async with self._exchange("GET", path, b"", seconds) as (response, chunks):
            return response.status_code, b"".join([chunk async for chunk in chunks])

    @asynccontextmanager
    async def _exchange(
        self, method: str, path: str, body: bytes, seconds: float | None = None
    ) -> AsyncIterator[tuple[httpx.Response, AsyncIterator[bytes]]]:
        url, headers = _joined(self._root, path), self._headers
        if self.signer:
            headers = headers.copy()
            headers.update(await self.signer.sign(method, str(url), body))
        # Given `content`, httpx would spend a third of our time on headers that aiohttp adds too.
        request = httpx.Request(
            method, url, headers=headers, stream=httpx.ByteStream(body), extensions=self._extensions
        )
        request.read()
        try:
            async with asyncio.timeout(seconds):
                response = await self._transport.handle_async_request(request)
                async with aclosing(response), aclosing(self._bounded(response)) as chunks:
                    yield response, chunks
        except (httpx.TimeoutException, TimeoutError) as timeout:
            silence = ProviderError(Fault.PASSING, f"The {self.label} timed out")
            silence.output_tokens = None if isinstance(timeout, httpx.ConnectTimeout) else 0
            raise silence from None
        except (
            httpx.TransportError,
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
        ) as error:
            said = self._redacted(str(error))
            raise ProviderError(
                Fault.PASSING, f"Cannot reach the {self.label}", said=said
            ) from None

    async def _bounded(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        size = 0
        async for chunk in response.stream:
            if (size := size + len(chunk)) > _MAX_REPLY_BYTES:
                raise ProviderError(Fault.PASSING, f"The {self.label} does not stop")
            yield chunk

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
        await self._transport.aclose()

    async def _failure(self, response: httpx.Response, body: AsyncIterator[bytes]) -> ProviderError:
        data = b""
        async for chunk in body:
            if len(data := data + chunk) > _MAX_ERROR_BYTES:
                break
        try:
            report = decode_json(data)
        except ValueError:
            report = data.decode(errors="replace")
        return self.error(response.status_code, report, response.headers)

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


@lru_cache(maxsize=256)
def _joined(root: str, path: str) -> httpx.URL:
    """Either may have a query."""
    (root, _, first), (path, _, second) = root.partition("?"), path.partition("?")
    query = "&".join(filter(None, (first, second)))
    return httpx.URL(f"{root}{path}?{query}" if query else root + path)
