"""The replies of Chat Completions, whole and streamed."""

import json

from vendors.server import fragments, letters, pieces, sse

_DETAIL = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}


def completion(vendor, seen, say):
    message = {"role": "assistant", "content": say.text or None}
    match vendor.dialect.reasoning if say.thought else "":
        case "":
            pass
        case "tags":
            message["content"] = f"<think>{say.thought}</think>\n\n{say.text}"
        case "chunks":
            thinking = _chunk(say.thought) | {"signature": vendor.sign(say.thought)}
            message["content"] = [thinking] + [{"type": "text", "text": say.text}] * bool(say.text)
        case "reasoning_details":
            detail = _DETAIL | {"text": say.thought, "signature": vendor.sign(say.thought)}
            message |= {"reasoning": say.thought, "reasoning_details": [detail]}
        case name:
            message[name] = say.thought
    if say.calls:
        message["tool_calls"] = [_call(call, json.dumps(call.arguments)) for call in say.calls]
    choice = {"index": 0, "message": message, "finish_reason": _finish(say)}
    return _head(vendor, "chat.completion") | {"choices": [choice], "usage": _usage(vendor, seen)}


def chunks(vendor, seen, say):
    dialect, head = vendor.dialect, _head(vendor, "chat.completion.chunk")

    def chunk(delta, finish=None, **rest):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return sse(head | {"choices": [choice]} | rest)

    if dialect.opening == "blank":
        yield sse({"id": "", "model": "", "object": "", "created": 0, "choices": []})
    if dialect.opening == "comment":
        yield b": OPENROUTER PROCESSING\n\n"
    yield chunk({"role": "assistant", "content": ""})
    yield from map(chunk, _thinking(vendor, say.thought))
    yield from (chunk({"content": piece}) for piece in pieces(say.text))
    last = {}
    if dialect.whole_calls and say.calls:
        calls = [_call(c, json.dumps(c.arguments)) | {"index": n} for n, c in enumerate(say.calls)]
        last = {"tool_calls": calls}
    for index, call in enumerate(() if last else say.calls):
        yield chunk({"tool_calls": [_call(call, "") | {"index": index}]})
        for part in fragments(call.arguments):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
    usage = {"usage": _usage(vendor, seen)}
    if dialect.usage_unasked:
        twice = {"x_groq": usage} if vendor.provider == "groq" else {}
        yield chunk(last, _finish(say), **usage, **twice)
    else:
        yield chunk(last, _finish(say))
        if seen.body.get("stream_options", {}).get("include_usage"):
            yield sse(head | {"choices": []} | usage)
    yield b"data: [DONE]\n\n"


def _thinking(vendor, thought):
    words = pieces(thought)
    match vendor.dialect.reasoning if thought else "":
        case "":
            return []
        case "tags":
            return [{"content": piece} for piece in ("<th", "ink>", *words, "</thi", "nk>\n\n")]
        case "chunks":
            signed = {"type": "thinking", "thinking": [], "signature": vendor.sign(thought)}
            return [{"content": [each]} for each in (*map(_chunk, words), signed)]
        case "reasoning_details":
            deltas = [{"reasoning": w, "reasoning_details": [_DETAIL | {"text": w}]} for w in words]
            return [*deltas, {"reasoning_details": [_DETAIL | {"signature": vendor.sign(thought)}]}]
        case name:
            return [{name: word, "content": None} for word in words]


def _chunk(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def _call(call, arguments):
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _finish(say):
    return "length" if say.is_short else "tool_calls" if say.calls else "stop"


def _head(vendor, kind):
    return {"id": f"chatcmpl-{letters(24)}", "object": kind, "created": 1, "model": vendor.model}


def _usage(vendor, seen):
    usage = seen.usage
    counts = {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.read, "cache_write_tokens": usage.written},
        "completion_tokens_details": {"reasoning_tokens": usage.thinking},
    }
    return counts | (
        {"prompt_cache_hit_tokens": usage.read} if vendor.provider == "deepseek" else {}
    )
