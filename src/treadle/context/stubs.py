"""What the model reads in place of a text that is not shown. A stub is stored as it is shown."""

from msgspec import Struct

from treadle.context import tokens
from treadle.context.conversation import Item
from treadle.context.paging import shape_of
from treadle.core.text import clip_bytes, shorten

_PREVIEW_BYTES = 1_000
_EVICTED_PREVIEW = 80
_HEADER_TOKENS = 70


class OversizeStub(Struct, frozen=True):
    """Lacks only the message's number, which is known when it is stored."""

    about: str
    start: str

    def numbered(self, seq: int) -> str:
        header = f"[msg:{seq} is too large to show: {self.about}. {_how_to_read(seq)}"
        return f"{header} It starts:]\n{self.start}" if self.start else f"{header}]"


def oversize_stub(text: str, limit: int, max_bytes: int | None) -> OversizeStub:
    """May block."""
    start = clip_bytes(text, min(_PREVIEW_BYTES, (max_bytes or 2**31) // 3))
    about = f"{tokens.size_of(text):,} bytes, {shape_of(text)}"
    return OversizeStub(about, tokens.fit(start, limit - _HEADER_TOKENS))


def evicted_stub(item: Item) -> str:
    preview = shorten(item.message.text, _EVICTED_PREVIEW)
    return f"[msg:{item.seq} is out of view. {_how_to_read(item.seq)} It starts:] {preview}"


def refused_stub(item: Item) -> str:
    return f"[msg:{item.seq} is not shown, as the provider refused it. {_how_to_read(item.seq)}]"


def _how_to_read(seq: int) -> str:
    return f"Read it with query_tool_result, message_id {seq}."
