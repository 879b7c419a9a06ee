"""Tool calls and answers as JSON in the text, for models that must be asked in the prompt."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

import msgspec
from msgspec.structs import replace

from treadle.core.model import ANY_TOOL, Message, ModelRequest, ToolCall, ToolSchema

UNNAMED = "unnamed"  # stands for the name of a call that has none

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_NAME = re.compile(r'"name"\s*:\s*"([^"\\]+)"')
_ARGUMENTS = re.compile(r'"arguments"\s*:\s*')

_INSTRUCTIONS = """\
You have access to the following tools:
<tools>{schemas}</tools>

To use tools, reply in exactly this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>
If no tool is needed, answer in plain text."""

_AFTER_RESULTS = "Use this to answer my question in plain text."
_AFTER_RESULTS_AS_JSON = "Use this to answer my question, in JSON."
_SCHEMA = "Give your final answer as one JSON object, with no other text, that meets this schema:"


def with_tools_in_prompt(request: ModelRequest) -> ModelRequest:
    """The same request, for a model that knows only text."""
    settings, system = request.settings, system_with_tools(request.system, request.tools)
    if settings.must_call and request.tools:
        tool = "a tool" if settings.must_call == ANY_TOOL else f"the tool {settings.must_call}"
        system = f"{system}\nYou must use {tool} now."
    after = _AFTER_RESULTS_AS_JSON if settings.output_schema else _AFTER_RESULTS
    return replace(
        request,
        settings=replace(settings, must_call=""),
        system=system,
        messages=plain_messages(request.messages, after),
        tools=(),
    )


def system_with_schema(request: ModelRequest) -> str:
    schema = request.settings.output_schema
    return _paragraphs([request.system, f"{_SCHEMA}\n{_dump(schema)}" if schema else ""])


def system_with_tools(system: str, tools: Sequence[ToolSchema]) -> str:
    if not tools:
        return system
    schemas = [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in tools]
    return _paragraphs([system, _INSTRUCTIONS.format(schemas=_dump(schemas))])


def plain_messages(
    messages: Iterable[Message], after_results: str = _AFTER_RESULTS
) -> list[Message]:
    """The conversation without calls, and with roles that alternate as chat templates demand."""
    spoken: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        images = tuple(image for message in run for image in message.images)
        if role == "tool":
            results = (f"<tool_response>\n{result.text}\n</tool_response>" for result in run)
            said = Message("user", "\n".join([*results, after_results]), images=images)
        else:
            said = Message(role, _paragraphs(map(_text_with_calls, run)), images=images)
        if spoken and spoken[-1].role == said.role:
            last = spoken.pop()
            text = _paragraphs([last.text, said.text])
            said = Message(said.role, text, images=last.images + images)
        spoken.append(said)
    return spoken


class TextUntil:
    """Passes streamed text on up to the first marker, however the pieces are split."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self.found = False
        self.held = ""  # what may be the start of a marker; once found, the marker and the rest

    def feed(self, piece: str) -> str:
        self.held += piece
        if self.found:
            return ""
        starts = [start for marker in self._markers if (start := self.held.find(marker)) >= 0]
        self.found = bool(starts)
        cut = min(starts) if starts else self._start_of_unfinished_marker()
        passed, self.held = self.held[:cut], self.held[cut:]
        return passed

    def _start_of_unfinished_marker(self) -> int:
        longest = max(map(len, self._markers), default=0)
        for start in range(max(0, len(self.held) - longest), len(self.held)):
            if any(marker.startswith(self.held[start:]) for marker in self._markers):
                return start
        return len(self.held)


class ReplyParser:
    """Separates a streamed reply into text to show and tool calls."""

    def __init__(self) -> None:
        self._before_calls = TextUntil([_OPEN])

    def feed(self, piece: str) -> str:
        """The text that can be shown now."""
        return self._before_calls.feed(piece)

    def finish(self) -> tuple[str, tuple[ToolCall, ...]]:
        """The text not yet shown, and the calls."""
        rest = self._before_calls.held
        if not self._before_calls.found:
            return rest, ()
        text = ""
        calls: list[ToolCall] = []
        while rest:
            between, opened, rest = rest.partition(_OPEN)
            if between.strip():
                text += between
            if opened:
                block, rest = _split_block(rest.lstrip())
                calls += _calls_in(block)
        return text, tuple(calls)


def _split_block(text: str) -> tuple[str, str]:
    try:  # a closing tag inside a JSON string closes nothing
        _, json_end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        json_end = 0
    trailing, closed, rest = text[json_end:].partition(_CLOSE)
    if not closed and _CLOSE.startswith(trailing.strip()):
        trailing = ""  # only the tag was cut off
    return (text[:json_end] + trailing).rstrip(), rest


def _calls_in(block: str) -> list[ToolCall]:
    """A list that is not valid as a whole gives one invalid call, so that none of it runs."""
    try:
        items = msgspec.json.decode(
            block if block.startswith("[") else f"[{block}]", type=list[msgspec.Raw]
        )
    except (msgspec.DecodeError, RecursionError):
        return [_malformed(block)]
    return [_call(item) for item in items] if block else [ToolCall("", UNNAMED, _OPEN)]


class _WrittenCall(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw = msgspec.Raw(b"{}")


def _call(item: msgspec.Raw) -> ToolCall:
    try:
        written = msgspec.json.decode(item, type=_WrittenCall)
    except msgspec.DecodeError:
        return _malformed(bytes(item).decode())
    return ToolCall("", written.name or UNNAMED, bytes(written.arguments).decode())


def _malformed(written: str) -> ToolCall:
    name, label = _NAME.search(written), _ARGUMENTS.search(written)
    arguments = written[label.end() :] if label else ""
    if not arguments or _is_json(arguments):
        arguments = _OPEN + written  # blank or valid arguments would let the call run
    return ToolCall("", name[1] if name else UNNAMED, arguments)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _text_with_calls(message: Message) -> str:
    if not message.calls:
        return message.text
    calls = (f'{{"name": {_dump(c.name)}, "arguments": {c.arguments}}}' for c in message.calls)
    return f"{message.text}{_OPEN}[{', '.join(calls)}]{_CLOSE}"


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
