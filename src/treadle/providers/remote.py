"""A provider at the other end of HTTP: the one loop that sends and reads every wire format."""

import dataclasses
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from msgspec.structs import replace

from treadle.core.errors import Fault, ProviderError
from treadle.core.logs import log
from treadle.core.model import Message, ModelEvent, ModelRequest, ModelSettings
from treadle.providers.answer import Answer
from treadle.providers.concessions import Concessions
from treadle.providers.failures import TAKES_NO_TOOLS
from treadle.providers.http import Endpoint
from treadle.providers.wires import history
from treadle.providers.wires.base import Wire
from treadle.providers.wires.schemas import with_own_names

_IN_PROMPT = "the model takes no tools, so they go in its prompt"
_MAX_MODELS = 1024
_MAX_CONCESSIONS = 6  # in one call
# No chat template opens a <think> for these, so a closing tag is part of their answer.
_CLOSED_MODEL = re.compile(r"claude|gemini|nova|gpt-\d|\bo\d", re.IGNORECASE)
_ABOUT_REASONING = re.compile(
    r"thinking|signature|reasoning|encrypted|different conversation|\brs_", re.IGNORECASE
)


@dataclass(slots=True)
class _Known:
    """What calls have shown about one model."""

    concessions: Concessions
    drops_tools: bool | None = None  # None until the server has been asked
    ends_with_lone_tag: bool = False  # its last reasoning did
    warned: set[str] = field(default_factory=set)


class Remote:
    def __init__(self, endpoint: Endpoint, wire: Wire) -> None:
        self.endpoint, self.wire = endpoint, wire
        self._models: dict[str, _Known] = {}

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        known = self._known(request.settings.model)
        if request.tools and request.settings.tool_calls != "prompt":
            await self._check_tools(known, request.settings)
        concessions, refused, made = known.concessions, list[Message](), 0
        while True:
            unsent = concessions.unsent(request.settings)
            sent, wire = concessions.apply(request, unsent), concessions.wire
            reader = wire.reader(self.endpoint, sent)
            answer = Answer(
                parse_calls=bool(request.tools and not sent.tools),
                expect_lone_tag=known.ends_with_lone_tag,
                allow_lone_tag=not _CLOSED_MODEL.search(request.settings.model),
            )
            is_accepted = False
            try:
                async with aclosing(self.endpoint.post(*wire.encode(sent))) as chunks:
                    async for chunk in chunks:
                        is_accepted = True
                        if text := reader.feed(chunk):  # deltas that arrive together stay so
                            for event in answer.feed(text):
                                yield event
                has_deltas = request.watched or answer.taken
                events, reply = answer.finish(reader.finish())
                break
            except ProviderError as error:
                if is_accepted and not error.is_about_request:
                    error.output_tokens = reader.rough_output()
                if answer.taken or (made := made + 1) > _MAX_CONCESSIONS:
                    raise
                if more := concessions.after(error, sent):
                    concessions = more
                elif _may_be_about_reasoning(error) and (echoed := history.echoed(sent)):
                    refused, request = echoed, history.without_echo(request)
                else:
                    raise
        if made or unsent:
            _report(known, concessions, request, unsent, refused)
        if made:
            known.concessions = concessions
            history.never_echo(refused)
        known.ends_with_lone_tag = answer.found_lone_tag
        if wire.argument_names and sent.tools:
            calls = (with_own_names(call, sent.tools, wire.argument_names) for call in reply.calls)
            reply = replace(reply, calls=tuple(calls))
        for event in events if has_deltas else ():
            yield event
        yield reply

    async def aclose(self) -> None:
        await self.endpoint.aclose()

    async def _check_tools(self, known: _Known, settings: ModelSettings) -> None:
        if known.drops_tools is None:
            known.drops_tools = await self.wire.drops_tools(self.endpoint, settings.model)
            if known.drops_tools:
                log.info(_IN_PROMPT, model=f"{settings.provider}/{settings.model}")
        if known.drops_tools and settings.tool_calls == "native":
            raise ProviderError(Fault.BAD_REQUEST, f"The {self.endpoint.label} {TAKES_NO_TOOLS}")
        if known.drops_tools:
            known.concessions = dataclasses.replace(known.concessions, tools_in_prompt=True)

    def _known(self, model: str) -> _Known:
        if not model:
            problem = f"The {self.endpoint.label} has no default model. Set `llm.model`"
            raise ProviderError(Fault.SETUP, problem)
        if (known := self._models.get(model)) is None:
            if len(self._models) >= _MAX_MODELS:
                del self._models[next(iter(self._models))]
            known = self._models[model] = _Known(Concessions(self.wire))
        return known


def _report(
    known: _Known,
    now: Concessions,
    request: ModelRequest,
    unsent: list[str],
    refused: list[Message],
) -> None:
    model = f"{request.settings.provider}/{request.settings.model}"
    if now.tools_in_prompt and not known.concessions.tools_in_prompt:
        log.info(_IN_PROMPT, model=model)
    if now.schemas_in_prompt - known.concessions.schemas_in_prompt:
        log.info("the model refuses the output schema, so it goes in its prompt", model=model)
    if news := sorted(set(unsent) - known.warned):
        log.warning(
            "the model refuses these settings, so they are left out", model=model, keys=news
        )
        known.warned.update(news)
    if refused:
        log.warning("the model refused its earlier reasoning, so it is left out", model=model)


def _may_be_about_reasoning(error: ProviderError) -> bool:
    said = error.message.removeprefix(error.problem)
    return error.fault in (Fault.BAD_REQUEST, Fault.SETUP) and bool(_ABOUT_REASONING.search(said))
