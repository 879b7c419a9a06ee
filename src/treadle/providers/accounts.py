"""This server's account with each vendor."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, urlsplit

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import ModelSettings
from treadle.providers.addresses import api_root
from treadle.providers.aws import AwsLogin, AwsSigner
from treadle.providers.concessions import Concessions
from treadle.providers.http import Endpoint
from treadle.providers.remote import Remote
from treadle.providers.variables import VARIABLE_PREFIXES
from treadle.providers.vendors import AZURE, BEDROCK, LITELLM, OPENAI, VENDORS, Vendor
from treadle.providers.wires import dialects
from treadle.providers.wires.base import Wire
from treadle.providers.wires.chat import Chat
from treadle.providers.wires.responses import Responses
from treadle.spec.accounts import AccountSpec

__all__ = ["VENDORS", "Account", "Accounts", "Vendor", "connect", "endpoint_of"]

Source = Mapping[str, Any]
_AWS_KEY_ID = ("AWS_ACCESS_KEY_ID", "bedrock_access_key_id")
_AWS_SECRET = ("AWS_SECRET_ACCESS_KEY", "bedrock_secret_access_key")
_AWS_TOKEN = ("AWS_SESSION_TOKEN", "bedrock_session_token")
_AWS_PROFILE = ("AWS_PROFILE", "bedrock_profile")
_AWS_REGION = ("AWS_REGION", "AWS_DEFAULT_REGION", "bedrock_region")
_AZURE_VERSION = ("AZURE_OPENAI_API_VERSION", "OPENAI_API_VERSION", "azure_openai_api_version")
_GENERIC = ("base_url", "api_key", "headers", "api")
_PRINTABLE = re.compile(r"[ -~]*")


@dataclass(frozen=True)
class Account:
    """Equal accounts share their connections and their quota."""

    vendor: Vendor
    url: str = field(repr=False)  # the root of the API
    key: str = field(repr=False)
    wire: Wire
    is_free: bool = False  # the operator's own machine does the work
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # the key's too
    aws: AwsLogin | None = None

    def unsent(self, settings: ModelSettings) -> list[str]:
        """The settings that are set, and left out because this model is known to refuse them."""
        return Concessions(self.wire).unsent(settings)


class _Found(NamedTuple):
    name: str = ""
    value: str = ""


@dataclass(frozen=True)
class Accounts:
    server: AccountSpec
    named: str  # the vendor that the server's `base_url`, `api_key`, `headers` and `api` are for
    environ: Mapping[str, str]

    def first_configured(self) -> str:
        """A vendor whose key or address is set, or none."""
        for vendor in VENDORS.values():
            # People have HF_TOKEN and AWS's variables for other reasons.
            signs = [name for name in (*vendor.keys, *vendor.tokens) if name != "HF_TOKEN"]
            if vendor.is_self_hosted or not vendor.origin:
                signs = list(vendor.addresses)
            elif vendor is OPENAI:
                signs += vendor.addresses
            elif vendor is BEDROCK:
                signs += [_AWS_KEY_ID[1], _AWS_PROFILE[1]]
            if _find(self._sources(vendor, None), signs).value:
                return vendor.name
        return ""

    def default_model(self, vendor: Vendor, entry: AccountSpec | None) -> str:
        """Empty for a vendor whose models only the operator can know."""
        return _find(self._sources(vendor, entry), vendor.models).value or vendor.default_model

    def account(self, vendor: Vendor, entry: AccountSpec | None) -> Account:
        """With a pool entry's keys first. Connects to nothing. Raises ProviderError."""
        sources = self._sources(vendor, entry)
        # What was meant for one address never goes to another.
        trusted = sources[:1] if entry and (entry.base_url or entry.openai_base_url) else sources
        key_names = ("api_key", *vendor.keys, *vendor.tokens)
        logins = (*key_names, *_AWS_KEY_ID, *_AWS_PROFILE) if vendor is BEDROCK else key_names
        login = [source for source in trusted if _find([source], logins).value][:1]
        key, headers = _find(login, key_names), _custom_headers(vendor, trusted)
        address = _find(sources, ("base_url", *vendor.addresses))
        if not (address.value or vendor.origin):
            raise _unset(vendor, "address", vendor.addresses[0], "base_url")
        region = _region(sources) if vendor is BEDROCK else ""
        usual = vendor.origin.format(region=region)
        url = api_root(vendor, address.value or usual, address.name)
        host = urlsplit(url).hostname or ""
        aws = _aws_login(region, login) if vendor is BEDROCK and not key.value else None
        needs_key = host == urlsplit(usual).hostname or host.endswith(".azure.com")
        if needs_key and not (key.value or headers or aws or vendor.is_self_hosted):
            raise _unset(vendor, "key", vendor.keys[0], "api_key")
        wire = _wire(vendor, host, _find(sources, ("api",)).value)
        if vendor is AZURE and isinstance(wire, Chat):
            url, wire = _dated(url, wire, _find(sources, _AZURE_VERSION).value)
        headers = _key_header(vendor, key) | headers
        is_free = vendor.is_self_hosted and host != "ollama.com"
        return Account(vendor, url, key.value, wire, is_free, tuple(sorted(headers.items())), aws)

    def _sources(self, vendor: Vendor, entry: AccountSpec | None) -> list[Source]:
        """The first that has a setting decides."""
        server = vars(self.server)
        if VENDORS.get(self.named) is not vendor:
            server = {name: value for name, value in server.items() if name not in _GENERIC}
        names = (name for name in self.environ if name.startswith(VARIABLE_PREFIXES))
        return [vars(entry) if entry else {}, {name: self.environ[name] for name in names}, server]


def foreign_keys(vendor: Vendor, entry: AccountSpec) -> list[str]:
    """Those of a pool entry that are some other vendor's."""
    named = entry.model_fields_set.intersection(AccountSpec.model_fields).difference(_GENERIC)
    return sorted(key for key in named if not key.startswith(vendor.name.replace("-", "_")))


def connect(account: Account, silence_seconds: float) -> Remote:
    return Remote(endpoint_of(account, silence_seconds), account.wire)


def endpoint_of(account: Account, silence_seconds: float) -> Endpoint:
    query = parse_qsl(urlsplit(account.url).query)
    values = [value for name, value in (*account.headers, *query) if name != "api-version"]
    return Endpoint(
        account.vendor.name,
        account.url,
        silence_seconds,
        {**account.wire.headers, **dict(account.headers)},
        # A server may repeat a credential without its scheme.
        [account.key, *values, *(value.rpartition(" ")[2] for value in values)],
        AwsSigner(account.aws) if account.aws else None,
    )


def _find(sources: Iterable[Source], names: Sequence[str]) -> _Found:
    for source in sources:
        for name in names:
            if value := (source.get(name) or "").strip():
                return _Found(name, value)
    return _Found()


def _unset(vendor: Vendor, what: str, variable: str, key: str) -> ProviderError:
    return ProviderError(
        Fault.SETUP,
        f'the provider "{vendor.name}" has no {what}. Set {variable}, '
        f"or `{key}` beside its name in the server's settings.",
    )


def _key_header(vendor: Vendor, key: _Found) -> dict[str, str]:
    if not _PRINTABLE.fullmatch(key.value):
        problem = f"{key.name} has a line break or another character of no key. Copy it again."
        raise ProviderError(Fault.SETUP, problem)
    if vendor.key_header and key.name not in vendor.tokens:
        return {vendor.key_header: key.value} if key.value else {}
    return {"authorization": f"Bearer {key.value}"} if key.value else {}


def _custom_headers(vendor: Vendor, sources: Sequence[Source]) -> dict[str, str]:
    names = ("litellm_extra_headers", "headers") if vendor is LITELLM else ("headers",)
    return {
        header.lower(): value.strip()
        for source in reversed(sources)
        for name in names
        for header, value in source.get(name, {}).items()
    }


def _wire(vendor: Vendor, host: str, api: str) -> Wire:
    if not isinstance(vendor.wire, Chat):
        if api:
            problem = f'the provider "{vendor.name}" has only one API. Remove `api`.'
            raise ProviderError(Fault.SETUP, problem)
        return vendor.wire
    is_openai = vendor is OPENAI and f".{host}".endswith(".api.openai.com")
    if api == "responses" or (is_openai and not api):
        return Responses()
    if vendor is not OPENAI:
        return vendor.wire
    if is_openai or host.endswith(".azure.com"):
        return Chat(dialects.OPENAI if is_openai else dialects.AZURE)
    known = (each.wire for each in VENDORS.values() if each.origin == f"https://{host}")
    return next((wire for wire in known if isinstance(wire, Chat)), vendor.wire)


def _dated(url: str, wire: Chat, version: str) -> tuple[str, Chat]:
    """Azure's older API, which is asked for by naming a date."""
    root, _, query = url.partition("?")
    if "api-version=" not in query and version:
        query = "&".join(filter(None, (query, f"api-version={quote(version, safe='')}")))
    if not re.search(r"api-version=\d", query):
        return url, wire
    return f"{root.removesuffix('/v1')}?{query}", Chat(wire.dialect, by_deployment=True)


def _region(sources: Sequence[Source]) -> str:
    region = _find(sources, _AWS_REGION)
    if not re.fullmatch(r"[a-z0-9-]{0,40}", region.value):
        raise ProviderError(Fault.SETUP, f"{region.name} must look like us-west-2.")
    return region.value or "us-west-2"


def _aws_login(region: str, source: Sequence[Source]) -> AwsLogin:
    if find_spec("botocore") is None:
        raise ProviderError(
            Fault.SETUP,
            'the provider "bedrock" needs AWS_BEARER_TOKEN_BEDROCK, or botocore to sign with AWS '
            "credentials. Run `pip install 'treadle[bedrock]'`.",
        )
    profile, key_id, secret, token = (
        _find(source, names) for names in (_AWS_PROFILE, _AWS_KEY_ID, _AWS_SECRET, _AWS_TOKEN)
    )
    if key_id.value and not secret.value:
        missing = _AWS_SECRET[_AWS_KEY_ID.index(key_id.name)]
        raise ProviderError(Fault.SETUP, f"{key_id.name} is set. Set {missing} too.")
    for each in (key_id, token):
        _key_header(BEDROCK, each)  # they go in headers
    return AwsLogin(region, profile.value, key_id.value, secret.value, token.value)
