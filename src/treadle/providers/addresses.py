"""From an address as people write it to the root of a vendor's API."""

import re
from urllib.parse import urlsplit

from yarl import URL

from treadle.core.errors import Fault, ProviderError
from treadle.providers.vendors import ANTHROPIC, AZURE, GEMINI, GROQ, OLLAMA, Vendor

_CALL = re.compile(r"/(chat/completions|responses|messages)$")  # Loom's variables end in one
_VERSION = re.compile(r"/v\d\w*$")
_ADD_ROOT_TO_ANY_PATH = (ANTHROPIC, AZURE, GEMINI, GROQ)  # as their own SDKs do
_OLLAMA_PORT = 11434


def api_root(vendor: Vendor, address: str, setting: str) -> str:
    """Errors name the setting and never quote the address, which may hold a secret."""
    is_bare_host = vendor is OLLAMA and "://" not in address
    try:
        if is_bare_host:
            address = f"http://{'127.0.0.1' if address.startswith(':') else ''}{address}"
        parts = urlsplit(address)
        is_valid = parts.scheme in ("http", "https") and URL(address).host
        host = f"{parts.netloc}:{_OLLAMA_PORT}" if not parts.port and is_bare_host else parts.netloc
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", address):
        raise ProviderError(Fault.SETUP, f"{setting} must look like https://host:port/path.")
    if "@" in parts.netloc:
        problem = f"{setting} may hold no user or password. Give a key, or `headers`."
        raise ProviderError(Fault.SETUP, problem)
    path = _CALL.sub("", parts.path.rstrip("/"))
    if vendor is OLLAMA:
        path = re.sub(r"/(v1|api|api/chat)$", "", path)
    elif vendor is AZURE:
        path = re.sub(r"/openai(/deployments/[^/]+)?$", "", path)
    if not path or (vendor in _ADD_ROOT_TO_ANY_PATH and not _VERSION.search(path)):
        path += vendor.root
    return f"{parts.scheme}://{host}{path}{'?' if parts.query else ''}{parts.query}"
