"""Which provider and model an `llm` block means on this server."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from treadle.core import entry_points
from treadle.core.errors import ProviderError
from treadle.core.logs import log
from treadle.core.model import DEFAULT_WINDOW, ModelSettings, Provider
from treadle.providers import catalogue, local
from treadle.providers.accounts import VENDORS, Account, Accounts, connect, foreign_keys
from treadle.providers.installed import Installed, ProviderOptions
from treadle.providers.model import HUMAN, LOCAL, Model, Unusable
from treadle.providers.pacing import Paced, Quota, SharedRates
from treadle.providers.retry import Retrying
from treadle.spec.llm import MODEL_KEYS, ChoiceSpec, ModelSpec, PoolEntrySpec, layered
from treadle.spec.problems import did_you_mean
from treadle.spec.server import ServerSpec

# The server's other keys describe its default model, and would not suit another.
_FOR_ALL = {"temperature", "max_tokens", "timeout_seconds", "rate_limit"}
_OF_ONE_MODEL = {"price", "max_context_tokens"}
_HUMAN_WINDOW = 1_000_000


class UnknownProvider(Exception):
    pass


class _Source(NamedTuple):
    provider: Provider
    name: str
    model: str
    window: int
    price: catalogue.Price | None
    scope: Hashable = None
    account: Account | None = None


class Providers:
    def __init__(self, spec: ServerSpec, environ: Mapping[str, str], root: Path) -> None:
        self.pool = {entry.name: entry for entry in spec.providers}
        self._server, self._active = spec.llm, spec.active_provider
        self._accounts = Accounts(spec.llm, spec.llm.provider, environ)
        self._local = local.LocalProvider(root)
        self._connections: dict[Hashable, Provider] = {}
        self._quotas: WeakValueDictionary[Hashable, Quota] = WeakValueDictionary()
        self.rates: SharedRates | None = None  # set before any agent is built
        self._lock = threading.Lock()  # agents are built in threads

    @property
    def default_fallback(self) -> tuple[ChoiceSpec, ...]:
        return self._server.fallback

    def select(self, llm: ModelSpec) -> Model:
        """May block for a moment, but never waits on a model. Raises UnknownProvider."""
        name, entry, spec = self._resolved(llm)
        source = self._source(name, spec, entry)
        settings = ModelSettings(
            provider=source.name,
            model=source.model,
            temperature=spec.temperature,
            max_tokens=spec.max_tokens,
            top_p=spec.top_p,
            top_k=spec.top_k,
            stop=spec.stop_sequences,
            reasoning_effort=spec.reasoning_effort or "",
            output_schema=spec.output_schema,
            cache=spec.cache,
            tool_calls=spec.tool_calls,
        )
        scope = source.scope or source.name, source.model
        problem = source.provider.problem if isinstance(source.provider, Unusable) else None
        return Model(
            self._on_terms(source.provider, spec, scope),
            settings,
            spec,
            spec.max_context_tokens or source.window,
            catalogue.stated(spec.price) if spec.price else source.price,
            entry.name if entry else "",
            source.account,
            scope,
            None if source.name == HUMAN else problem,
        )

    def check(self) -> Model:
        """Blocks. Returns the default model. Raises UnknownProvider for the server's own keys."""
        named = {f'providers "{name}"': ModelSpec(provider=name) for name in self.pool}
        named |= {f"llm.fallback {n}": each for n, each in enumerate(self.default_fallback, 1)}
        for key, llm in {**named, "llm.provider": ModelSpec()}.items():
            try:
                model = self.select(llm)
            except UnknownProvider as error:
                raise UnknownProvider(f"{key}: {error}") from None
        for name, entry in self.pool.items():
            vendor = VENDORS.get(self._resolved(ModelSpec(provider=name))[0])
            if vendor and (keys := foreign_keys(vendor, entry)):
                log.warning("another provider's keys have no effect", entry=name, keys=keys)
        return model

    def catalogued(self) -> Iterator[ModelSpec]:
        """Blocks. The models that the settings name, and then the catalogue's."""
        yield from (ModelSpec(), *(ModelSpec(provider=name) for name in self.pool))
        for vendor in {vendor.name: vendor for vendor in VENDORS.values()}.values():
            if vendor.name not in self.pool:
                yield ModelSpec(provider=vendor.name)
                for listing in catalogue.listed(vendor.catalogue_id):
                    yield ModelSpec(provider=vendor.name, model=listing.name)

    def knows(self, name: str) -> bool:
        ours = name in self.pool or name in VENDORS or name in (LOCAL, HUMAN)
        return ours or name in entry_points.offered(entry_points.PROVIDERS)

    async def aclose(self) -> None:
        for provider in (self._local, *self._connections.values()):
            await provider.aclose()

    def _resolved(self, llm: ModelSpec) -> tuple[str, PoolEntrySpec | None, ModelSpec]:
        """The provider's name, the pool entry if one is meant, and the keys that apply."""
        server = self._server
        usual = server.provider or self._accounts.first_configured() or LOCAL
        name = llm.provider or self._active or usual
        layers: list[tuple[ModelSpec, Collection[str]]] = [(llm, MODEL_KEYS)]
        if entry := self.pool.get(name):
            name, is_other = entry.provider or usual, llm.model not in ("", entry.model)
            layers.insert(0, (entry, MODEL_KEYS - _OF_ONE_MODEL if is_other else MODEL_KEYS))
        model = llm.model or (entry.model if entry else "")
        is_default = _canonical(name) == _canonical(usual) and model in ("", server.model)
        return name, entry, layered((server, MODEL_KEYS if is_default else _FOR_ALL), *layers)

    def _source(self, name: str, spec: ModelSpec, entry: PoolEntrySpec | None) -> _Source:
        if name == LOCAL:
            model = spec.model or local.DEFAULT_MODEL
            problem = self._local.problem(model)
            provider: Provider = Unusable(problem) if problem else self._local
            return _Source(provider, name, model, self._local.window(model), catalogue.free)
        if name == HUMAN:  # each turn brings its own way to ask
            nobody = Unusable("a person can only answer in a turn.")
            return _Source(nobody, name, spec.model or "person", _HUMAN_WINDOW, catalogue.free)
        if name in VENDORS:
            return self._vendor(name, spec, entry)
        if name in (installed := entry_points.offered(entry_points.PROVIDERS)):
            keys = entry or (self._server if name == self._server.provider else None)
            address, key = (keys.base_url, keys.api_key) if keys else ("", "")
            options = ProviderOptions(name, address, key, spec.timeout_seconds)
            provider = self._connection(options, lambda: Installed(options))
            model = spec.model or "default"
            return _Source(provider, name, model, *_listed("", model, spec), (name, address, key))
        known = [*self.pool, *VENDORS, LOCAL, HUMAN, *installed]
        hint = did_you_mean(name, known) or f" Use one of: {', '.join(known)}."
        raise UnknownProvider(f'unknown provider "{name[:100]}".{hint}')

    def _vendor(self, name: str, spec: ModelSpec, entry: PoolEntrySpec | None) -> _Source:
        vendor = VENDORS[name]
        model = spec.model or self._accounts.default_model(vendor, entry)
        try:
            account = self._accounts.account(vendor, entry)
        except ProviderError as error:
            terms = _listed(vendor.catalogue_id, model, spec)
            return _Source(Unusable(error.message), vendor.name, model, *terms)
        if not model:
            problem = f'the provider "{vendor.name}" has no default model. Set `model` beside it.'
            return _Source(Unusable(problem), vendor.name, model, DEFAULT_WINDOW, None)
        seconds = spec.timeout_seconds
        provider = self._connection((account, seconds), lambda: connect(account, seconds))
        # On the operator's own machine, the window is what its memory allows.
        window, price = (
            (DEFAULT_WINDOW, catalogue.free)
            if account.is_free
            else _listed(vendor.catalogue_id, model, spec)
        )
        return _Source(provider, vendor.name, model, window, price, account, account)

    def _connection(self, key: Hashable, make: Callable[[], Provider]) -> Provider:
        with self._lock:
            if key not in self._connections:
                try:
                    self._connections[key] = make()
                except ProviderError as error:
                    return Unusable(error.message)
            return self._connections[key]

    def _on_terms(self, provider: Provider, spec: ModelSpec, scope: Hashable) -> Provider:
        limits = spec.rate_limit
        if terms := Quota.terms(limits):
            name = f"model {_spelled(scope)} {terms}"
            with self._lock:
                quota = self._quotas.setdefault((scope, terms), Quota(limits, name))
            provider = Paced(provider, quota, limits.queue_timeout_seconds, self.rates)
        return Retrying(provider, limits)


def _spelled(scope: object) -> object:
    """In full, and alike in every process."""
    if isinstance(scope, Account):
        return (
            scope.vendor.name,
            scope.url,
            scope.key,
            scope.headers,
            scope.aws and astuple(scope.aws),
        )
    return tuple(map(_spelled, scope)) if isinstance(scope, tuple) else scope


def _canonical(name: str) -> str:
    return VENDORS[name].name if name in VENDORS else name


def _listed(catalogue_id: str, model: str, spec: ModelSpec) -> tuple[int, catalogue.Price | None]:
    if listing := catalogue.look_up(catalogue_id, model):
        price = listing.price(caches_for_an_hour=spec.cache == "1h")
        return listing.window or DEFAULT_WINDOW, price
    return DEFAULT_WINDOW, None
