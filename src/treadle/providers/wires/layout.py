"""Where a reply's signed reasoning stood among its text and calls, to send it back just so.

The text and the calls are the message's own, which the runtime may have corrected or dropped.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from treadle.core.model import Message, ModelSettings, ToolCall
from treadle.providers.wires.base import Json
from treadle.providers.wires.history import own, text_of


class Layout:
    def __init__(self) -> None:
        self.slots: list[Json] = []

    def keep(self, block: Json) -> None:
        self.slots.append({"kept": block})

    def text(self, length: int, extra: Json | None = None, *, apart: bool = False) -> None:
        """Runs on from the text before it, unless that is signed or this stands `apart`."""
        if apart or not self.slots or "text" not in self.slots[-1] or "with" in self.slots[-1]:
            self.slots.append({"text": 0})
        self.slots[-1]["text"] += length
        if extra:
            self.slots[-1]["with"] = extra

    def call(self, extra: Json | None = None) -> None:
        self.slots.append({"call": True, "with": extra} if extra else {"call": True})

    def opaque(self, wire: str) -> Json | None:
        needed = any("kept" in slot or "with" in slot for slot in self.slots)
        return {wire: self.slots} if needed else None


class Piece(NamedTuple):
    value: str | ToolCall | Json  # text, a call, or a block as the vendor wrote it
    extra: Json


def pieces(message: Message, settings: ModelSettings, wire: str) -> list[Piece]:
    """Of an assistant's message. No text is blank, and no block of the vendor's comes last."""
    origin = own(message, settings)
    slots: list[Json] = (origin.opaque or {}).get(wire, []) if origin else []
    text, calls = text_of(message), list(message.calls)
    last_text = max((at for at, slot in enumerate(slots) if "text" in slot), default=-1)
    found = []
    for at, slot in enumerate(slots):
        extra = slot.get("with", {})
        if "kept" in slot:
            found.append(Piece(slot["kept"], extra))
        elif "text" in slot:
            end = len(text) if at == last_text else slot["text"]
            found.append(Piece(text[:end], extra))
            text = text[end:]
        elif calls:
            found.append(Piece(calls.pop(0), extra))
    found += [Piece(text, {}), *(Piece(call, {}) for call in calls)]
    found = [each for each in found if not isinstance(each.value, str) or each.value.strip()]
    while isinstance(found[-1].value, dict):
        found.pop()
    return found


def merged(turns: Iterable[tuple[str, list[Any]]]) -> list[tuple[str, list[Any]]]:
    """Neighbours of one role become one turn. The lists given are never changed."""
    result: list[tuple[str, list[Any]]] = []
    for turn in turns:
        if result and result[-1][0] == turn[0]:
            turn = turn[0], result.pop()[1] + turn[1]
        result.append(turn)
    return result
