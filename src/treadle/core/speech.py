"""Entries as messages: who said what, and when."""

from typing import Literal

from treadle.core.entries import (
    RETRIEVAL_TOOLS,
    Concluded,
    Entry,
    Notice,
    Question,
    Reply,
    Started,
    ToolResult,
)

Role = Literal["user", "assistant", "tool"]


def spoken(entry: Entry) -> tuple[Role, str] | None:
    """Who said what, if the entry is a message."""
    match entry.body:
        case Started(question=question):
            return "user", question.text
        case Reply(text=text) | Notice(purpose="no_answer", text=text) | Concluded(text):
            return "assistant", text
        case ToolResult(text=text):
            return "tool", text
        case Notice(text=text):
            return "user", text
    return None


def speaker(entry: Entry) -> str:
    """A message's role, or the name of the tool whose result it is."""
    said = spoken(entry)
    return entry.body.name[:64] if isinstance(entry.body, ToolResult) else said[0] if said else ""


def whole_text(entry: Entry, *, with_retrieval: bool = True) -> str:
    """All that a message holds. Retrieval only repeats other messages, and may be left out."""
    said, skipped = spoken(entry), () if with_retrieval else RETRIEVAL_TOOLS
    match entry.body:
        case Started(question=Question(text=text, context=dict(context))):
            return "\n".join(
                [text, *(f"[context {key}: {context[key]}]" for key in sorted(context))]
            )
        case Reply(text=text, calls=calls):
            made = (
                f"[calls {call.name} {call.arguments}]"
                for call in calls
                if call.name not in skipped
            )
            return "\n".join(filter(None, (text, *made)))
        case ToolResult(name=name) if name in skipped:
            return ""
    return said[1] if said else ""


def time_of(entry: Entry) -> float:
    """When it happened, which for a backdated message is not when it was stored."""
    backdated = entry.body.question.occurred_at if isinstance(entry.body, Started) else None
    return entry.at if backdated is None else backdated
