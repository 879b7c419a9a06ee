"""Whether models can be called. A provider is asked for its list of models, which is free."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from treadle.core.errors import ProviderError
from treadle.doctor.findings import Finding, Level, from_message
from treadle.providers.chat_completions import ChatCompletions
from treadle.providers.http import Endpoint, decode_json
from treadle.providers.model import Model
from treadle.providers.retry import Retrying

_ANSWER_SECONDS = 5
_AGENTS_NAMED = 5
_ADDRESSES = {"openai": "OPENAI_BASE_URL", "ollama": "OLLAMA_HOST"}


class Use(NamedTuple):
    model: Model
    agents: list[str]  # none for a default that no agent takes


class _Listing(NamedTuple):
    label: str
    status: int  # 0 if nothing answered
    models: frozenset[str] = frozenset()


async def check_models(uses: Sequence[Use]) -> list[Finding]:
    endpoints = {
        model.settings.provider: endpoint for model, _ in uses if (endpoint := _endpoint(model))
    }
    listings = await asyncio.gather(*map(_list_models, endpoints.values()))
    return [_judge(use, dict(zip(endpoints, listings, strict=True))) for use in uses]


def _judge(use: Use, listings: Mapping[str, _Listing]) -> Finding:
    model, settings = use.model, use.model.settings
    who = f"{model.label} ({_named(use.agents) or 'the default, which no agent uses'})"
    failing: Level = "error" if use.agents else "warning"
    if model.problem:
        fix = "Correct the agent's llm block, or the server's."
        return from_message("model", failing, f"{who}: {model.problem}", fix)
    if (listing := listings.get(settings.provider)) is None:
        return Finding("model", "ok", f"{who}: its packages are installed.")
    about, status = f"{who}: the {listing.label}", listing.status
    address = _ADDRESSES.get(settings.provider, "its address")
    if not status:
        fix = f"Start it, or correct {address}. Behind a proxy, set HTTPS_PROXY."
        return Finding("model", failing, f"{about} does not answer.", fix)
    if status == 401:
        fix = (
            "Set OPENAI_API_KEY to a valid key."
            if address != "OLLAMA_HOST"
            else f"Check {address}."
        )
        return Finding("model", failing, f"{about} refuses the key (HTTP 401).", fix)
    if not listing.models and not (status == 200 and settings.provider == "ollama"):
        fix = f"Some servers and keys list none. If calls fail too, check the key and {address}."
        return Finding(
            "model", "warning", f"{about} answers, but lists no model (HTTP {status}).", fix
        )
    if not {settings.model, f"{settings.model}:latest"} & listing.models:
        fix = f"Run `ollama pull {settings.model}`."
        if settings.provider != "ollama":
            fix = f"Check llm.model. It lists: {_named(listing.models)}."
        return Finding("model", "warning", f"{about} does not list this model.", fix)
    return Finding("model", "ok", f"{about} answers, and lists it.")


def _endpoint(model: Model) -> Endpoint | None:
    wire = model.provider.provider if isinstance(model.provider, Retrying) else None
    return wire.endpoint if isinstance(wire, ChatCompletions) else None


async def _list_models(endpoint: Endpoint) -> _Listing:
    """Through the transport that calls take, so that the same proxy applies."""
    path = endpoint.url.path.removesuffix("/chat/completions") + "/models"
    try:
        status, body = await endpoint.get(path, _ANSWER_SECONDS)
    except ProviderError:
        return _Listing(endpoint.label, 0)
    with suppress(ValueError, TypeError, KeyError):
        models = frozenset(str(each["id"]) for each in decode_json(body)["data"])
        return _Listing(endpoint.label, status, models)
    return _Listing(endpoint.label, status)


def _named(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _AGENTS_NAMED} more" if len(ordered) > _AGENTS_NAMED else ""
    return ", ".join(name[:100] for name in ordered[:_AGENTS_NAMED]) + more
