"""A Chat Completions server on loopback that says what a test tells it to."""

import asyncio
import inspect
import json
import random
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

from aiohttp import web

from treadle.context.render import without_stamp
from treadle.core.model import Message, ToolCall
from treadle.core.words import stems

_DIMENSIONS = 384


def call(name: str, arguments: Mapping[str, Any] | str | None = None) -> ToolCall:
    """A tool call for a Reply. Text is sent as it is, so it can be malformed."""
    return ToolCall(
        "", name, arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    )


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: Sequence[ToolCall] = ()
    finish_reason: str = ""  # default: what fits
    usage: Mapping[str, Any] | None = None  # default: a token for every four characters
    hold: asyncio.Event | None = None  # after the first word, wait for this
    reasoning: str = ""


@dataclass(frozen=True)
class Failure:
    status: int = 500
    message: str = "scripted failure"
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RecordedRequest:
    body: dict[str, Any]

    @property
    def system(self) -> str:
        return "".join(
            each["content"] for each in self.body["messages"] if each["role"] == "system"
        )

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [each for each in self.body["messages"] if each["role"] != "system"]

    @property
    def texts(self) -> list[str]:
        """Of the messages, without the time that the server puts before a user's."""
        messages = (Message(each["role"], _text(each)) for each in self.messages)
        return [without_stamp(message).text for message in messages]

    @property
    def tools(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.body.get("tools", ())]


Answer = str | ToolCall | Reply | Failure
Step = Answer | Callable[[RecordedRequest], Answer | Awaitable[Answer]]


class ScriptedModel:
    """Like real providers, it refuses a request whose tool calls and results do not pair up."""

    def __init__(self) -> None:
        self.requests: list[RecordedRequest] = []
        self.otherwise: Step = Failure(400, "The script has no more replies.")
        self.embedded: list[str] = []
        self.embed: Callable[[str], Sequence[float] | Failure] = word_vector
        self.url = ""
        self._script: deque[Step] = deque()
        self._call_ids = count(1)
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/embeddings", self._embeddings)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)

    def will(self, *steps: Step) -> None:
        """Each step answers one request. A function gets the request and returns the answer."""
        self._script.extend(steps)

    @property
    def unused(self) -> int:
        return len(self._script)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self._runner.cleanup()

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        request = RecordedRequest(await http.json())
        self.requests.append(request)
        answer = await self._answer(request)
        if isinstance(answer, Failure):
            return _refusal(answer)
        calls = [self._wire_call(index, each) for index, each in enumerate(answer.calls)]
        reason = answer.finish_reason or ("tool_calls" if calls else "stop")
        usage = answer.usage or {
            "prompt_tokens": len(await http.read()) // 4,
            "completion_tokens": len(answer.text) // 4 + 1,
        }
        thought = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        if not request.body.get("stream"):
            if answer.hold:
                await answer.hold.wait()
            message = {"role": "assistant", "content": answer.text, "tool_calls": calls}
            choice = {"message": message | thought, "finish_reason": reason}
            return web.json_response({"choices": [choice], "usage": usage})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionResetError):  # the server was killed, or gave up
            await response.prepare(http)
            if thought:
                await response.write(_event({"choices": [{"delta": thought}]}))
            for delta in _deltas(answer.text, calls):
                await response.write(_event({"choices": [{"delta": delta}]}))
                if answer.hold:
                    await answer.hold.wait()
            await response.write(_event({"choices": [{"delta": {}, "finish_reason": reason}]}))
            await response.write(_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return response

    async def _embeddings(self, http: web.Request) -> web.Response:
        texts = (await http.json())["input"]
        self.embedded += texts
        vectors = list(map(self.embed, texts))
        for failure in (each for each in vectors if isinstance(each, Failure)):
            return _refusal(failure)
        data = [{"index": index, "embedding": each} for index, each in enumerate(vectors)]
        return web.json_response({"data": data})

    async def _answer(self, request: RecordedRequest) -> Reply | Failure:
        if problem := _invalid(request.messages):
            return Failure(400, problem)
        step = self._script.popleft() if self._script else self.otherwise
        answer = step(request) if callable(step) else step
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, ToolCall):
            return Reply(calls=[answer])
        return Reply(answer) if isinstance(answer, str) else answer

    def _wire_call(self, index: int, call: ToolCall) -> dict[str, Any]:
        return {
            "index": index,
            "id": call.id or f"call_{next(self._call_ids)}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }


def word_vector(text: str) -> list[float]:
    """Texts are as near as they share words. A test makes synonyms by replacing words first."""
    vectors = [random.Random(stem).randbytes(_DIMENSIONS) for stem in set(stems(text)) or [""]]
    return [sum(column) - 127.5 * len(column) for column in zip(*vectors, strict=True)]


def _refusal(failure: Failure) -> web.Response:
    body = {"error": {"message": failure.message}}
    return web.json_response(body, status=failure.status, headers=failure.headers)


def _text(message: dict[str, Any]) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _deltas(text: str, calls: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    yield from ({"content": word} for word in re.findall(r"\S+\s*|\s+", text) or [""])
    yield from ({"tool_calls": [each]} for each in calls)


def _event(data: object) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _invalid(messages: list[dict[str, Any]]) -> str | None:
    awaited: list[str] = []
    for message in messages:
        if not _text(message).strip() and not message.get("tool_calls"):
            return "A message is blank."
        if message.get("tool_call_id") != (awaited.pop(0) if awaited else None):
            return "Each tool call needs one result, straight after it and in order."
        awaited += [each["id"] for each in message.get("tool_calls", ())]
    if awaited or not messages or messages[-1]["role"] == "assistant":
        return "The last message must be a user's or a tool's."
    return None if messages[0]["role"] == "user" else "The first message must be a user's."
