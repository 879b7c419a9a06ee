"""A model that is ready to be called, and the terms on which it is."""

from collections.abc import AsyncGenerator, Hashable
from dataclasses import dataclass

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import ModelEvent, ModelRequest, ModelSettings, Provider, Usage
from treadle.providers.accounts import Account
from treadle.providers.catalogue import Price
from treadle.spec.llm import ModelSpec

LOCAL, HUMAN = "local", "human"


@dataclass(frozen=True, eq=False)
class Model:
    provider: Provider
    settings: ModelSettings
    spec: ModelSpec  # with what it inherits from the pool and the server
    window: int
    price: Price | None  # None if it is unknown
    entry: str  # its name in the pool
    account: Account | None  # with a vendor that we know
    scope: Hashable  # the same for models that share a quota, and fail together
    problem: str | None  # why calls will fail

    @property
    def is_small(self) -> bool:
        """Such a model repeats whatever we add to its prompt, so we add as little as we can."""
        return self.settings.provider == LOCAL

    @property
    def is_human(self) -> bool:
        return self.settings.provider == HUMAN

    @property
    def label(self) -> str:
        return f"{self.settings.provider}/{self.settings.model}"

    @property
    def borrows_credentials(self) -> bool:
        """Whatever the machine may have, as the server's settings give none."""
        aws = self.account.aws if self.account else None
        return bool(aws and not (aws.profile or aws.key_id))

    def cautions(self) -> list[str]:
        """What works, but maybe not as its file expects."""
        unsent = self.account.unsent(self.settings) if self.account else []
        found = [f"{self.label} takes no {name}, so it is not sent." for name in unsent]
        limits = self.spec.rate_limit
        if limits.burst_capacity > 1 and not limits.requests_per_second:
            found.append('"burst_capacity" has no effect without "requests_per_second".')
        if self.borrows_credentials:
            found.append(
                'the provider "bedrock" has no key, and will look for this machine\'s own AWS '
                "credentials. Or set AWS_BEARER_TOKEN_BEDROCK, AWS_ACCESS_KEY_ID or AWS_PROFILE."
            )
        return found

    def cost(self, usage: Usage) -> float | None:
        return self.price(usage) if self.price else None


@dataclass(frozen=True)
class Unusable:
    problem: str

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        raise ProviderError(Fault.SETUP, f"The agent has no usable model: {self.problem}")
        yield

    async def aclose(self) -> None:
        pass
