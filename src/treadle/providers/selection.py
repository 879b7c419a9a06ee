"""Which provider and model an `llm` block means on this server."""

from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import (
    DEFAULT_WINDOW,
    ModelEvent,
    ModelRequest,
    ModelSettings,
    Provider,
    Usage,
)
from treadle.providers import catalogue, local
from treadle.providers.accounts import VENDORS, Account, Accounts, connect
from treadle.providers.retry import Retrying
from treadle.spec.llm import LlmSpec
from treadle.spec.problems import did_you_mean
from treadle.spec.server import ServerSpec


class UnknownProvider(Exception):
    pass


@dataclass(frozen=True)
class Model:
    provider: Provider
    settings: ModelSettings
    window: int
    cost: Callable[[Usage], float | None]  # None if the price is unknown
    problem: str | None  # why calls will fail
    account: Account | None = None

    @property
    def is_small(self) -> bool:
        """Such a model repeats whatever we add to its prompt, so we add as little as we can."""
        return self.settings.provider == "local"

    @property
    def label(self) -> str:
        return f"{self.settings.provider}/{self.settings.model}"


@dataclass(frozen=True)
class _Unusable:
    problem: str

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        raise ProviderError(Fault.SETUP, f"The agent has no usable model: {self.problem}")
        yield

    async def aclose(self) -> None:
        pass


class Providers:
    def __init__(self, spec: ServerSpec, environ: Mapping[str, str], root: Path) -> None:
        self._spec, self._local = spec, local.LocalProvider(root)
        self._accounts = Accounts(spec.llm, spec.llm.provider, environ)
        self._remote: dict[Account, Provider] = {}

    def select(self, llm: LlmSpec) -> Model:
        server = self._spec.llm
        default = server.provider or self._accounts.first_configured() or "local"
        entry = next((e for e in self._spec.providers if e.name == llm.provider), None)
        name = entry.provider if entry else llm.provider or default
        model = llm.model or (entry.model if entry else server.model if name == default else "")
        provider: Provider
        account = None
        if name == "local":
            model = model or local.DEFAULT_MODEL
            problem = self._local.problem(model)
            provider, window = (
                _Unusable(problem) if problem else self._local,
                self._local.window(model),
            )
            listing = None
        elif vendor := VENDORS.get(name):
            name, model = vendor.name, model or self._accounts.default_model(vendor, entry)
            listing = catalogue.look_up(vendor.catalogue_id, model)
            window, problem = (listing and listing.window) or DEFAULT_WINDOW, None
            try:
                account = self._accounts.account(vendor, entry)
                if account not in self._remote:
                    self._remote[account] = connect(account, server.timeout_seconds)
                retry = server.rate_limit
                provider = Retrying(
                    self._remote[account], retry.max_retries, retry.retry_backoff_ms / 1000
                )
            except ProviderError as error:
                provider = _Unusable(problem := error.message)
        else:
            raise UnknownProvider(f'unknown provider "{name}".{did_you_mean(name, VENDORS)}')
        settings = ModelSettings(
            name,
            model,
            server.temperature if llm.temperature is None else llm.temperature,
            llm.max_tokens or server.max_tokens,
            llm.top_p,
            llm.top_k,
            llm.stop_sequences,
            "",
            llm.reasoning_effort or "",
            llm.output_schema,
            llm.cache,
            llm.tool_calls,
        )
        cost = listing.cost if listing else lambda _: None
        return Model(provider, settings, llm.max_context_tokens or window, cost, problem, account)

    async def aclose(self) -> None:
        for provider in (self._local, *self._remote.values()):
            await provider.aclose()
