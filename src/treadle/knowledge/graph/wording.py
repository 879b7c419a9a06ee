"""How memories read to a model, and which of them a conversation has in view."""

import re
from collections.abc import Iterable, Sequence

from treadle.context import tokens
from treadle.context.conversation import Conversation
from treadle.core.tasks import in_daemon_thread
from treadle.knowledge.graph.graph import Scored, within
from treadle.store.graph.records import Memory

TOOL = "graph_memory"
_LINE_TOKENS = 16  # around a memory's text, at least
_ID = "mem_[0-9a-f]{12}"
# A memory's text is on one line, after its id, so it cannot pose as either of these.
_TOLD = re.compile(rf"^\[(?P<shown>{_ID}) |^No longer valid: (?P<gone>.*)", re.MULTILINE)


def line(memory: Memory, text: str) -> str:
    whose = ", your own note" if memory.source == "tool" else ""
    return f"[{memory.id} {memory.event_date}{whose}] {one_line(text)}".rstrip()


def one_line(text: str) -> str:
    return " ".join(text.split())


def withdrawal(ids: Iterable[str], why: str) -> str:
    return f"No longer valid: {', '.join(ids)} ({why})."


async def fitted(
    head: Sequence[str], ranked: Sequence[Scored], budget: int, limit: int
) -> tuple[str, list[Scored]]:
    """`head` and a line for each memory that fits after it, and those memories."""

    def fit() -> tuple[str, list[Scored]]:
        chosen = within(ranked, budget - tokens.count("\n".join(head)), limit, _LINE_TOKENS)
        while True:
            text = "\n".join([*head, *(line(each.memory, each.text) for each in chosen)])
            if not chosen or tokens.fits(text, budget):
                return tokens.fit(text, budget), chosen
            chosen.pop()

    return await in_daemon_thread(fit)


def in_view(conversation: Conversation) -> list[str]:
    """The ids that the model was shown, by a briefing or the tool, and still takes for valid."""
    valid: dict[str, bool] = {}
    for item in conversation.items:
        texts = [each.text for each in item.briefings if each.about == "memory"]
        texts += [item.message.text] if item.tool == TOOL else []
        for told in _TOLD.finditer("" if item.stubbed else "\n".join(texts)):
            valid |= dict.fromkeys(re.findall(_ID, told[0]), bool(told["shown"]))
    return [name for name, is_valid in valid.items() if is_valid]
