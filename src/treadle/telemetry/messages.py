"""Entries as the messages of OpenTelemetry's GenAI conventions."""

from typing import Any

from treadle.core.entries import Entry, Reply, Started, ToolResult
from treadle.core.speech import whole_text
from treadle.telemetry.spans import finish_reason

Message = dict[str, Any]


def text_message(role: str, text: str) -> Message:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def input_message(entry: Entry) -> Message:
    """As the model was shown it: a stub stands for what was too large."""
    match body := entry.body:
        case ToolResult():
            part = {"type": "tool_call_response", "id": body.call_id}
            return {"role": "tool", "parts": [part | {"response": body.stub or body.text}]}
        case Started():
            images = (f"[{image.media_type} image]" for image in body.question.images)
            return text_message("user", "\n".join([body.stub or whole_text(entry), *images]))
    return text_message("user", whole_text(entry))


def output_message(reply: Reply) -> Message:
    texts = ("reasoning", reply.reasoning), ("text", reply.text)
    parts = [{"type": kind, "content": text} for kind, text in texts if text]
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        for call in reply.calls
    ]
    return {"role": "assistant", "parts": parts, "finish_reason": finish_reason(reply)}
