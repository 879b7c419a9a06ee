"""Gemini's generateContent, as of the 3.6 models."""

import base64
import json

from aiohttp import web

from vendors import rules
from vendors.rules import demand, fields, one_of, some
from vendors.script import Call, Result, Turn
from vendors.server import Vendor, letters, pieces, sse

_CONFIG = (
    "maxOutputTokens temperature topP topK stopSequences thinkingConfig responseMimeType "
    "responseJsonSchema"
)
_OPENAPI = "type format description nullable enum items properties required anyOf title default"
_SKIP = "skip_thought_signature_validator"
_PLACEHOLDERS = (_SKIP, base64.b64encode(_SKIP.encode()).decode())
_EXCEEDED = "You exceeded your current quota, please check your plan and billing details."
_ERRORS = {
    "auth": (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
    "quota": (429, "RESOURCE_EXHAUSTED", _EXCEEDED),
    "rate_limit": (429, "RESOURCE_EXHAUSTED", _EXCEEDED),
    "overflow": (400, "INVALID_ARGUMENT", "The input token count (9000) exceeds the maximum."),
    "bad_request": (400, "INVALID_ARGUMENT", ""),
    "no_model": (404, "NOT_FOUND", "The model is not found for API version v1beta."),
    "passing": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
}


class Gemini(Vendor):
    flags_errors = True

    def admit(self, http, raw):
        methods = ("generateContent", "streamGenerateContent?alt=sse")
        paths = [f"/v1beta/models/{self.model}:{method}" for method in methods]
        demand(http.path_qs in paths, f"no {http.path_qs}", 404)
        demand(http.headers.get("x-goog-api-key") == self.key, "wrong key", 401)

    def read(self, seen, http):
        body = fields(seen.body, "contents", "systemInstruction tools toolConfig generationConfig")
        seen.is_streamed = "alt" in http.query
        _read_settings(seen, body)
        for tool in body.get("tools", ()):
            for each in some(fields(tool, "functionDeclarations")["functionDeclarations"], "tools"):
                rules.declare(seen, each["name"], _schema(each), r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}")
                seen.add(each)
        if "systemInstruction" in body:
            parts = some(fields(body["systemInstruction"], "parts", "role")["parts"], "parts")
            seen.system = "".join(rules.filled(fields(part, "text")["text"]) for part in parts)
            seen.add(seen.system)
        unsigned = []  # the steps of the current turn that lack a signature
        for content in some(body["contents"], "contents"):
            role = one_of(fields(content, "role parts")["role"], "user model", "role")
            before = seen.turns[-1] if seen.turns else Turn("assistant")
            turn = seen.turn("user" if role == "user" else "assistant", merge=False)
            for part in some(content["parts"], "parts"):
                self._read_part(turn, before, part)
            calls = [part for part in content["parts"] if "functionCall" in part]
            demand(not calls or before.role == "user", "a call turn must follow a user turn")
            unsigned += [call for call in calls[:1] if "thoughtSignature" not in call]
            if role == "user" and not turn.results:
                unsigned = []
            seen.add(content)
        demand(not unsigned, "Function call is missing a thought_signature")
        rules.paired(seen.turns)
        demand(seen.turns[-1].role == "user", "the last turn may not be the model's")

    def _read_part(self, turn, before, part):
        kinds = "inlineData functionResponse" if turn.role == "user" else "functionCall"
        fields(part, "", f"text {kinds}" + " thought thoughtSignature" * (turn.role != "user"))
        (kind,) = part.keys() - {"thought", "thoughtSignature"}
        value, signature = part[kind], part.get("thoughtSignature")
        if signature is not None and signature not in _PLACEHOLDERS:
            thought, signed = self.vouched(signature)
            demand(signed == part.get("functionCall"), "a signature is on another part")
            turn.thoughts += filter(None, [thought])
        match kind:
            case "text":
                demand(value or signature, "a part is empty")
                turn.texts += [value] * (not part.get("thought"))
            case "inlineData":
                turn.images.append(
                    rules.image(fields(value, "mimeType data")["mimeType"], value["data"])
                )
            case "functionCall":
                arguments = rules.an_object(
                    fields(value, "name", "args id").get("args", {}), "args"
                )
                turn.calls.append(Call(value["name"], arguments, value.get("id", "")))
            case "functionResponse":
                fields(value, "name response", "id parts")
                called = [call.name for call in before.calls[len(turn.results) :]]
                demand(called[:1] == [value["name"]], "a response does not match its call")
                response = rules.an_object(value["response"], "response")
                text = response.get("output") or response.get("error") or response
                text = text if isinstance(text, str) else json.dumps(text)
                turn.results.append(Result(value.get("id", ""), text, "error" in response))

    def call_id(self, call, index):
        return letters(8)

    def whole(self, seen, say):
        return self._response(seen, self._parts(seen, say, lambda text: [text] * bool(text)), say)

    def frames(self, seen, say):
        parts = self._parts(seen, say, pieces)
        last = {"text": ""}
        if not say.calls and parts:  # a stream signs its text in a part of its own
            last["thoughtSignature"] = parts[-1].pop("thoughtSignature")
        yield from (sse(self._response(seen, [part]), end="\r\n") for part in parts)
        yield sse(self._response(seen, [last], say), end="\r\n")

    def _parts(self, seen, say, split):
        parts = [{"text": p, "thought": True} for p in split(say.thought * seen.shows_thoughts)]
        parts += [{"text": piece} for piece in split(say.text)]
        calls = [
            {"functionCall": {"name": c.name, "args": c.arguments, "id": c.id}} for c in say.calls
        ]
        for signed in calls[:1] or parts[-1:]:
            signed["thoughtSignature"] = self.sign((say.thought, signed.get("functionCall")))
        return parts + calls

    def _response(self, seen, parts, ending=None):
        candidate = {"content": {"parts": parts, "role": "model"}, "index": 0}
        usage, counts = seen.usage, {"promptTokenCount": 1, "totalTokenCount": 1}
        if ending:
            candidate["finishReason"] = "MAX_TOKENS" if ending.is_short else "STOP"
            counts = {
                "promptTokenCount": usage.input,
                "cachedContentTokenCount": usage.read,
                "candidatesTokenCount": usage.output - usage.thinking,
                "thoughtsTokenCount": usage.thinking,
                "totalTokenCount": usage.input + usage.output,
            }
        counts = {name: count for name, count in counts.items() if count}
        return {"candidates": [candidate], "usageMetadata": counts, "modelVersion": self.model}

    def late_error(self):
        code, status, message = _ERRORS["passing"]
        return sse({"error": {"code": code, "message": message, "status": status}}, end="\r\n")

    def error(self, fail, detail):
        code, status, message = _ERRORS[fail.trouble]
        details = []
        if fail.trouble == "auth":
            details.append(_detail("ErrorInfo", reason="API_KEY_INVALID"))
        if code == 429:
            period = "PerDay" if fail.trouble == "quota" else "PerMinute"
            violation = {"quotaId": f"GenerateRequests{period}PerProjectPerModel"}
            details.append(_detail("QuotaFailure", violations=[violation]))
        if fail.wait:
            details.append(_detail("RetryInfo", retryDelay=f"{fail.wait}s"))
        error = {"code": code, "message": f"{message} {detail}".strip(), "status": status}
        return web.json_response({"error": error | {"details": details}}, status=code)


def _read_settings(seen, body):
    config = fields(body.get("generationConfig", {}), "", _CONFIG)
    thinking = config.get("thinkingConfig", {})
    fields(thinking, "", "includeThoughts thinkingLevel thinkingBudget")
    demand(not {"thinkingLevel", "thinkingBudget"} <= thinking.keys(), "a level or a budget")
    one_of(thinking.get("thinkingLevel", "LOW").upper(), "MINIMAL LOW MEDIUM HIGH", "thinkingLevel")
    seen.effort = thinking.get("thinkingLevel", "").lower() or thinking.get("thinkingBudget")
    seen.shows_thoughts = thinking.get("includeThoughts", False)
    if schema := config.get("responseJsonSchema"):
        demand(config.get("responseMimeType") == "application/json", "a schema needs JSON output")
        seen.schema = rules.object_schema(schema)
    if "toolConfig" in body:
        calling = fields(body["toolConfig"], "functionCallingConfig")["functionCallingConfig"]
        mode = fields(calling, "mode", "allowedFunctionNames")["mode"]
        seen.may_call = one_of(mode, "AUTO ANY NONE VALIDATED", "mode") != "NONE"


def _schema(declaration):
    fields(declaration, "name", "description parameters parametersJsonSchema")
    (schema,) = [value for key, value in declaration.items() if key.startswith("parameters")]
    for each in rules.subschemas(declaration.get("parameters")):
        fields(each, "", _OPENAPI)
    return rules.object_schema(schema, keys=r"[a-zA-Z_][a-zA-Z0-9_]{0,63}")


def _detail(kind, **rest):
    return {"@type": f"type.googleapis.com/google.rpc.{kind}", **rest}
