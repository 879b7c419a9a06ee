"""Ollama's own /api/chat, which refuses little and loses things in silence instead."""

import base64
import json

from aiohttp import web

from vendors import rules
from vendors.rules import demand, fields, one_of, some
from vendors.script import Call, Result, tokens
from vendors.server import Vendor, letters, pieces

_OPTIONAL = "tools stream think format options keep_alive truncate shift"
_KEPT = ("type", "description", "enum", "items", "anyOf", "properties", "required")
_ERRORS = {
    "auth": (401, "unauthorized."),
    "rate_limit": (429, "too many requests."),
    "overflow": (400, "the prompt is longer than the context length currently available"),
    "bad_request": (400, ""),
    "no_model": (404, "model not found, try pulling it first."),
    "passing": (503, "server busy, please try again. maximum pending requests exceeded."),
}


class Ollama(Vendor):
    stream_type = "application/x-ndjson"
    caching = ""
    echoes = False
    has_quota = False

    def admit(self, http, raw):
        demand(http.path == "/api/chat", f"no {http.path}", 404)
        self.demand_bearer(http)

    def read(self, seen, http):
        body = fields(seen.body, "model messages", _OPTIONAL)
        demand(body["model"] == self.model, "wrong model", 404)
        fields(body.get("options", {}), "", "num_ctx num_predict temperature top_p top_k stop")
        seen.is_streamed, seen.effort = body.get("stream", True), body.get("think")
        demand(seen.effort in (None, True, False, "low", "medium", "high", "max"), "invalid think")
        seen.shows_thoughts = seen.effort is not False
        seen.schema = body["format"] if isinstance(body.get("format"), dict) else None
        for tool in body.get("tools", ()):
            function = fields(
                fields(tool, "type function")["function"], "name parameters", "description"
            )
            rules.declare(seen, function["name"], _surviving(function["parameters"]))
            seen.add(tool)
        for message in some(body["messages"], "messages"):
            _read(seen, message)
            seen.add(message)
        rules.paired(seen.turns)

    def fits(self, seen):
        room = min(self.window, seen.body.get("options", {}).get("num_ctx", 4096))
        if seen.body.get("truncate", True):
            first = len(seen.tools) + bool(seen.system)
            while tokens(seen.blocks) > room and len(seen.turns) > 1:
                del seen.blocks[first : first + (len(seen.turns.pop(0).results) or 1)]
            return True
        return tokens(seen.blocks) <= room

    def call_id(self, call, index):
        return f"call_{letters(8)}"

    def whole(self, seen, say):
        message = {"content": say.text}
        if say.thought and seen.shows_thoughts:
            message["thinking"] = say.thought
        if say.calls:
            message["tool_calls"] = _calls(say)
        return self._line(message) | _ending(seen, say)

    def frames(self, seen, say):
        messages = [{"thinking": piece} for piece in pieces(say.thought * seen.shows_thoughts)]
        messages += [{"content": piece} for piece in pieces(say.text)]
        messages += [{"tool_calls": [call]} for call in _calls(say)]
        lines = [*map(self._line, messages), self._line({}) | _ending(seen, say)]
        return (json.dumps(line, ensure_ascii=False).encode() + b"\n" for line in lines)

    def _line(self, message):
        head = {"model": self.model, "created_at": "2026-01-01T00:00:00Z", "done": False}
        return head | {"message": {"role": "assistant", "content": ""} | message}

    def late_error(self):
        return b'{"error":"an error was encountered while running the model: unexpected EOF"}\n'

    def error(self, fail, detail):
        status, message = _ERRORS[fail.trouble]
        return web.json_response({"error": f"{message} {detail}".strip()}, status=status)


def _surviving(schema):
    kept = {key: schema[key] for key in _KEPT if key in schema}
    if "properties" in kept:
        kept["properties"] = {name: _surviving(each) for name, each in kept["properties"].items()}
    if "anyOf" in kept:
        kept["anyOf"] = list(map(_surviving, kept["anyOf"]))
    return kept


def _read(seen, message):
    fields(message, "role", "content thinking images tool_calls tool_name tool_call_id")
    role = one_of(message["role"], "system user assistant tool", "role")
    demand(isinstance(text := message.get("content", ""), str), "content must be a string")
    if role == "system":
        seen.system += text
        return
    turn = seen.turn(role, merge=role == "tool")
    if role == "tool":
        called = seen.turns[-2].calls[len(turn.results)]
        demand(message.get("tool_name") == called.name, "templates need a result's tool_name")
        turn.results.append(Result(message.get("tool_call_id", ""), text))
        return
    turn.texts += filter(None, [text])
    turn.thoughts += filter(None, [message.get("thinking")])
    turn.images += [base64.b64decode(each, validate=True) for each in message.get("images", ())]
    for call in message.get("tool_calls", ()):
        function = fields(fields(call, "function", "id")["function"], "name arguments", "index")
        arguments = rules.an_object(function["arguments"], "arguments")
        turn.calls.append(Call(function["name"], arguments, call.get("id", "")))


def _calls(say):
    return [
        {"id": call.id, "function": {"index": n, "name": call.name, "arguments": call.arguments}}
        for n, call in enumerate(say.calls)
    ]


def _ending(seen, say):
    counts = {"prompt_eval_count": seen.usage.input, "eval_count": seen.usage.output}
    return {"done": True, "done_reason": "length" if say.is_short else "stop"} | counts
