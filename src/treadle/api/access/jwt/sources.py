"""Where an issuer's public keys come from: a URL or a file."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from treadle.api.access.jwt.key_set import KeySet
from treadle.api.access.jwt.keys import MAX_BYTES, USABLE, Keys, KeysError, from_jwks, from_pem
from treadle.core.errors import StartupError
from treadle.core.tasks import in_daemon_thread
from treadle.spec.jwt import JwtSpec, is_on_loopback

_FETCH_SECONDS = 5
_URL_FRESH_SECONDS, _FILE_FRESH_SECONDS = 300, 2
_TOO_LARGE = f"is larger than {MAX_BYTES} bytes"


def key_set_for(spec: JwtSpec, root: Path) -> KeySet | None:
    """Checks a file at once, and a URL when a token needs it. Raises StartupError."""
    if url := spec.jwks_url:
        parts = urlsplit(url)  # its query and user may be secret
        label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return KeySet(label, lambda: fetch(url), _URL_FRESH_SECONDS)
    if not (name := spec.jwks_file or spec.public_key_file):
        return None
    path, parse = root / os.path.expanduser(name), from_jwks if spec.jwks_file else from_pem
    try:
        if not _read(path, parse):
            raise KeysError(f"holds no signing key that is {USABLE}")
    except KeysError as error:
        raise StartupError(f"{path} {error}. Correct it, or server.auth.jwt.") from None
    return KeySet(name, lambda: in_daemon_thread(lambda: _read(path, parse)), _FILE_FRESH_SECONDS)


async def fetch(url: str, seconds: float = _FETCH_SECONDS) -> Keys:
    """Follows no redirect, which could lead to plain HTTP. Raises KeysError."""
    headers, data = {"accept-encoding": "identity", "user-agent": "treadle"}, bytearray()
    try:
        async with (
            asyncio.timeout(seconds),
            aiohttp.ClientSession(trust_env=not is_on_loopback(url), auto_decompress=False) as http,
            http.get(url, headers=headers, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise KeysError(f"answers with HTTP {response.status}")
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > MAX_BYTES:
                    raise KeysError(_TOO_LARGE)
    except TimeoutError:
        raise KeysError(f"does not answer within {seconds} s") from None
    except aiohttp.ClientSSLError:
        raise KeysError("fails the TLS handshake; SSL_CERT_FILE names a private CA") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        raise KeysError(f"cannot be reached ({type(error).__name__})") from None
    return await in_daemon_thread(lambda: from_jwks(bytes(data)))


def _read(path: Path, parse: Callable[[bytes], Keys]) -> Keys:
    try:
        if path.exists() and not path.is_file():
            raise KeysError("is not a file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise KeysError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise KeysError(_TOO_LARGE)
    return parse(data)
