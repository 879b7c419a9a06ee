"""A real provider over a client that answers with given bytes, in given pieces."""

import json
import struct
import zlib

import httpx

from treadle.core.model import Delta, Message, ModelRequest, ModelSettings, Origin, Waiting
from treadle.providers.accounts import VENDORS, Accounts, connect
from treadle.spec.accounts import AccountSpec

KEY = "sk-never-to-be-printed"
NOWHERE = "http://127.0.0.1:1"  # never called


def account_of(vendor, **keys):
    keys = {"base_url": NOWHERE, "api_key": KEY} | keys
    if vendor == "responses":
        vendor, keys["api"] = "openai", "responses"
    return Accounts(AccountSpec(), "", {}).account(VENDORS[vendor], AccountSpec(**keys))


class _Response:
    """What the provider uses of aiohttp's."""

    def __init__(self, status, body, size, headers=()):
        self.status, self.headers, self.content = status, dict(headers), self
        self._pieces = (body[at : at + size] for at in range(0, len(body), size))

    async def readany(self):
        return next(self._pieces, b"")

    def release(self):
        self._pieces.close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.release()


class _Client:
    def __init__(self, answer):
        self._answer = answer

    async def request(self, method, url, *, headers, data, **_):
        return self._answer(httpx.Request(method, str(url), headers=dict(headers), content=data))


class Vendor:
    """Each answer is a body, or (status, body), or (status, body, headers). The last repeats."""

    def __init__(self, vendor, *answers, piece=2**20, model="m", **keys):
        self.account, self.model = account_of(vendor, **keys), model
        self.answers, self.piece, self.requests = list(answers), piece, []
        self.provider = connect(self.account, 10)
        self.provider.endpoint._client = _Client(self._answer)

    @property
    def bodies(self):
        return [json.loads(request.content) for request in self.requests]

    def _answer(self, request):
        if request.url.path == "/props":  # as an older llama-server answers
            return _Response(404, b"", 1)
        self.requests.append(request)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        status, body, *headers = answer if isinstance(answer, tuple) else (200, answer)
        body = body if isinstance(body, str | bytes) else json.dumps(body)
        body = body if isinstance(body, bytes) else body.encode()
        return _Response(status, body, self.piece, *headers)

    def request(self, *messages, tools=(), watched=True, intact_from=0, **settings):
        return ModelRequest(
            ModelSettings(self.account.vendor.name, self.model, **settings),
            "Be brief.",
            messages or [Message("user", "Hi")],
            tools,
            watched,
            cache_key="frame",
            intact_from=intact_from,
        )

    async def ask(self, *messages, **keys):
        """The reply. What a caller saw of it must be its text."""
        request = self.request(*messages, **keys)
        *self.events, reply = [event async for event in self.provider.stream(request)]
        shown = ""
        for event in self.events:
            assert isinstance(event, Delta | Waiting)
            shown = shown + event.text if isinstance(event, Delta) else ""
        assert shown == reply.text or not (request.watched or self.events)
        return reply

    async def sent(self, *messages, **keys):
        await self.ask(*messages, **keys)
        return self.bodies[-1]

    def said(self, reply):
        """The reply as a later request has it."""
        origin = Origin(self.account.vendor.name, self.model, reply.reasoning, reply.opaque)
        return Message("assistant", reply.text, reply.calls, origin=origin)


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def chat(*deltas, end="data: [DONE]\n\n"):
    return sse(*({"choices": [{"delta": delta}]} for delta in deltas)) + end


def frame(kind, payload, header=":event-type"):
    headers = bytes([len(header)]) + header.encode() + struct.pack(">BH", 7, len(kind))
    headers, body = headers + kind.encode(), json.dumps(payload).encode()
    prelude = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    data = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return data + struct.pack(">I", zlib.crc32(data))


def _block(index, block, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}


def _done(**item):
    return {"type": "response.output_item.done", "item": item}


def _delta(index, **delta):
    return "contentBlockDelta", {"contentBlockIndex": index, "delta": delta}


def _parts(*parts, **keys):
    return {"candidates": [{"content": {"parts": parts}, **keys}]}


def _function(name, arguments, **keys):
    return {"function": {"name": name, "arguments": arguments}, **keys}


# One reply in each format: "Hm." signed with SIGNED, then "Voilà 😀", then f({"x": 1}) and g({}).
EVENTS = {
    "anthropic": [
        {
            "type": "message_start",
            "message": {
                "usage": {
                    "input_tokens": 5,
                    "output_tokens": 1,
                    "cache_read_input_tokens": 3,
                    "cache_creation_input_tokens": 2,
                }
            },
        },
        *_block(
            0,
            {"type": "thinking", "thinking": ""},
            {"type": "thinking_delta", "thinking": "Hm."},
            {"type": "signature_delta", "signature": "SIGNED"},
        ),
        *_block(1, {"type": "text", "text": ""}, {"type": "text_delta", "text": "Voilà 😀"}),
        *_block(
            2,
            {"type": "tool_use", "id": "a", "name": "f", "input": {}},
            {"type": "input_json_delta", "partial_json": '{"x":'},
            {"type": "input_json_delta", "partial_json": " 1}"},
        ),
        *_block(3, {"type": "tool_use", "id": "b", "name": "g", "input": {}}),
        {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ],
    "responses": [
        _done(
            type="reasoning",
            id="rs_1",
            encrypted_content="SIGNED",
            summary=[{"type": "summary_text", "text": "Hm."}],
        ),
        {"type": "response.output_text.delta", "delta": "Voilà 😀"},
        _done(
            type="message",
            id="msg_1",
            phase="commentary",
            content=[{"type": "output_text", "text": "Voilà 😀"}],
        ),
        _done(type="function_call", id="fc_1", call_id="a", name="f", arguments='{"x": 1}'),
        _done(type="function_call", id="fc_2", call_id="b", name="g", arguments="{}"),
        {
            "type": "response.completed",
            "response": {
                "usage": {
                    "input_tokens": 10,
                    "output_tokens": 7,
                    "input_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 2},
                }
            },
        },
    ],
    "openrouter": [
        *(
            {"choices": [{"delta": delta}]}
            for delta in (
                {"reasoning": "Hm.", "reasoning_details": [{"text": "Hm.", "index": 0}]},
                {"reasoning_details": [{"signature": "SIGNED", "index": 0}]},
                {"content": "Voilà 😀"},
                {"tool_calls": [_function("f", '{"x": 1}', id="a"), _function("g", "", id="b")]},
            )
        ),
        {
            "choices": [{"delta": {}, "finish_reason": "tool_calls"}],
            "usage": {
                "prompt_tokens": 10,
                "completion_tokens": 7,
                "prompt_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 2},
            },
        },
    ],
    "gemini": [
        _parts({"text": "Hm.", "thought": True}, {"text": "Voilà"}),
        _parts(
            {"text": " 😀"},
            {
                "functionCall": {"name": "f", "id": "a", "args": {"x": 1}},
                "thoughtSignature": "SIGNED",
            },
            {"functionCall": {"name": "g", "id": "b"}},
        ),
        _parts({"text": ""}, finishReason="STOP")
        | {
            "usageMetadata": {
                "promptTokenCount": 10,
                "candidatesTokenCount": 5,
                "thoughtsTokenCount": 2,
                "cachedContentTokenCount": 3,
            }
        },
    ],
    "ollama": [
        {"message": {"thinking": "Hm."}},
        {"message": {"content": "Voilà 😀", "tool_calls": [_function("f", {"x": 1}, id="a")]}},
        {"message": {"tool_calls": [_function("g", {}, id="b")]}},
        {"done": True, "prompt_eval_count": 10, "eval_count": 7},
    ],
    "bedrock": [
        _delta(0, reasoningContent={"text": "Hm."}),
        _delta(0, reasoningContent={"signature": "SIGNED"}),
        _delta(1, text="Voilà 😀"),
        _delta(2, toolUse={"toolUseId": "a", "name": "f"}),
        _delta(2, toolUse={"input": '{"x": 1}'}),
        (
            "contentBlockStart",
            {"contentBlockIndex": 3, "start": {"toolUse": {"toolUseId": "b", "name": "g"}}},
        ),
        ("messageStop", {"stopReason": "tool_use"}),
        (
            "metadata",
            {
                "usage": {
                    "inputTokens": 5,
                    "outputTokens": 7,
                    "cacheReadInputTokens": 3,
                    "cacheWriteInputTokens": 2,
                }
            },
        ),
    ],
}


def stream_of(vendor, events=None):
    vendor = vendor if vendor in EVENTS else "openrouter"
    events = EVENTS[vendor] if events is None else events
    if vendor == "bedrock":
        return b"".join(frame(*event) for event in events)
    if vendor == "ollama":
        return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events).encode()
    return sse(*events).encode()


def answering(vendor, *refusals, **keys):
    return Vendor(vendor, *refusals, stream_of(vendor), **keys)
