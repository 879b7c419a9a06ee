"""The vendors that we can call, and this server's account with each."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Provider
from treadle.providers.chat_completions import ChatCompletions
from treadle.providers.http import Endpoint
from treadle.spec.accounts import AccountSpec


@dataclass(frozen=True)
class Vendor:
    name: str
    default_model: str
    catalogue_id: str = ""  # in genai-prices
    sees_images: bool = True


VENDORS: Mapping[str, Vendor] = {  # also under their other names
    "openai": Vendor("openai", "gpt-5.4-mini", "openai"),
    "ollama": Vendor("ollama", "llama3.1:8b"),
    "anthropic": Vendor("anthropic", "claude-sonnet-4-6", "anthropic"),
}


@dataclass(frozen=True)
class Account:
    """Equal accounts share their connections and their quota."""

    vendor: Vendor
    url: str
    key: str = field(repr=False)
    is_free: bool = False  # the operator's own machine does the work


@dataclass(frozen=True)
class Accounts:
    server: AccountSpec
    named: str  # the vendor that the server's `base_url` and `api_key` are for
    environ: Mapping[str, str]

    def first_configured(self) -> str:
        """A vendor whose key or address is set, or none."""
        return "openai" if {"OPENAI_API_KEY", "OPENAI_BASE_URL"} & self.environ.keys() else ""

    def default_model(self, vendor: Vendor, entry: AccountSpec | None) -> str:
        return getattr(entry or self.server, f"{vendor.name}_model", "") or vendor.default_model

    def account(self, vendor: Vendor, entry: AccountSpec | None) -> Account:
        """With a pool entry's keys first. Connects to nothing. Raises ProviderError."""
        url = (entry and entry.base_url) or self.environ.get("OPENAI_BASE_URL")
        if not url or vendor.name != "openai":
            raise ProviderError(Fault.SETUP, f'the provider "{vendor.name}" has no key.')
        return Account(vendor, url, self.environ.get("OPENAI_API_KEY", ""))


def connect(account: Account, silence_seconds: float) -> Provider:
    url = f"{account.url}/chat/completions"
    return ChatCompletions(Endpoint(account.vendor.name, url, account.key, silence_seconds))
