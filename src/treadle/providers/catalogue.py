"""Prices and context windows, from the catalogue that the genai-prices package ships."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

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


@dataclass(frozen=True)
class Listing:
    name: str
    window: int | None
    _model: Any

    def price(self, *, caches_for_an_hour: bool = False) -> Price:
        """The package's own calculation takes longer than all the rest of a model call here."""

        def cost(usage: Usage) -> float:
            prices = self._model.get_prices(datetime.now(UTC))

            def rate(kind: str) -> float | None:
                price: Any = getattr(prices, f"{kind}_mtok", None)
                if kind == "cache_write" and caches_for_an_hour:
                    price = getattr(prices, "cache_write_1h_mtok", None) or price
                if hasattr(price, "tiers"):
                    reached = [tier.price for tier in price.tiers if usage.input > tier.start]
                    price = reached[-1] if reached else price.base
                return None if price is None else float(price)

            return _cost(usage, rate)

        return cost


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
