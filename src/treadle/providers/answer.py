"""A reply's text on its way to the caller, rid of inline reasoning and of prompted calls."""

from msgspec.structs import replace

from treadle.core.model import Delta, Finished, Waiting
from treadle.providers.inline_reasoning import InlineReasoning
from treadle.providers.prompted_tools import ReplyParser


class Answer:
    def __init__(
        self, *, parse_calls: bool, expect_lone_tag: bool, allow_lone_tag: bool = True
    ) -> None:
        self._inline = InlineReasoning(
            expect_lone_tag=expect_lone_tag, allow_lone_tag=allow_lone_tag
        )
        self._parser = ReplyParser() if parse_calls else None
        self._shown: list[str] = []
        self.taken = 0  # characters

    @property
    def found_lone_tag(self) -> bool:
        return self._inline.found_lone_tag

    def feed(self, piece: str) -> list[Delta | Waiting]:
        events: list[Delta | Waiting] = []
        self.taken += len(piece)
        was_found, text = self._inline.found_lone_tag, self._inline.feed(piece)
        if self._inline.found_lone_tag != was_found:
            if self._shown:
                events.append(Waiting("That was the model's reasoning. Its answer follows."))
            self._shown, self._parser = [], self._parser and ReplyParser()
        return events + self._show(self._parser.feed(text) if self._parser else text)

    def finish(self, reply: Finished) -> tuple[list[Delta | Waiting], Finished]:
        """The events that are still due, and the reply without what was taken out."""
        events = self.feed(reply.text[self.taken :])
        rest, calls = self._inline.finish(), reply.calls
        if self._parser:
            shown = self._parser.feed(rest)
            rest, written = self._parser.finish()
            rest, calls = shown + rest, calls + written
        events += self._show(rest)
        thoughts = filter(None, (reply.reasoning, "".join(self._inline.reasoning).strip()))
        text, reasoning = "".join(self._shown), "\n\n".join(thoughts)
        return events, replace(reply, text=text, calls=calls, reasoning=reasoning)

    def _show(self, text: str) -> list[Delta | Waiting]:
        if not text:
            return []
        self._shown.append(text)
        return [Delta(text)]
