"""Calling models: the one place, so what they were sent, cost and did is always known."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from treadle.context.frame import Frame
from treadle.core.entries import FailedCall, SideCall
from treadle.core.errors import Fault, ProviderError, TreadleError
from treadle.core.logs import log
from treadle.core.model import Delta, Finished, ModelRequest, Usage, Waiting, rough_tokens
from treadle.providers.model import Model
from treadle.providers.pacing import QueueFull
from treadle.runtime.breakers import Breakers
from treadle.runtime.models.budgets import UNKNOWN_PRICE, Budgets
from treadle.runtime.models.payer import Payer
from treadle.store.agents import SqlAgentStore

T = TypeVar("T")
C = TypeVar("C")
_MODELS_REMEMBERED = 1_000


class Listener(Protocol):
    def add_text(self, text: str) -> None: ...

    def announce(self, event: Waiting) -> None: ...


class LastCall(Struct, frozen=True):
    at: float
    seconds: float
    problem: str


class Answer(NamedTuple):
    finished: Finished
    duration_ms: int
    first_text_ms: int | None


@dataclass(slots=True)
class _Try:
    """One request to the provider, of which a call may make several."""

    began: float
    tokens: int = 0  # streamed so far
    first_text_ms: int | None = None

    @property
    def ms(self) -> int:
        return max(int((time.monotonic() - self.began) * 1000), 0)


class ModelCalls:
    def __init__(self, store: SqlAgentStore, budgets: Budgets) -> None:
        self._store, self._budgets = store, budgets
        self._stored: WeakSet[Frame] = WeakSet()
        self._breakers = Breakers()
        self.last_calls: OrderedDict[str, LastCall] = OrderedDict()  # by the model's label

    async def keep(self, frame: Frame) -> None:
        """Before a call, so that its reply's hash always leads somewhere."""
        if frame not in self._stored:
            await self._store.save_blobs(frame.blobs)
            self._stored.add(frame)

    @asynccontextmanager
    async def calling(
        self, payer: Payer, model: Model, request: ModelRequest, listener: Listener | None = None
    ) -> AsyncIterator[Answer]:
        """The block stores the answer's usage. That of failed tries is stored here."""
        budgets = self._budgets
        async with (
            budgets.allowing(payer, model, request) if budgets.apply_to(payer) else nullcontext()
        ):
            yield await self._answer(payer, model, request, listener)

    async def side_call(
        self, payer: Payer, model: Model, request: ModelRequest, listener: Listener | None = None
    ) -> Answer:
        async with self.calling(payer, model, request, listener) as answer:
            usage, settings = answer.finished.usage, model.settings
            what = payer.purpose, settings.provider, settings.model
            await payer.record(SideCall(*what, usage, model.cost(usage), answer.duration_ms))
        return answer

    async def first_that_works(
        self,
        candidates: Sequence[C],
        model_of: Callable[[C], Model],
        attempt: Callable[[C], Awaitable[T]],
        listener: Listener | None = None,
    ) -> T:
        if len(candidates) == 1:
            return await attempt(candidates[0])
        failures: list[ProviderError] = []
        for candidate in self._in_order(candidates, model_of):
            if failures:
                why, label = failures[-1].problem.rstrip("."), model_of(candidate).label
                log.info("failing over", to=label, why=why)
                if listener:
                    listener.announce(Waiting(f"{why}. Trying {label}."))
            try:
                return await attempt(candidate)
            except ProviderError as error:
                if error.is_about_request and not failures:
                    raise
                failures.append(error)
            except TreadleError as error:
                if error.cause != UNKNOWN_PRICE:
                    raise
                failures.append(ProviderError(Fault.SETUP, error.message))
        raise _all_of(failures)

    def _in_order(self, candidates: Sequence[C], model_of: Callable[[C], Model]) -> Iterator[C]:
        """Those that keep failing come last. Asking a breaker may use up its one try, so late."""
        resting = []
        for candidate in candidates:
            model = model_of(candidate)
            if self._breakers.wait_for(model.scope, model.spec.rate_limit):
                resting.append(candidate)
            else:
                yield candidate
        yield from resting

    async def _answer(
        self, payer: Payer, model: Model, request: ModelRequest, listener: Listener | None
    ) -> Answer:
        began, finished, now = time.time(), None, _Try(time.monotonic())
        try:
            async with aclosing(model.provider.stream(request)) as events:
                async for event in events:
                    if isinstance(event, Delta):
                        if now.first_text_ms is None:
                            now.first_text_ms = now.ms
                        now.tokens += rough_tokens(event.text)
                        if listener:
                            listener.add_text(event.text)
                    elif isinstance(event, Waiting):
                        failed, now = now, _Try(time.monotonic() + event.seconds)
                        if event.after:
                            await payer.record(_failed(payer, model, request, failed, event.after))
                        if listener:
                            listener.announce(event)
                    else:
                        finished = event
        except ProviderError as error:
            if not (error.is_about_request or isinstance(error, QueueFull)):
                self._note(model, began, error.problem)
            await payer.record(_failed(payer, model, request, now, error))
            raise
        except asyncio.CancelledError:
            # The provider bills for it, so cancelling must be no way round a budget.
            if time.monotonic() >= now.began and not model.is_human:
                with suppress(TreadleError):
                    await payer.record(_failed(payer, model, request, now, None))
            raise
        self._note(model, began, "")
        assert finished is not None, "a provider ends with Finished or raises"
        return Answer(_with_usage(finished, model, request), now.ms, now.first_text_ms)

    def _note(self, model: Model, began: float, problem: str) -> None:
        if not model.is_human:  # one who says no is not out of order
            self._breakers.record(model.scope, is_fault=bool(problem))
        self.last_calls[model.label] = LastCall(began, time.time() - began, problem)
        self.last_calls.move_to_end(model.label)
        if len(self.last_calls) > _MODELS_REMEMBERED:  # callers can name any model
            self.last_calls.popitem(last=False)


def _with_usage(finished: Finished, model: Model, request: ModelRequest) -> Finished:
    """A server that reports no usage must not be free of every budget."""
    if finished.usage.total or model.is_human:
        return finished
    written = finished.text, finished.reasoning, *(call.arguments for call in finished.calls)
    usage = Usage(request.rough_tokens(), sum(map(rough_tokens, written)), is_estimate=True)
    return replace(finished, usage=usage)


def _failed(
    payer: Payer, model: Model, request: ModelRequest, tried: _Try, error: ProviderError | None
) -> FailedCall:
    written = (error and error.output_tokens) or tried.tokens
    is_billed = written or not error or error.output_tokens is not None
    usage = Usage(request.rough_tokens(), written, is_estimate=True) if is_billed else Usage()
    return FailedCall(
        payer.purpose,
        model.settings.provider,
        model.settings.model,
        error.cause if error else "cancelled",
        error.problem if error else "The call was cancelled",
        usage,
        model.cost(usage) if is_billed else 0.0,
        tried.ms,
    )


def _all_of(failures: Sequence[ProviderError]) -> ProviderError:
    """If any may pass, so may the whole."""
    chosen = next((each for each in failures if each.may_pass), failures[0])
    problems = "; ".join(f"({n}) {each.problem.rstrip('.')}" for n, each in enumerate(failures, 1))
    said = "; ".join(
        f"({number}) {each.said}" for number, each in enumerate(failures, 1) if each.said
    )
    return ProviderError(chosen.fault, f"Every model failed. {problems}", said=said)
