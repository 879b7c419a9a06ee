"""Prices and context windows, from the catalogue that the genai-prices package ships."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from treadle.core.model import Usage
from treadle.spec.llm import PriceSpec

Price = Callable[[Usage], float]  # in dollars


def _cost(usage: Usage, rate: Callable[[str], float | None]) -> float:
    plain, read, write = rate("input") or 0, rate("cache_read"), rate("cache_write")
    return (
        max(usage.input - usage.cache_read - usage.cache_write, 0) * plain
        + usage.cache_read * (plain if read is None else read)
        + usage.cache_write * (plain if write is None else write)
        + usage.output * (rate("output") or 0)
    ) / 1_000_000


def free(_: Usage) -> float:
    return 0.0


def stated(price: PriceSpec) -> Price:
    return lambda usage: _cost(usage, lambda kind: getattr(price, kind))


class Listing(Struct, frozen=True):
    name: str
    window: int | None
    _model: Any

    def price(self, *, caches_for_an_hour: bool = False) -> Price:
        """The package's own calculation takes longer than all the rest of a model call here."""

        known: dict[int, dict[str, Any]] = {}  # by the identity of the prices, which are few

        def cost(usage: Usage) -> float:
            prices = self._model.get_prices(datetime.now(UTC))
            if (rates := known.get(id(prices))) is None:
                rates = known[id(prices)] = _rates_of(prices, caches_for_an_hour)
            return _cost(usage, lambda kind: _at_tier(rates[kind], usage.input))

        return cost


def _rates_of(prices: Any, caches_for_an_hour: bool) -> dict[str, Any]:
    kinds = "input", "output", "cache_read", "cache_write"
    rates = {kind: getattr(prices, f"{kind}_mtok", None) for kind in kinds}
    if caches_for_an_hour:
        rates["cache_write"] = getattr(prices, "cache_write_1h_mtok", None) or rates["cache_write"]
    return rates


def _at_tier(price: Any, prompt_tokens: int) -> float | None:
    if hasattr(price, "tiers"):
        reached = [tier.price for tier in price.tiers if prompt_tokens > tier.start]
        price = reached[-1] if reached else price.base
    return None if price is None else float(price)


def look_up(provider: str, model: str) -> Listing | None:
    """Blocks on first use. A compatible server may front any vendor, so try the name alone too."""
    from genai_prices.data_snapshot import get_snapshot

    for provider_id in dict.fromkeys((provider or None, None)):
        try:
            _, found = get_snapshot().find_provider_model(model, None, provider_id, None)
        except LookupError:
            continue
        return Listing(found.id, found.context_window, found)
    return None


def listed(provider: str) -> list[Listing]:
    """Blocks. Its current models that write text, and that answer to the catalogue's name."""
    from genai_prices.data_snapshot import get_snapshot

    now = datetime.now(UTC)
    return [
        Listing(model.id, model.context_window, model)
        for each in get_snapshot().providers
        if each.id == provider
        for model in each.models
        if not model.deprecated
        and model.is_match(model.id)
        and getattr(model.get_prices(now), "output_mtok", None) is not None
    ]
