"""Turning texts into vectors, here or on a server."""

import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Protocol

import msgspec

from treadle.core.errors import Fault, ProviderError
from treadle.providers.accounts import VENDORS, Accounts, endpoint_of
from treadle.providers.http import Endpoint, decode_json
from treadle.providers.local.embedder import LocalEmbedder
from treadle.spec.accounts import AccountSpec
from treadle.spec.embedding import EmbeddingSpec
from treadle.spec.server import ServerSpec

DEFAULT_MODELS = {
    "local": "Xenova/all-MiniLM-L6-v2",
    "ollama": "all-minilm",
    "openai": "text-embedding-3-small",
}
_SILENCE_SECONDS = 120
_MAX_CHARACTERS = 4_000  # within what any server takes
_MAX_DIMENSIONS = 8_192


class Source(Protocol):
    async def numbers(self, texts: Sequence[str]) -> Any:
        """A list of numbers for each text, if all goes well. Raises ProviderError."""

    async def aclose(self) -> None: ...


class Embedder:
    def __init__(self, spec: EmbeddingSpec, model: str, source: Source) -> None:
        self._spec, self._source = spec, source
        self.label = f"{spec.provider}/{model}"
        # Only vectors of one space can be compared.
        self.space = f"{self.label} {spec.dimensions} {spec.passage_prefix}"

    async def embed(self, texts: Sequence[str], *, are_queries: bool = False) -> list[bytes]:
        """As store/corpus.py wants them. Raises ProviderError."""
        prefix = self._spec.query_prefix if are_queries else self._spec.passage_prefix
        given = [prefix + (text[:_MAX_CHARACTERS].strip() or ".") for text in texts]
        try:
            vectors = list(map(_packed, await self._source.numbers(given)))
            if len(vectors) == len(texts) and len(set(map(len, vectors))) == 1:
                return vectors
        except (ArithmeticError, LookupError, TypeError, ValueError):
            pass
        problem = f"{self.label} answered with no usable vectors. Is it an embedding model?"
        raise ProviderError(Fault.SETUP, problem)

    async def aclose(self) -> None:
        await self._source.aclose()


def embedder_for(server: ServerSpec, environ: Mapping[str, str], root: Path) -> Embedder | None:
    """Connects to nothing, and loads nothing. Raises ProviderError."""
    spec = server.embedding
    if not (spec.provider and spec.enabled):
        return None
    model = spec.model or DEFAULT_MODELS[spec.provider]
    if spec.provider == "local":
        return Embedder(spec, model, LocalEmbedder(model, root))
    own = AccountSpec(base_url=spec.base_url, api_key=spec.api_key)
    account = Accounts(server.llm, server.llm.provider, environ).account(
        VENDORS[spec.provider], own
    )
    return Embedder(spec, model, _Remote(spec, model, endpoint_of(account, _SILENCE_SECONDS)))


class _Remote:
    def __init__(self, spec: EmbeddingSpec, model: str, endpoint: Endpoint) -> None:
        self._is_ollama, self._endpoint = spec.provider == "ollama", endpoint
        self._keys = {"model": model} | ({"dimensions": spec.dimensions} if spec.dimensions else {})

    async def numbers(self, texts: Sequence[str]) -> Any:
        path = "/api/embed" if self._is_ollama else "/embeddings"
        body = msgspec.json.encode(self._keys | {"input": texts})
        async with aclosing(self._endpoint.post(path, body)) as chunks:
            reply = decode_json(b"".join([chunk async for chunk in chunks]))
        if self._is_ollama:
            return reply["embeddings"]
        items = [dict(item) for item in reply["data"]]
        return [item["embedding"] for item in sorted(items, key=lambda item: item.get("index", 0))]

    async def aclose(self) -> None:
        await self._endpoint.aclose()


def _packed(numbers: Sequence[float]) -> bytes:
    length = math.hypot(*numbers)
    if not 0 < length < math.inf or len(numbers) > _MAX_DIMENSIONS:
        raise ValueError("no direction")
    padded = [*(number / length for number in numbers), *[0.0] * (-len(numbers) % 8)]
    return struct.pack(f"<{len(padded)}f", *padded)
