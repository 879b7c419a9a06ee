"""Providers from other packages."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

import msgspec

from treadle.core import entry_points
from treadle.core.errors import Fault, ProviderError
from treadle.core.logs import log_bug
from treadle.core.model import Delta, Finished, ModelEvent, ModelRequest, Provider, Waiting
from treadle.core.text import well_formed

_LOOK_AT_LOG = "See the server's log"


@dataclass(frozen=True)
class ProviderOptions:
    """From the pool entry, or else the server's `llm` block, that names the provider."""

    name: str
    base_url: str
    api_key: str = field(repr=False)
    timeout_seconds: float


class Installed:
    """Holds a plug-in to the protocol, so that its bugs fail a call and spoil no session."""

    def __init__(self, options: ProviderOptions) -> None:
        """Blocks. Raises ProviderError."""
        self._options, self._label = options, f'provider "{options.name}"'
        try:
            self._provider: Provider = entry_points.load(entry_points.PROVIDERS, options.name)(
                options
            )
        except entry_points.PluginError as error:
            raise ProviderError(Fault.SETUP, str(error)) from None
        except ProviderError as error:
            raise self._without_key(error) from None
        except Exception as error:
            raise self._bug(error) from None

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        try:
            async with aclosing(self._provider.stream(request)) as events:
                async for event in events:
                    yield _checked(event)
                    if isinstance(event, Finished):
                        return
        except ProviderError as error:
            raise self._without_key(error) from None
        except Exception as error:
            raise self._bug(error) from None
        raise ProviderError(Fault.PASSING, f"The {self._label} cut its reply off")

    async def aclose(self) -> None:
        try:
            await self._provider.aclose()
        except Exception as error:
            log_bug("a provider did not close", error)

    def _bug(self, error: Exception) -> ProviderError:
        log_bug("a provider raised", error)
        problem = f"The {self._label} raised {type(error).__name__}. {_LOOK_AT_LOG}"
        return ProviderError(Fault.SETUP, problem)

    def _without_key(self, error: ProviderError) -> ProviderError:
        key = self._options.api_key
        problem, said = (
            well_formed(text.replace(key, "[key]") if key else text)
            for text in (error.problem, error.said)
        )
        return ProviderError(error.fault, problem, said=said, retry_after=error.retry_after)


def _checked(event: object) -> ModelEvent:
    """Raises unless it can be stored and read back."""
    match event:
        case Delta(text):
            return Delta(well_formed(text))
        case Waiting(reason):
            return Waiting(well_formed(reason))
        case Finished():
            return msgspec.json.decode(msgspec.json.encode(event), type=Finished)
    raise TypeError("a provider yields Delta, Waiting and Finished")
