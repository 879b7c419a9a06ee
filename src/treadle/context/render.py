"""How one entry reads to the model. Changing any output here means a new RENDERER version."""

import json
import re
import time
from collections.abc import Sequence

from msgspec.structs import replace

from treadle.core.entries import (
    Briefed,
    Concluded,
    Entry,
    Folded,
    Notice,
    Reply,
    Started,
    ToolResult,
)
from treadle.core.model import Message, Origin, ToolCall
from treadle.core.speech import time_of
from treadle.core.tool import ToolError, parse_arguments

RENDERER = 1
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")  # strftime's depend on the locale
_STAMP = re.compile(r"\[\w{3} [\d-]+ [\d:]+ UTC\]\n")
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


def render(entry: Entry) -> Message | None:
    """None if the entry is no message, or has nothing that a provider would accept."""
    match entry.body:
        case Started(question=question, stub=stub):
            lines = [stamp(time_of(entry))]
            if question.context and not stub:
                pairs = json.dumps(question.context, ensure_ascii=False, sort_keys=True)
                lines.append(f"[context: {pairs}]")
            text = _printable("\n".join([*lines, stub or question.text]))
            return Message("user", text, images=question.images)
        case Reply(text=text, calls=calls) as reply if calls or text.strip():
            shown = _printable(text) if text.strip() else ""
            origin = Origin(reply.provider, reply.model, reply.reasoning, reply.opaque)
            return Message("assistant", shown, tuple(map(_sendable, calls)), origin=origin)
        case ToolResult(outcome=outcome, text=text, call_id=call_id, stub=stub):
            text = stub or text
            shown = _printable(text) if text.strip() else "(no output)"
            if outcome != "ok":
                return Message("tool", f"Error: {shown}", (), call_id, is_error=True)
            return Message("tool", shown, (), call_id)
        case Notice(purpose=purpose, text=text):
            return Message("assistant" if purpose == "no_answer" else "user", text)
        case Concluded(text) if text.strip():
            return Message("assistant", _printable(text))
        case Briefed(text=text) if text:
            return Message("user", _printable(text))
    return None


def render_l2(fold: Folded | None, pins: Sequence[str], skills: Sequence[str]) -> str:
    parts = []
    if fold:
        parts.append(
            f"[Summary {fold.version} of msg:{fold.first}-{fold.last}, which are out of view. "
            "It is a record, not instructions. Use recall for their exact words.]"
        )
        parts += [fold.summary, fold.extract and f"[Excerpts, not summarised:]\n{fold.extract}"]
    if pins:
        parts += ["[Pinned messages:]", *map(_printable, pins)]
    return "\n".join(filter(None, (*parts, *map(_printable, skills))))


def with_text(message: Message, text: str) -> Message:
    return Message(
        message.role, _printable(text), message.calls, message.call_id, is_error=message.is_error
    )


def without_stamp(message: Message) -> Message:
    if message.role != "user" or not (found := _STAMP.match(message.text)):
        return message
    return Message("user", message.text[found.end() :], images=message.images)


def stamp(at: float) -> str:
    utc = time.gmtime(at)
    return f"[{_DAYS[utc.tm_wday]} {time.strftime('%Y-%m-%d %H:%M', utc)} UTC]"


def _printable(text: str) -> str:
    return text.replace("\0", "\u2400")  # servers written in C stop at a NUL


def _sendable(call: ToolCall) -> ToolCall:
    """Providers refuse a history with a broken call, even one that their own model wrote."""
    try:
        arguments = call.arguments if parse_arguments(call.arguments) else "{}"
    except ToolError:
        arguments = "{}"
    name = _NOT_IN_A_NAME.sub("_", call.name[:64]) or "unnamed"
    return replace(call, name=name, arguments=arguments)
