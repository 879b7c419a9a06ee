"""Anthropic's Messages API."""

from aiohttp import web

from vendors import claude, rules
from vendors.rules import demand, fields, filled, matching, one_of, some
from vendors.script import Call, Result
from vendors.server import Vendor, fragments, letters, pieces, sse

_OPTIONAL = (
    "system tools tool_choice stream thinking output_config cache_control stop_sequences "
    "temperature top_p top_k metadata service_tier"
)
_ERRORS = {
    "auth": (401, "authentication_error", "invalid x-api-key."),
    "quota": (400, "invalid_request_error", "Your credit balance is too low to access the API."),
    "rate_limit": (429, "rate_limit_error", "This request would exceed your rate limit."),
    "overflow": (400, "invalid_request_error", "prompt is too long: 9000 tokens > 8000 maximum"),
    "bad_request": (400, "invalid_request_error", ""),
    "no_model": (404, "not_found_error", "model: not found."),
    "passing": (529, "overloaded_error", "Overloaded."),
}


class Messages(Vendor):
    caching = "marked"
    flags_errors = True

    def admit(self, http, raw):
        demand(http.path == "/v1/messages", f"no {http.path}", 404)
        if "x-api-key" in http.headers:
            demand("authorization" not in http.headers, "two credentials", 401)
            demand(http.headers["x-api-key"] == self.key, "wrong key", 401)
        else:
            self.demand_bearer(http)
        # The recorded replies are of the first, and the SDK now sends the second.
        one_of(http.headers.get("anthropic-version"), "2023-06-01 2026-10-21", "anthropic-version")

    def read(self, seen, http):
        body, lifetimes = fields(seen.body, "model max_tokens messages", _OPTIONAL), []
        demand(body["model"] == self.model, "wrong model", 404)
        demand(body["max_tokens"] >= 1, "max_tokens must be at least 1")
        betas = http.headers.get("anthropic-beta", "")
        drops = claude.check_settings(self.model, seen, body, betas=betas)
        seen.is_streamed = body.get("stream", False)
        seen.may_call = body.get("tool_choice", {}).get("type") != "none"
        demand("tools" in body or "tool_choice" not in body, "tool_choice needs tools")

        def mark(holder):
            if marker := holder.get("cache_control"):
                one_of(fields(marker, "type", "ttl")["type"], "ephemeral", "cache_control")
                lifetimes.append(marker.get("ttl", "5m"))
                seen.mark()

        def add(role, block):
            seen.add([role, {key: block[key] for key in block if key != "cache_control"}])
            mark(block)

        for tool in body.get("tools", ()):
            fields(tool, "name input_schema", "description strict cache_control")
            schema = rules.object_schema(tool["input_schema"], keys=claude.TOOL_KEYS)
            schema = rules.closed_schema(schema) if tool.get("strict") else schema
            rules.declare(seen, tool["name"], schema, r"[a-zA-Z0-9_-]{1,128}")
            add("tool", tool)
        for block in _blocks(body.get("system", [])):
            seen.system += _text(block)
            add("system", block)
        for message in some(body["messages"], "messages"):
            role = one_of(fields(message, "role content")["role"], "user assistant", "role")
            turn, blocks = seen.turn(role), some(_blocks(message["content"]), "content")
            echoed = [thinking for block in blocks if (thinking := _read(turn, block))]
            claude.check_thinking(self, seen, echoed, drops)
            demand(not echoed or "thinking" in blocks[0], "thinking blocks were moved")
            for block in blocks:
                add(role, block)
        mark(body)
        claude.check_markers(lifetimes)
        rules.paired(seen.turns)
        rules.distinct_calls(seen)
        is_prefill = seen.turns[-1].role == "assistant"
        demand(not is_prefill or claude.version(self.model) < (4, 6), "no assistant prefill")

    def call_id(self, call, index):
        return f"toolu_01{letters(22)}"

    def whole(self, seen, say):
        content = []
        if say.thought:
            text, signature, data = claude.think(self, seen, say.thought)
            content.append({"type": "thinking", "thinking": text, "signature": signature})
            content.append({"type": "redacted_thinking", "data": data})
        if say.text:
            content.append({"type": "text", "text": say.text})
        for call in say.calls:
            use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            content.append(use | {"caller": {"type": "direct"}})
        usage = {
            "input_tokens": seen.usage.fresh,
            "cache_creation_input_tokens": seen.usage.written,
            "cache_read_input_tokens": seen.usage.read,
            "output_tokens": seen.usage.output,
        }
        stop = "max_tokens" if say.is_short else "tool_use" if say.calls else "end_turn"
        head = {"id": f"msg_{letters(24)}", "type": "message", "role": "assistant"}
        return head | {"model": self.model, "content": content, "stop_reason": stop, "usage": usage}

    def frames(self, seen, say):
        whole = self.whole(seen, say)
        usage = whole["usage"]
        opening = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
        yield _event("message_start", message=whole | opening)
        for index, block in enumerate(whole["content"]):
            blank, deltas = _in_deltas(block)
            yield _event("content_block_start", index=index, content_block=block | blank)
            yield _event("ping")
            yield from (_event("content_block_delta", index=index, delta=each) for each in deltas)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta={"stop_reason": whole["stop_reason"]}, usage=usage)
        yield _event("message_stop")

    def late_error(self):
        return _event("error", error={"type": "overloaded_error", "message": "Overloaded"})

    def error(self, fail, detail):
        status, kind, message = _ERRORS[fail.trouble]
        error = {"type": kind, "message": f"{message} {detail}".strip()}
        body = {"type": "error", "error": error, "request_id": f"req_{letters(24)}"}
        return web.json_response(body, status=status)


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(block):
    return filled(fields(block, "type text", "cache_control citations")["text"])


def _read(turn, block):
    kinds = "image tool_result" if turn.role == "user" else "tool_use thinking redacted_thinking"
    match one_of(block["type"], f"text {kinds}", f"in a turn of the {turn.role}, the block"):
        case "text":
            turn.texts.append(_text(block))
        case "image":
            source = fields(block, "type source", "cache_control")["source"]
            one_of(fields(source, "type media_type data")["type"], "base64", "source")
            turn.images.append(rules.image(source["media_type"], source["data"]))
        case "tool_use":
            fields(block, "type id name input", "cache_control caller")
            name = matching(r"[a-zA-Z0-9_-]+", block["id"], "tool_use.id")
            turn.calls.append(Call(block["name"], rules.an_object(block["input"], "input"), name))
        case "tool_result":
            fields(block, "type tool_use_id", "content is_error cache_control")
            demand(not turn.texts and not turn.images, "tool results must come first")
            parts, is_error = _blocks(block.get("content") or []), block.get("is_error", False)
            demand(parts or not is_error, "an error result needs content")
            text = "".join(_text(part) for part in parts if part["type"] != "image")
            turn.results.append(Result(block["tool_use_id"], text, is_error))
        case "thinking":
            return fields(block, "type thinking signature")["thinking"], block["signature"]
        case "redacted_thinking":
            return None, fields(block, "type data")["data"]
    return None


def _in_deltas(block):
    match block["type"]:
        case "text":
            return {"text": ""}, [{"type": "text_delta", "text": p} for p in pieces(block["text"])]
        case "tool_use":
            parts = fragments(block["input"])
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in parts]
        case "thinking":
            deltas = [{"type": "thinking_delta", "thinking": p} for p in pieces(block["thinking"])]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
            return {"thinking": "", "signature": ""}, deltas
    return {}, []


def _event(kind, **rest):
    return sse({"type": kind, **rest}, kind)
