"""What a session's tools returned and its user wrote, whether or not the model still sees it."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.core.checks import FINAL_ANSWER, PRESENT_PLAN
from treadle.core.entries import Briefed, Reply, Started, ToolResult
from treadle.core.speech import whole_text
from treadle.knowledge.scene import Scene

_ENTRIES, _CHARACTERS = 20_000, 4_000_000
_ECHOES = (FINAL_ANSWER, PRESENT_PLAN, "recall")
_MESSAGE = re.compile(r'"message_id"\s*:\s*"?(?:msg:)?(\d{1,10})')
# Failures that a tool reports as its result.
_EXIT = re.compile(r"^\[Exit code (?!0\])", re.MULTILINE)
_ERROR = re.compile(r'\s*(\{\s*"error"\s*:\s*["{]|error\b\s*:(?!\s*[-\d]))', re.IGNORECASE)


class Result(NamedTuple):
    seq: int
    tool: str  # empty for what the model was told by the user or the server
    text: str
    arguments: str = ""
    is_error: bool = False


@dataclass
class Evidence:
    items: deque[Result] = field(default_factory=deque)  # oldest first
    is_partial: bool = False
    asked_at: float = 0.0  # when this turn left the queue

    @property
    def results(self) -> list[Result]:
        return [item for item in self.items if item.tool]


async def gather(scene: Scene) -> Evidence:
    last = scene.session.last_seq
    evidence, size = Evidence(is_partial=last > _ENTRIES), 0
    arguments: dict[str, str] = {}
    sound: set[int] = set()
    async for entry in scene.entries(max(last - _ENTRIES, 0) + 1, last):
        match body := entry.body:
            case Reply():
                arguments = {call.id: call.arguments for call in body.calls}
                continue
            case Started():
                item, evidence.asked_at = Result(entry.seq, "", whole_text(entry)), entry.at
            case Briefed():
                item = Result(entry.seq, "", body.text)
            case ToolResult() if body.name not in _ECHOES:
                given = arguments.get(body.call_id, "")
                if body.name == "query_tool_result" and _message_in(given) not in sound:
                    continue  # it reads the model's own words back, or an error
                item = Result(entry.seq, body.name[:64], body.text, given, _has_failed(body))
            case _:
                continue
        if len(item.text) > _CHARACTERS // 2:
            item, evidence.is_partial = item._replace(text=item.text[: _CHARACTERS // 2]), True
        evidence.items.append(item)
        if not item.is_error:
            sound.add(item.seq)
        size += len(item.text) + len(item.arguments)
        while size > _CHARACTERS:
            oldest, evidence.is_partial = evidence.items.popleft(), True
            size -= len(oldest.text) + len(oldest.arguments)
    return evidence


def _message_in(arguments: str) -> int:
    found = _MESSAGE.search(arguments)
    return int(found[1]) if found else 0


def _has_failed(result: ToolResult) -> bool:
    has_exited = result.name == "shell_execute" and _EXIT.search(result.text, 0, 4000)
    return result.outcome != "ok" or bool(has_exited or _ERROR.match(result.text[:200]))
