"""Amazon Bedrock's Converse and ConverseStream, serving Claude."""

import json
import re
import struct
from urllib.parse import quote
from zlib import crc32

from aiohttp import web

from vendors import claude, rules
from vendors.rules import demand, fields, filled, matching, one_of, some
from vendors.script import Call, Result
from vendors.server import Vendor, fragments, letters, pieces

REGION = "eu-west-3"
_OPTIONAL = "system inferenceConfig toolConfig additionalModelRequestFields outputConfig"
_INFERENCE = {"maxTokens": "max_tokens", "temperature": "temperature", "topP": "top_p"}
_ERRORS = {
    "auth": (403, "UnrecognizedClientException", "The security token is invalid."),
    "rate_limit": (429, "ThrottlingException", "Too many tokens, please wait before trying again."),
    "overflow": (400, "ValidationException", "Input is too long for requested model."),
    "bad_request": (400, "ValidationException", ""),
    "no_model": (400, "ValidationException", "The provided model identifier is invalid."),
    "passing": (503, "ServiceUnavailableException", "Bedrock is unable to process your request."),
}


class Converse(Vendor):
    stream_type = "application/vnd.amazon.eventstream"
    caching = "marked"
    flags_errors = True
    has_quota = False

    @property
    def credentials(self):
        return {"api_key": self.key, "bedrock_region": REGION}

    def admit(self, http, raw):
        path = f"/model/{quote(self.model, safe='')}/converse"
        demand(http.raw_path in (path, f"{path}-stream"), f"no {http.raw_path}", 404)
        self.authenticate(http, raw)

    def authenticate(self, http, raw):
        self.demand_bearer(http)

    def read(self, seen, http):
        body, lifetimes = fields(seen.body, "messages", _OPTIONAL), []
        seen.is_streamed = http.path.endswith("-stream")
        drops = self._read_settings(seen, body)

        def without_markers(role, blocks):
            for index, block in enumerate(blocks):
                demand(len(block) == 1, "a block must have exactly one key")
                if marker := block.get("cachePoint"):
                    one_of(fields(marker, "type", "ttl")["type"], "default", "cachePoint")
                    follows = blocks[index - 1].keys() if index else {"cachePoint"}
                    demand(not follows & {"cachePoint", "reasoningContent"}, "nothing to cache")
                    lifetimes.append(marker.get("ttl", "5m"))
                    seen.mark()
                else:
                    seen.add([role, block])
                    yield block

        if "toolConfig" in body:
            tools = some(fields(body["toolConfig"], "tools", "toolChoice")["tools"], "tools")
            for tool in without_markers("tool", tools):
                spec = fields(tool["toolSpec"], "name inputSchema", "description strict")
                demand(spec.get("description") != "", "a description may not be empty")
                schema = fields(spec["inputSchema"], "json")["json"]
                rules.declare(
                    seen, spec["name"], rules.object_schema(schema, keys=claude.TOOL_KEYS)
                )
        for block in without_markers("system", body.get("system", [])):
            seen.system += filled(block["text"], "system text")
        for message in some(body["messages"], "messages"):
            expected = ("user", "assistant")[len(seen.turns) % 2]
            demand(fields(message, "role content")["role"] == expected, "roles must alternate")
            turn, blocks = seen.turn(expected), some(message["content"], "content")
            echoed = [_reasoning(b["reasoningContent"]) for b in blocks if "reasoningContent" in b]
            claude.check_thinking(self, seen, echoed, drops)
            demand(not echoed or "reasoningContent" in blocks[0], "thinking blocks were moved")
            for block in without_markers(expected, blocks):
                _read(turn, block)
        claude.check_markers(lifetimes)
        rules.paired(seen.turns)
        rules.distinct_calls(seen)
        demand(seen.tools or not seen.every("calls"), "toolConfig must be defined for tool blocks")
        demand(seen.turns[-1].role == "user", "the last turn must be the user's")
        demand(len(seen.every("images")) <= 20, "too many images")

    def _read_settings(self, seen, body):
        extra = body.get("additionalModelRequestFields", {})
        given = {"max_tokens": 4096} | fields(
            extra, "", "thinking output_config top_k anthropic_beta"
        )
        inference = fields(
            body.get("inferenceConfig", {}), "", f"{' '.join(_INFERENCE)} stopSequences"
        )
        given |= {name: inference[key] for key, name in _INFERENCE.items() if key in inference}
        for choice in fields(body.get("toolConfig", {}).get("toolChoice", {}), "", "auto any tool"):
            given["tool_choice"] = {"type": choice}
        config, own = fields(body.get("outputConfig", {}), "", "textFormat effort"), {}
        if "effort" in config:
            own["effort"] = config["effort"]
        if text_format := config.get("textFormat"):
            described = fields(text_format, "type structure")["structure"]["jsonSchema"]
            schema = json.loads(fields(described, "schema", "name description")["schema"])
            own["format"] = {"type": text_format["type"], "schema": schema}
        given["output_config"] = given.get("output_config", {}) | own
        return claude.check_settings(self.model, seen, given, betas=extra.get("anthropic_beta", ()))

    def call_id(self, call, index):
        return f"tooluse_{letters(22)}"

    def whole(self, seen, say):
        content, usage = [], seen.usage
        if say.thought:
            text, signature, data = claude.think(self, seen, say.thought)
            readable = {"reasoningText": {"text": text, "signature": signature}}
            content += [
                {"reasoningContent": each} for each in (readable, {"redactedContent": data})
            ]
        if say.text or seen.is_streamed:  # a stream can hold an empty text block
            content.append({"text": say.text})
        for call in say.calls:
            use = {"toolUseId": call.id, "name": call.name, "input": call.arguments}
            content.append({"toolUse": use})
        stop = "max_tokens" if say.is_short else "tool_use" if say.calls else "end_turn"
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": stop,
            "metrics": {"latencyMs": 1},
            "usage": {
                "inputTokens": usage.fresh,
                "outputTokens": usage.output,
                "cacheReadInputTokens": usage.read,
                "cacheWriteInputTokens": usage.written,
                "totalTokens": usage.input + usage.output,
            },
        }

    def frames(self, seen, say):
        whole = self.whole(seen, say)
        yield _event("messageStart", role="assistant")
        for index, block in enumerate(whole["output"]["message"]["content"]):
            if use := block.get("toolUse"):
                start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
                yield _event("contentBlockStart", contentBlockIndex=index, start=start)
            for delta in _deltas(block):
                yield _event("contentBlockDelta", contentBlockIndex=index, delta=delta)
            yield _event("contentBlockStop", contentBlockIndex=index)
        yield _event("messageStop", stopReason=whole["stopReason"])
        yield _event("metadata", usage=whole["usage"], metrics=whole["metrics"])

    def late_error(self):
        headers = {":message-type": "exception", ":exception-type": "serviceUnavailableException"}
        return _frame(headers, {"message": _ERRORS["passing"][2]})

    def error(self, fail, detail):
        status, kind, message = _ERRORS[fail.trouble]
        headers = {"x-amzn-errortype": f"{kind}:http://internal.amazon.com/coral/"}
        body = {"message": f"{message} {detail}".strip()}
        return web.json_response(body, status=status, headers=headers)


class SignedConverse(Converse):
    """`key` is the session token, the one secret that travels."""

    access_key, secret_key = "AKIDEXAMPLE", "made-up-for-the-tests"

    @property
    def credentials(self):
        return {
            "bedrock_region": REGION,
            "bedrock_access_key_id": self.access_key,
            "bedrock_secret_access_key": self.secret_key,
            "bedrock_session_token": self.key,
        }

    def authenticate(self, http, raw):
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        stamp = http.headers.get("x-amz-date", "")
        scope = f"{self.access_key}/{stamp[:8]}/{REGION}/bedrock/aws4_request"
        pattern = rf"AWS4-HMAC-SHA256 Credential={scope}, ?SignedHeaders=(\S+), ?Signature=(\w+)"
        found = re.fullmatch(pattern, http.headers.get("authorization", ""))
        demand(found and http.headers.get("x-amz-security-token") == self.key, "not signed", 401)
        names = found[1].split(";")
        demand({"host", "x-amz-date"} <= set(names), "host and date must be signed", 401)
        headers = {name: http.headers[name] for name in names}
        request = AWSRequest("POST", self.url + http.raw_path, headers, raw)
        request.context["timestamp"] = stamp
        signer = SigV4Auth(Credentials(self.access_key, self.secret_key), "bedrock", REGION)
        to_sign = signer.string_to_sign(request, signer.canonical_request(request))
        demand(signer.signature(to_sign, request) == found[2], "signature does not match", 401)


def _reasoning(content):
    if "redactedContent" in content:
        return None, fields(content, "redactedContent")["redactedContent"]
    readable = fields(fields(content, "reasoningText")["reasoningText"], "text signature")
    return readable["text"], readable["signature"]


def _read(turn, block):
    ((kind, value),) = block.items()
    kinds = "image toolResult" if turn.role == "user" else "toolUse reasoningContent"
    match one_of(kind, f"text {kinds}", f"in a turn of the {turn.role}, the block"):
        case "text":
            turn.texts.append(filled(value))
        case "image":
            source = fields(fields(value, "format source")["source"], "bytes")
            turn.images.append(rules.image(f"image/{value['format']}", source["bytes"]))
        case "toolUse":
            fields(value, "toolUseId name input")
            # Bedrock's own pattern also has "." and ":", which Claude then refuses.
            call_id = matching(r"[a-zA-Z0-9_-]{1,64}", value["toolUseId"], "toolUseId")
            name = matching(r"[a-zA-Z0-9_-]{1,64}", value["name"], "tool name")
            turn.calls.append(Call(name, rules.an_object(value["input"], "input"), call_id))
        case "toolResult":
            fields(value, "toolUseId content", "status")
            demand(not turn.texts and not turn.images, "tool results must come first")
            text = "".join(filled(part["text"]) for part in some(value["content"], "content"))
            status = one_of(value.get("status", "success"), "success error", "status")
            turn.results.append(Result(value["toolUseId"], text, status == "error"))


def _deltas(block):
    if "text" in block:
        return [{"text": piece} for piece in pieces(block["text"]) or [""]]
    if "toolUse" in block:
        return [{"toolUse": {"input": part}} for part in fragments(block["toolUse"]["input"])]
    if not (readable := block["reasoningContent"].get("reasoningText")):
        return [block]
    parts = [{"text": piece} for piece in pieces(readable["text"])]
    return [{"reasoningContent": part} for part in (*parts, {"signature": readable["signature"]})]


def _event(kind, **payload):
    return _frame({":event-type": kind, ":message-type": "event"}, payload | {"p": "abcdefgh"})


def _frame(headers, payload):
    head = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in (headers | {":content-type": "application/json"}).items()
    )
    body = json.dumps(payload, ensure_ascii=False).encode()
    lengths = struct.pack(">II", len(head) + len(body) + 16, len(head))
    message = lengths + struct.pack(">I", crc32(lengths)) + head + body
    return message + struct.pack(">I", crc32(message))
