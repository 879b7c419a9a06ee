"""OpenAI's Responses API."""

import json
from itertools import pairwise

from aiohttp import web

from vendors import rules
from vendors.chat import openai_error
from vendors.dialects import EFFORTS, OPENAI_ERRORS
from vendors.rules import demand, fields, filled, matching, one_of, some
from vendors.script import Call, Result
from vendors.server import Vendor, fragments, letters, pieces, sse

_OPTIONAL = (
    "instructions max_output_tokens reasoning store include stream tools tool_choice text "
    "parallel_tool_calls prompt_cache_key temperature top_p truncation"
)


class Responses(Vendor):
    base = "/v1"

    def admit(self, http, raw):
        demand(http.path == "/v1/responses", f"no {http.path}", 404)
        self.demand_bearer(http)

    def read(self, seen, http):
        body = fields(seen.body, "model input", _OPTIONAL)
        demand(body["model"] == self.model, "wrong model", 404)
        self._read_settings(seen, body)
        for tool in body.get("tools", ()):
            fields(tool, "type name parameters strict", "description")
            one_of(tool["type"], "function", "tool type")
            rules.declare(
                seen, tool["name"], rules.openai_schema(tool["parameters"], tool["strict"])
            )
            seen.add(tool)
        seen.system = body.get("instructions", "")
        seen.add(seen.system)
        for item, following in pairwise([*some(body["input"], "input"), {}]):
            self._read_item(seen, item, following)
            seen.add(item)
        rules.paired(seen.turns)

    def _read_settings(self, seen, body):
        seen.is_streamed, seen.may_call = (
            body.get("stream", False),
            body.get("tool_choice") != "none",
        )
        demand(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below 16")
        demand(len(body.get("prompt_cache_key", "")) <= 64, "prompt_cache_key is too long")
        reasoning = fields(body.get("reasoning", {}), "", "effort summary")
        seen.effort, seen.shows_thoughts = reasoning.get("effort"), "summary" in reasoning
        if one_of(seen.effort or "medium", EFFORTS, "reasoning.effort") != "none":
            demand(body.get("temperature", 1) == 1, "Unsupported parameter: 'temperature'")
            demand("top_p" not in body, "Unsupported parameter: 'top_p'")
        if shape := fields(body.get("text", {}), "", "format verbosity").get("format"):
            fields(shape, "type name schema", "strict description")
            seen.schema = rules.openai_schema(shape["schema"], shape.get("strict"))

    def _read_item(self, seen, item, following):
        kinds = "message function_call function_call_output reasoning"
        match one_of(item.get("type", "message"), kinds, "item"):
            case "message":
                self._read_message(seen, fields(item, "role content", "type id status phase"))
            case "function_call":
                fields(item, "type call_id name arguments", "id status")
                arguments = rules.an_object(json.loads(item["arguments"]), "arguments")
                name = matching(r"[a-zA-Z0-9_-]{1,64}", item["name"], "tool name")
                call_id = matching(r".{1,64}", item["call_id"], "call_id")
                seen.turn("assistant").calls.append(Call(name, arguments, call_id))
            case "function_call_output":
                output = fields(item, "type call_id output", "id status")["output"]
                text = output if isinstance(output, str) else output[0]["text"]
                seen.turn("tool").results.append(Result(item["call_id"], text))
            case "reasoning":
                fields(item, "type summary encrypted_content", "id content status")
                thought, summary, successor = self.vouched(item["encrypted_content"])
                demand(item["summary"] == summary, "the summary was modified")
                is_followed = "output" not in following and successor == _tag(following)
                demand(is_followed, "reasoning was provided without its required following item")
                seen.turn("assistant").thoughts.append(thought)
        # Items that keep their ids are tied to each other.
        if needed := self.issued.get(item.get("id")):
            demand(needed in seen.blocks[-1], "provided without its required reasoning item")

    def _read_message(self, seen, item):
        role = one_of(item["role"], "user assistant system developer", "role")
        kind, content = "output_text" if role == "assistant" else "input_text", item["content"]
        turn = seen.turn("assistant" if role == "assistant" else "user")
        for part in [{"type": kind, "text": content}] if isinstance(content, str) else content:
            if one_of(part["type"], kind + " input_image" * (role == "user"), "part") == kind:
                turn.texts.append(filled(fields(part, "type text", "annotations logprobs")["text"]))
            else:
                url = fields(part, "type image_url", "detail")["image_url"]
                turn.images.append(rules.image_at(url))

    def call_id(self, call, index):
        return f"call_{letters(24)}"

    def whole(self, seen, say):
        output, usage = [], seen.usage
        if say.text:
            part = {"type": "output_text", "text": say.text, "annotations": [], "logprobs": []}
            phase = "commentary" if say.calls else "final_answer"
            output.append(_item("msg", "message", role="assistant", content=[part], phase=phase))
        for call in say.calls:
            named = {"call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}
            output.append(_item("fc", "function_call", **named))
        if say.thought:
            summary = [{"type": "summary_text", "text": say.thought}] * seen.shows_thoughts
            successor = _tag(output[0])
            secret = self.sign((say.thought, summary, successor))
            self.issued[output[0]["id"]] = secret
            item = {"id": f"rs_{letters(48)}", "type": "reasoning", "summary": summary}
            output.insert(0, item | {"content": [], "encrypted_content": secret})
        return {
            "id": f"resp_{letters(48)}",
            "object": "response",
            "created_at": 1,
            "model": self.model,
            "status": "incomplete" if say.is_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if say.is_short else None,
            "error": None,
            "output": output,
            "usage": {
                "input_tokens": usage.input,
                "input_tokens_details": {"cached_tokens": usage.read},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.thinking},
                "total_tokens": usage.input + usage.output,
            },
        }

    def frames(self, seen, say):
        whole = self.whole(seen, say)
        opening = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        yield _event("created", response=whole | opening)
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            if item["type"] == "reasoning":
                blank = {"summary": [], "encrypted_content": item["encrypted_content"][:8]}
                kind, parts = "reasoning_summary_text", pieces(say.thought) * seen.shows_thoughts
                at["summary_index"] = 0
            elif item["type"] == "message":
                blank, kind, parts = {"content": []}, "output_text", pieces(say.text)
                at["content_index"] = 0
            else:
                blank, kind = {"arguments": ""}, "function_call_arguments"
                parts = fragments(json.loads(item["arguments"]))
            yield _event("output_item.added", output_index=index, item=item | blank)
            if item["type"] == "message":
                yield _event("content_part.added", part=item["content"][0] | {"text": ""}, **at)
            yield from (_event(f"{kind}.delta", delta=part, **at) for part in parts)
            yield _event("output_item.done", output_index=index, item=item)
        yield _event(whole["status"], response=whole)

    def late_error(self):
        error = {"code": "server_error", "message": "The server had an error."}
        return _event("failed", response={"status": "failed", "error": error, "output": []})

    def error(self, fail, detail):
        status, message, rest = OPENAI_ERRORS[fail.trouble]
        status = 400 if fail.trouble == "no_model" else status
        return web.json_response({"error": openai_error(message, detail, rest)}, status=status)


def _tag(item):
    return item.get("call_id") or item.get("role")


def _item(prefix, kind, **rest):
    return {"id": f"{prefix}_{letters(48)}", "type": kind, "status": "completed", **rest}


def _event(kind, **rest):
    return sse({"type": f"response.{kind}", **rest}, f"response.{kind}")
