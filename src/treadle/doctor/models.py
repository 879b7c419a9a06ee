"""Whether models can be called. A provider is asked for its list of models, which is free."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from treadle.core.errors import Fault, ProviderError
from treadle.doctor.findings import Finding, Level, from_message
from treadle.providers.accounts import Account, endpoint_of
from treadle.providers.http import decode_json
from treadle.providers.model import Model

_ANSWER_SECONDS = 5
_AGENTS_NAMED = 5
_RELEASE = re.compile(r":latest$|-\d{8}$")  # which a model's name may leave out


class Use(NamedTuple):
    model: Model
    agents: list[str]  # none for a default that no agent takes


class _Listing(NamedTuple):
    label: str
    status: int = 0  # if nothing answered
    models: frozenset[str] | None = None
    refuses_key: bool = False
    problem: str = ""  # with AWS credentials, or a proxy


async def check_models(uses: Sequence[Use]) -> list[Finding]:
    accounts = list({model.account for model, _ in uses if model.account})
    listings = dict(zip(accounts, await asyncio.gather(*map(_list_models, accounts)), strict=True))
    return [_judge(use, listings) for use in uses]


def _judge(use: Use, listings: Mapping[Account, _Listing]) -> Finding:
    model, account = use.model, use.model.account
    who = f"{model.label} ({_named(use.agents) or 'the default, which no agent uses'})"
    failing: Level = "error" if use.agents else "warning"
    if problem := model.problem or (account and listings[account].problem):
        fix = "Correct the agent's llm block, or the server's."
        return from_message("model", failing, f"{who}: {problem}", fix)
    if account is None:
        is_local = model.settings.provider == "local"
        state = "its packages are installed" if is_local else "there is no server to ask"
        return Finding("model", "ok", f"{who}: {state}.")
    listing, vendor, name = listings[account], account.vendor, model.settings.model
    about, status = f"{who}: the {listing.label}", listing.status
    address = f"{vendor.addresses[0]} or its base_url"
    if not name:
        return Finding("model", failing, f"{about} has no default model.", "Set llm.model.")
    if not account.wire.listing:
        return Finding("model", "ok", f"{about} has credentials. It has no free call to try them.")
    if not status:
        fix = f"Start it, or correct {address}. Behind a proxy, set HTTPS_PROXY."
        return Finding("model", failing, f"{about} does not answer.", fix)
    if listing.refuses_key:
        fix = f"Set {vendor.keys[0]}, or its api_key, to a valid key."
        return Finding("model", failing, f"{about} refuses the key (HTTP {status}).", fix)
    if listing.models is None or not (listing.models or vendor.name == "ollama"):
        fix = f"Some servers and keys list none. If calls fail too, check the key and {address}."
        return Finding(
            "model", "warning", f"{about} answers, but lists no model (HTTP {status}).", fix
        )
    if not vendor.lists_its_models:
        return Finding("model", "ok", f"{about} answers.")
    # At a router, what follows a colon chooses the backend.
    names = {name} if vendor.name == "ollama" else {name, name.partition(":")[0]}
    if not names & {*listing.models, *(_RELEASE.sub("", each) for each in listing.models)}:
        fix = f"Run `ollama pull {name}`."
        if vendor.name != "ollama":
            fix = f"Check llm.model. It lists: {_named(listing.models)}."
        return Finding("model", "warning", f"{about} does not list this model.", fix)
    return Finding("model", "ok", f"{about} answers, and lists it.")


async def _list_models(account: Account) -> _Listing:
    """Through the transport that calls take, so that the same proxy applies."""
    try:
        endpoint = endpoint_of(account, _ANSWER_SECONDS)
    except ProviderError as error:
        return _Listing(f'provider "{account.vendor.name}"', problem=f"{error.message}.")
    async with aclosing(endpoint):
        try:
            if endpoint.signer:
                await endpoint.signer.sign("GET", account.url, b"")
            if not account.wire.listing:
                return _Listing(endpoint.label)
            status, body = await endpoint.get(account.wire.listing, _ANSWER_SECONDS)
        except ProviderError as error:
            return _Listing(endpoint.label, problem=f"{error.message}." if endpoint.signer else "")
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        models = frozenset(map(str, account.wire.listed(decode_json(body))))
        return _Listing(endpoint.label, status, models)
    # A 403 may only mean that this key is not allowed the list.
    fault = endpoint.error(status, body[:4000].decode(errors="replace")).fault
    return _Listing(endpoint.label, status, refuses_key=fault is Fault.AUTH and status != 403)


def _named(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _AGENTS_NAMED} more" if len(ordered) > _AGENTS_NAMED else ""
    return ", ".join(name[:100] for name in ordered[:_AGENTS_NAMED]) + more
