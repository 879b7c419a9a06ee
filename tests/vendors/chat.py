"""Chat Completions, in each dialect."""

import json
import re
from itertools import pairwise

from aiohttp import web

from vendors import claude, rules
from vendors.chat_replies import chunks, completion
from vendors.dialects import DIALECTS, OPENAI_ERRORS
from vendors.rules import UnknownField, demand, fields, filled, matching, one_of, some
from vendors.script import Call, Result
from vendors.server import Vendor, letters, sse

_NO_MAX_TOKENS = (
    "Unsupported parameter: 'max_tokens' is not supported with this model. "
    "Use 'max_completion_tokens' instead."
)
_OPTIONAL = (
    "stream tools tool_choice parallel_tool_calls temperature top_p stop response_format "
    "reasoning_effort"
)


class Chat(Vendor):
    def __init__(self, provider, model, **settings):
        super().__init__(provider, model, **settings)
        self.dialect = dialect = DIALECTS[provider]
        self.base, self.echoes = dialect.base, dialect.echoes
        self.errors = OPENAI_ERRORS | dialect.errors
        self.has_quota = self.errors["quota"] is not None
        self.has_schemas = "json_schema" in dialect.formats
        self.takes_images = dialect.takes_images
        self.reasons_with_tools = not dialect.is_openai
        self.caching = "marked" if model.startswith("anthropic/") else "automatic"

    def admit(self, http, raw):
        path = self.dialect.path.format(model=self.model)
        demand(re.fullmatch(path, http.path_qs), f"no {http.path_qs}", 404)
        if http.headers.get(self.dialect.key_header) != self.key:
            self.demand_bearer(http)

    def read(self, seen, http):
        body, dialect = seen.body, self.dialect
        demand(not (dialect.is_openai and "max_tokens" in body), _NO_MAX_TOKENS)
        fields(body, "model messages", f"{_OPTIONAL} {dialect.body}")
        demand(body["model"] == self.model, "wrong model", 404)
        for tool in some(body["tools"], "tools") if "tools" in body else ():
            one_of(fields(tool, "type function")["type"], "function", "tool type")
            function = fields(tool["function"], "name", "description parameters strict")
            schema = self._schema(function["parameters"], function.get("strict"))
            rules.declare(seen, function["name"], schema)
            seen.add(tool)
        lifetimes = []
        for index, message in enumerate(some(body["messages"], "messages")):
            self._read_message(seen, message, lifetimes)
            demand(index == 0 or message["role"] != "system", "one system message, and first")
        if marker := body.get("cache_control"):
            lifetimes.append(marker.get("ttl", "5m"))
            seen.mark()
        claude.check_markers(lifetimes)
        rules.paired(seen.turns)
        for pair in pairwise(turn.role for turn in seen.turns):
            demand(pair not in dialect.never_adjacent, f"unexpected order of roles {pair}")
        demand(seen.turns[-1].role != "assistant", "the last role must be user or tool")
        self._read_settings(seen, body)

    def _schema(self, schema, is_strict):
        if self.dialect.is_openai:
            return rules.openai_schema(schema, is_strict)
        return rules.object_schema(schema)

    def _read_settings(self, seen, body):
        seen.is_streamed = body.get("stream", False)
        demand(seen.is_streamed or "stream_options" not in body, "stream_options needs stream")
        choice = body.get("tool_choice", "auto")
        seen.may_call = choice != "none"
        demand(seen.tools or "tool_choice" not in body, "tool_choice needs tools")
        if self.provider == "deepseek" and body.get("thinking") != {"type": "disabled"}:
            demand(choice in ("auto", "none"), "thinking mode does not support this tool_choice")
        seen.effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
        if seen.effort:
            one_of(seen.effort, self.dialect.efforts, "reasoning_effort")
        if self.dialect.is_openai and seen.effort not in (None, "none"):
            demand(not seen.tools, "Function tools with reasoning_effort are not supported")
            demand(body.get("temperature", 1) == 1, "Unsupported value: 'temperature'")
            demand("top_p" not in body, "Unsupported parameter: 'top_p'")
        shape = fields(body.get("response_format", {"type": "text"}), "type", "json_schema")
        match one_of(shape["type"], self.dialect.formats, "response_format"):
            case "json_object":
                demand("json" in seen.text.lower(), "the prompt must contain the word json")
            case "json_schema":
                described = fields(shape["json_schema"], "name schema", "strict description")
                seen.schema = self._schema(described["schema"], described.get("strict"))

    def _read_message(self, seen, message, lifetimes):
        role = one_of(message["role"], "system user assistant tool", "role")
        required, optional = {
            "assistant": ("role", f"content tool_calls {self.dialect.assistant}"),
            "tool": ("role content tool_call_id", "name" * (self.provider == "mistral")),
        }.get(role, ("role content", ""))
        fields(message, required, optional)
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        demand(parts or message.get("tool_calls"), "a message is blank")
        turn = None if role == "system" else seen.turn(role, merge=role == "tool")
        # As many blocks as Claude would be sent, since a cache marker looks back by their number.
        head, texts = {key: message[key] for key in message.keys() - {"content", "tool_calls"}}, []
        if len(head) > 1 and role == "assistant":
            seen.add(sorted(head.items()))
        for part in parts:
            bare = {key: value for key, value in part.items() if key != "cache_control"}
            seen.add([role, head.get("tool_call_id"), bare])
            texts += self._read_part(turn, role, bare if self.caching == "marked" else part)
            if marker := part.get("cache_control"):
                lifetimes.append(fields(marker, "type", "ttl").get("ttl", "5m"))
                seen.mark()
        for call in message.get("tool_calls", ()):
            seen.add(call)
        if role == "system":
            seen.system = "".join(texts)
        elif role == "tool":
            turn.results.append(Result(message["tool_call_id"], "".join(texts)))
        else:
            turn.texts += texts
            self._read_calls(turn, message)
            self._read_reasoning(turn, message)

    def _read_part(self, turn, role, part):
        kinds = "text" + " image_url" * (role == "user" and self.takes_images)
        kinds += " thinking" * (role == "assistant" and self.dialect.reasoning == "chunks")
        match one_of(part["type"], kinds, f"in a message of the {role}, the part"):
            case "text":
                return [filled(fields(part, "type text")["text"])]
            case "image_url":
                url = fields(fields(part, "type image_url")["image_url"], "url", "detail")["url"]
                turn.images.append(rules.image_at(url))
            case "thinking":
                fields(part, "type thinking signature", "closed")
                self._echoed(turn, "".join(p["text"] for p in part["thinking"]), part["signature"])
        return []

    def _read_calls(self, turn, message):
        for call in some(message["tool_calls"], "tool_calls") if "tool_calls" in message else ():
            one_of(fields(call, "id type function")["type"], "function", "call type")
            function = fields(call["function"], "name arguments")
            arguments = rules.an_object(json.loads(function["arguments"]), "arguments")
            name = matching(r"[a-zA-Z0-9_-]{1,64}", function["name"], "tool name")
            call_id = matching(self.dialect.id_pattern, call["id"], "tool call id")
            turn.calls.append(Call(name, arguments, call_id))

    def _read_reasoning(self, turn, message):
        if self.provider == "deepseek" and turn.calls:
            is_there = isinstance(message.get("reasoning_content"), str)
            demand(is_there, "The reasoning_content in the thinking mode must be passed back")
        for detail in message.get("reasoning_details", ()):
            fields(detail, "type text signature format", "index id")
            self._echoed(turn, detail["text"], detail["signature"])
        if not turn.thoughts and (text := message.get(self.dialect.reasoning)):
            turn.thoughts.append(text)

    def _echoed(self, turn, text, signature):
        demand(self.vouched(signature) == text, "reasoning was modified")
        turn.thoughts.append(text)

    def call_id(self, call, index):
        return self.dialect.new_id.format(letters(36), call.name, index)

    def whole(self, seen, say):
        return completion(self, seen, say)

    def frames(self, seen, say):
        return chunks(self, seen, say)

    def late_error(self):
        if self.provider == "groq":
            error = {"message": "Tool call validation failed", "type": "invalid_request_error"}
            error |= {"code": "tool_use_failed", "failed_generation": "{", "status_code": 400}
            return sse({"error": error}, "error")
        if self.provider == "mistral":
            choice = {"index": 0, "delta": {"content": ""}, "finish_reason": "error"}
            return sse({"model": self.model, "choices": [choice]}) + b"data: [DONE]\n\n"
        code = 502 if self.provider == "openrouter" else None
        error = {"message": "The server had an error.", "type": "server_error", "code": code}
        return sse({"error": error}) + b"data: [DONE]\n\n"

    def refusal(self, refusal):
        if isinstance(refusal, UnknownField) and self.dialect.unknown_field_status == 422:
            message = {"detail": [{"type": "extra_forbidden", "msg": str(refusal)}]}
            return web.json_response({"object": "error", "message": message}, status=422)
        return super().refusal(refusal)

    def error(self, fail, detail):
        status, message, rest = self.errors[fail.trouble]
        error = openai_error(message, detail, rest)
        if self.dialect.wraps_errors:
            body = {"error": error}
        else:
            body = {"detail": error["message"]} if status == 401 else {"object": "error", **error}
        return web.json_response(body, status=status, content_type=self.dialect.error_type)


def openai_error(message, detail, rest):
    usual = {"type": "invalid_request_error", "param": None, "code": None}
    return {"message": f"{message} {detail}".strip()} | usual | rest
