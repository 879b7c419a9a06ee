"""A Chat Completions request, as a history and a question."""

import base64
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from treadle.api.http.adapters.wire import shaped
from treadle.api.http.decoding import decoded
from treadle.api.rpcs.questions import images_of
from treadle.core.entries import Question
from treadle.core.errors import invalid
from treadle.runtime.managing.histories import Exchange, History

_MAX_MESSAGES = 10_000
_NO_QUESTION = "[The conversation begins.]"
_OWN_TOOLS = "the agent runs its own tools, and cannot call the client's"
# What a client relies on: the values that ask for nothing, and why no other is taken.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "tools": (([],), _OWN_TOOLS),
    "functions": (([],), _OWN_TOOLS),
    "tool_choice": (("auto", "none"), _OWN_TOOLS),
    "function_call": (("auto", "none"), _OWN_TOOLS),
    "web_search_options": ((), "the agent's file says which tools it has"),
    "n": ((1,), "a turn has one answer"),
    "response_format": (({"type": "text"},), "the agent's llm.output_schema sets the format"),
    "logprobs": ((False,), "an agent's answer has no probabilities"),
    "top_logprobs": ((0,), "an agent's answer has no probabilities"),
    "modalities": ((["text"],), "the answer is text"),
    "audio": ((), "the answer is text"),
    "moderation": ((), "the agent's file says what is checked"),
}
_TRUE_ANYWAY = {"n", "response_format", "logprobs", "top_logprobs", "modalities", "tools"}


class _ImageUrl(Struct):
    url: str


class _Part(Struct):
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    model: Annotated[str, Meta(min_length=1)]
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=_MAX_MESSAGES)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class Chat:
    model: str
    history: History
    question: Question
    is_streamed: bool
    wants_usage: bool
    ignored: list[str]  # parameters


def read_chat(data: bytes) -> Chat:
    """May block. Raises TreadleError."""
    given = decoded(data)
    body = shaped(given, _Body)
    others = {k: v for k, v in given.items() if v is not None and k not in _Body.__struct_fields__}
    if others.get("tool_choice") == "none":  # so none of them would be called
        others.pop("tools", None)
    for name, (harmless, why) in _REFUSED.items():
        if name in others and others[name] not in harmless:
            raise invalid(f"Leave out {name}: {why}.", "unsupported_parameter")
    ignored = sorted(others.keys() - _TRUE_ANYWAY)
    if any(message.name for message in body.messages):
        ignored.append("messages.name")
    *history, last = _exchanges(body.messages)
    wants_usage = bool(body.stream_options and body.stream_options.include_usage)
    return Chat(
        body.model, History.of(history), last.question, bool(body.stream), wants_usage, ignored
    )


def _exchanges(messages: list[_Message]) -> list[Exchange]:
    """A system message joins the next user's message, or else the last."""
    exchanges: list[tuple[list[str], list[bytes], list[str]]] = []  # said, images and answers
    notes: list[str] = []
    is_asked = False
    for message in messages:
        if message.role in ("tool", "function") or message.tool_calls or message.function_call:
            raise invalid(f"Leave out tool calls and results: {_OWN_TOOLS}.")
        text, files = _content(message)
        if message.role == "user":
            is_asked = bool(text.strip() or files)
            if is_asked:
                exchanges.append(([*notes, text], files, []))
                notes = []
        elif not text.strip():
            continue
        elif message.role == "assistant":
            if notes or not exchanges:
                exchanges.append((notes or [_NO_QUESTION], [], []))
            exchanges[-1][2].append(text)
            notes, is_asked = [], False
        else:
            notes.append(f"[The caller's {message.role} message:]\n{text}")
    if not is_asked:
        raise invalid("End the messages with one that has the role user, and is not empty.")
    exchanges[-1][0].extend(notes)
    return [
        Exchange(Question("\n\n".join(said), images=images_of(files)), "\n\n".join(answers))
        for said, files, answers in exchanges
    ]


def _content(message: _Message) -> tuple[str, list[bytes]]:
    if not isinstance(message.content, list):
        return message.content or "", []
    texts = [
        part.text or part.refusal or "" for part in message.content if part.type != "image_url"
    ]
    files = [_file(part.image_url) for part in message.content if part.type == "image_url"]
    if files and message.role != "user":
        raise invalid("Only a message with the role user may have an image.")
    return "\n".join(texts), files


def _file(image: _ImageUrl | None) -> bytes:
    head, _, data = (image.url if image else "").partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise invalid("The server fetches no URL. Send the image as data:image/png;base64,...")
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise invalid("An image's data URL is not valid base64.") from None
