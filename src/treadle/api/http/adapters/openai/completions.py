"""POST /v1/chat/completions."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, contextmanager
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.api.http.adapters import turns, wire
from treadle.api.http.adapters.openai import replies
from treadle.api.http.adapters.openai.requests import Chat, read_chat
from treadle.api.http.adapters.openai.transcript import Transcript
from treadle.api.http.decoding import by_size
from treadle.api.rpcs.calls import Call
from treadle.api.rpcs.questions import checked, traceparent_of
from treadle.api.rpcs.weave import owned_by_call
from treadle.api.surface import Surface
from treadle.core.entries import Asked, Entry
from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.records import digest_of
from treadle.runtime.managing.histories import Histories
from treadle.runtime.turn import Turn

_REMEMBERED = 20_000
_NAMES_SHOWN = 30


class Completions:
    def __init__(self, surface: Surface) -> None:
        self._surface, self._histories = surface, Histories(surface.engine)
        # Requests with no key whose turn runs, or has run a tool.
        self._unrepeatable: OrderedDict[tuple[str, str, str], None] = OrderedDict()

    async def create(self, request: Request, call: Call) -> ASGIApp:
        data = await request.body()
        chat, digest = await by_size(len(data), lambda: (read_chat(data), digest_of(data)))
        named = _session_named(call)
        _warn(call, chat, named)
        sent = call.owner, named, digest
        if request.headers.get("x-stainless-retry-count", "0") != "0":
            self._refuse_repeat(sent, call)
        turn = await self._submit(call, chat, named)
        with ExitStack() as held:
            held.enter_context(owned_by_call(turn))
            held.enter_context(self._noting(sent, turn))
            await turn.require_stored()
            call.facts["session_id"] = turn.session.id
            answer = _Answer(self._surface, call, chat, turn, None if named else self._histories)
            return _holding(await answer.response(), held.pop_all())

    async def _submit(self, call: Call, chat: Chat, session_id: str) -> Turn:
        agent = await turns.agent_named(self._surface, call, chat.model)
        question = msgspec.structs.replace(
            chat.question, key=call.idempotency_key, traceparent=traceparent_of(call)
        )
        checked(question, "The last message")
        if not session_id:
            return await self._histories.submit(call.owner, agent.id, chat.history, question)
        return await self._surface.engine.runtime.submit(
            call.owner, call.session(session_id).id, agent.id, question, watched=True
        )

    def _refuse_repeat(self, sent: tuple[str, str, str], call: Call) -> None:
        """OpenAI's SDKs retry a lost connection by themselves, and send no key."""
        if sent in self._unrepeatable and not call.idempotency_key:
            raise TreadleError(
                Code.ALREADY_EXISTS,
                "This is the client's retry of a request whose tools may have run, so it is not "
                "run again. Send an Idempotency-Key header, and a retry gets the first answer.",
                "repeated_request",
            )

    @contextmanager
    def _noting(self, sent: tuple[str, str, str], turn: Turn) -> Iterator[None]:
        self._unrepeatable[sent] = None
        if len(self._unrepeatable) > _REMEMBERED:
            self._unrepeatable.popitem(last=False)
        try:
            yield
        finally:
            reply = turn.progress.last_reply
            if not (turn.progress.tools.executions or (reply and reply.calls)):
                self._unrepeatable.pop(sent, None)


class _Answer(Struct, frozen=True):
    surface: Surface
    call: Call
    chat: Chat
    turn: Turn
    histories: Histories | None  # if the client keeps the history

    async def response(self) -> ASGIApp:
        """A plain one sends nothing to keep alive, as an SDK takes any 200 for an answer."""
        turn, pulse = self.turn, turns.pulse_seconds(self.surface)
        headers = replies.headers_of(self.call)
        if self.chat.is_streamed:
            return wire.event_stream(self._chunks(), pulse, headers)
        async with aclosing(turns.follow(self.surface, self.call, turn)) as events:
            async for _ in events:
                pass
        turn.raise_if_failed()
        await self._remember(turn.progress.answer)
        return wire.as_json(replies.completion(turn, self.chat.model), headers=headers)

    async def _chunks(self) -> wire.Pieces:
        turn, transcript = self.turn, Transcript()
        yield self._chunk({"role": "assistant", "content": ""})
        try:
            async for event in turns.follow(self.surface, self.call, turn):
                if isinstance(event, Entry) and isinstance(asked := event.body, Asked):
                    yield self._chunk({"reasoning_content": f"{turns.waiting_note(asked)}\n"})
                # A program reads an answer that has a schema, so nothing else may be in it.
                # And one with a made-up id must not be seen before it is sent back.
                agent = turn.agent
                is_held = (
                    not agent or agent.model.settings.output_schema or agent.spec.answer_checks.ids
                )
                text = "" if is_held else transcript.tell(event)
                yield self._chunk({"content": text}) if text else b""
            turn.raise_if_failed()
            if text := transcript.settle(turn.progress.answer):
                yield self._chunk({"content": text})
            await self._remember(transcript.text)
        except Exception as error:
            yield wire.event(replies.error_reply(error, self.call)[1])
            return
        yield self._chunk({}, replies.finish_reason(turn))
        if self.chat.wants_usage:
            yield wire.event(replies.usage_chunk(turn, self.chat.model))
        yield b"data: [DONE]\n\n"

    def _chunk(self, delta: replies.Json, finish: str | None = None) -> bytes:
        return wire.event(replies.chunk(self.turn, self.chat.model, delta, finish))

    async def _remember(self, answer: str) -> None:
        if self.histories:
            await self.histories.remember(self.chat.history, self.turn, answer)


def _session_named(call: Call) -> str:
    given = call.metadata.get("x-session-id") or call.metadata.get("session-id", "")
    try:
        return unquote(given, errors="strict")
    except UnicodeDecodeError:
        raise invalid("X-Session-Id is not percent-encoded UTF-8.") from None


def _holding(response: ASGIApp, held: ExitStack) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with held:
            await response(scope, receive, send)

    return respond


def _warn(call: Call, chat: Chat, session_id: str) -> None:
    if chat.ignored:
        names = ", ".join(quote(name[:40]) for name in chat.ignored[:_NAMES_SHOWN])
        call.warn(f"no effect, as the agent's file decides: {names}")
    if session_id and chat.history.exchanges:
        call.warn("the session is the history, so only the last user message was read")
