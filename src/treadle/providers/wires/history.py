"""Making any history valid for a vendor.

Each change depends only on a message and those before it, so a longer history starts with the
same bytes. What is derived from a message is kept on it.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from treadle.core.model import Message, ModelRequest, ModelSettings, Origin

T = TypeVar("T")
_REFUSED = "refused"
_BLANK = "(empty)"
_IMAGES = attrgetter("images")


class Rules(NamedTuple):
    sees_images: bool = True
    calls_need_tools: bool = False  # calls in the history are refused when no tool is offered
    distinct_ids: bool = False  # in the whole request
    binds_reasoning: bool = False  # to all that came before it
    is_for_show: bool = False  # so it may be empty, or end with a reply
    never_after: frozenset[tuple[str, str]] = frozenset()  # roles, as (earlier, later)


RESULTS_ALONE = frozenset({("tool", "user")})
ALTERNATING = RESULTS_ALONE | {("user", "user"), ("assistant", "assistant")}


def sendable(request: ModelRequest, rules: Rules) -> Sequence[Message]:
    messages = request.messages
    if rules.binds_reasoning and (start := request.intact_from):
        messages = [*map(_unsigned, messages[:start]), *messages[start:]]
    if any(map(_IMAGES, messages)):
        messages = list(_images_placed(messages) if rules.sees_images else map(_blind, messages))
    if rules.calls_need_tools and not request.tools:
        messages = list(map(_told, messages))
    elif rules.distinct_ids:
        messages = list(_with_distinct_ids(messages))
    if rules.is_for_show:
        return messages
    if not messages or messages[0].role != "user":
        messages = [_filler("user"), *messages]
    if messages[-1].role == "assistant":
        messages = [*messages, _filler("user")]
    return list(_bridged(messages, rules.never_after)) if rules.never_after else messages


def encode_each(
    messages: Sequence[Message],
    wire: str,
    settings: ModelSettings,
    encode: Callable[[Message, str], T],
) -> list[T]:
    """`encode` is also given the name of the tool that a result is from."""
    key = f"{wire}:{settings.provider}/{settings.model}"

    def first_time(index: int) -> T:
        message, name = messages[index], ""
        if message.role == "tool":
            earlier = (call for at in range(index, -1, -1) for call in messages[at].calls)
            name = next((call.name for call in earlier if call.id == message.call_id), "unnamed")
        done = message.encoded[key] = encode(message, name)
        return done

    return [each.encoded.get(key) or first_time(at) for at, each in enumerate(messages)]


def own(message: Message, settings: ModelSettings) -> Origin | None:
    """The message's origin, if its reasoning may be sent to this model."""
    origin = message.origin
    if origin and (origin.provider, origin.model) == (settings.provider, settings.model):
        return None if _REFUSED in message.encoded else origin
    return None


def echoed(request: ModelRequest) -> list[Message]:
    return [
        message
        for message in request.messages
        if (origin := own(message, request.settings)) and (origin.opaque or origin.reasoning)
    ]


def without_echo(request: ModelRequest) -> ModelRequest:
    return replace(request, messages=list(map(_unsigned, request.messages)))


def never_echo(messages: Sequence[Message]) -> None:
    """So that later requests are not refused too, and start as the accepted one did."""
    for message in messages:
        message.encoded.clear()
        message.encoded[_REFUSED] = True


def fitting_id(call_id: str, rule: re.Pattern[str]) -> str:
    """Nine letters and digits meet every vendor's rule."""
    return call_id if rule.fullmatch(call_id) else _derived_id(call_id)


def text_of(message: Message) -> str:
    """Blank only if the message has something else to send."""
    if message.text.strip():
        return message.text
    return "" if message.calls or (message.images and message.role == "user") else _BLANK


def _derived_id(text: str) -> str:
    number = int.from_bytes(hashlib.sha256(text.encode()).digest())
    return "".join("0123456789abcdefghijklmnopqrstuvwxyz"[number // 36**n % 36] for n in range(9))


def _variant(message: Message, name: str, **changes: Any) -> Message:
    if (variant := message.encoded.get(name)) is None:
        if _REFUSED in message.encoded:
            changes["origin"] = None
        variant = message.encoded[name] = replace(message, encoded={}, **changes)
    assert isinstance(variant, Message)
    return variant


def _filler(role: str) -> Message:
    return Message("user", "(continue)") if role == "user" else Message("assistant", "(waiting)")


def _unsigned(message: Message) -> Message:
    return _variant(message, "unsigned", origin=None) if message.origin else message


def _blind(message: Message) -> Message:
    if not message.images:
        return message
    text = f"{message.text}\n[An image was attached here, which you cannot see.]"
    return _variant(message, "blind", text=text, images=())


def _images_placed(messages: Sequence[Message]) -> Iterator[Message]:
    """Few vendors take images in a result, and none takes anything between two results."""
    waiting: list[Message] = []
    for message in messages:
        if message.role != "tool":
            yield from waiting
            waiting = []
        elif message.images:
            text = "[From a tool's result above:]"
            waiting.append(_variant(message, "images", role="user", text=text, call_id=""))
            message = _variant(message, "text", images=())
        yield message
    yield from waiting


def _told(message: Message) -> Message:
    """In words that a model will not take for a way to call tools."""
    if known := message.encoded.get("told"):
        assert isinstance(known, Message)
        return known
    if message.role == "tool":
        text = f"[The tool's result:]\n{message.text}"
        return _variant(message, "told", role="user", text=text, call_id="")
    if message.calls:
        calls = (f"[I used the tool {call.name} with {call.arguments}]" for call in message.calls)
        text = "\n".join([message.text, *calls]).strip()
        return _variant(message, "told", text=text, calls=(), origin=None)
    return message


def _with_distinct_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Some servers number the calls of each reply from zero."""
    seen: set[str] = set()
    renamed: dict[str, str] = {}
    for index, message in enumerate(messages):
        if message.calls:
            ids = [call.id for call in message.calls]
            renamed = {each: _derived_id(f"{index}:{each}") for each in ids if each in seen}
            seen.update(ids)
            if renamed:
                calls = tuple(replace(c, id=renamed.get(c.id, c.id)) for c in message.calls)
                message = _variant(message, f"ids:{[call.id for call in calls]}", calls=calls)
        elif renamed and (call_id := renamed.get(message.call_id)) and message.role == "tool":
            message = _variant(message, f"id:{call_id}", call_id=call_id)
        yield message


def _bridged(messages: Sequence[Message], pairs: frozenset[tuple[str, str]]) -> Iterator[Message]:
    """A short turn between two, as merging them would change what was sent before."""
    earlier = ""
    for message in messages:
        if (earlier, message.role) in pairs:
            yield _filler("assistant" if message.role == "user" else "user")
        earlier = message.role
        yield message
