"""Reasoning that a model writes into its answer, between <think> tags."""

import re

_OPENING = re.compile(r"<(think|thinking)>")
_TAG = re.compile(r"</?think(?:ing)?>")
_OPENINGS = ("<think>", "<thinking>")
_TAGS = (*_OPENINGS, "</think>", "</thinking>")
_BEFORE_A_MENTION = " `'\"(“‘*"


class InlineReasoning:
    """Takes reasoning out of streamed text. The result does not depend on how it is split.

    Only the start of a reply can be reasoning. Some chat templates write the opening tag
    themselves, and then only a lone closing tag shows that the text so far was no answer.
    """

    def __init__(self, *, expect_lone_tag: bool = False, allow_lone_tag: bool = True) -> None:
        """With `expect_lone_tag`, no text passes until that tag or the end has come."""
        self.reasoning: list[str] = []
        self.found_lone_tag = False  # once true, all text that passed before is void
        self._expect_lone_tag, self._allow_lone_tag = expect_lone_tag, allow_lone_tag
        self._state = InlineReasoning._at_start  # a bound method would make a cycle to collect
        self._held = ""  # what may be the start of a tag
        self._doubtful: list[str] = []  # an answer, unless a lone tag follows
        self._closing = ""

    def feed(self, piece: str) -> str:
        """The text that can be shown now."""
        text, self._held = self._held + piece, ""
        shown = self._state(self, text)
        while shown is None:  # the state has changed, and the rest is held
            text, self._held = self._held, ""
            shown = self._state(self, text)
        return shown

    def finish(self) -> str:
        if self._state is InlineReasoning._inside:
            self.reasoning.append(self._held)
            return ""
        return self._withheld() + self._held

    def _at_start(self, text: str) -> str | None:
        start = text.lstrip()
        if opening := _OPENING.match(start):
            self._closing, self._held = f"</{opening[1]}>", start[opening.end() :]
            self._state = InlineReasoning._inside
            return None
        self._held = start if self._closing else text
        if any(tag.startswith(start) for tag in _OPENINGS):
            return ""
        # JSON and tool calls may quote anything.
        is_answer = self._closing or start[0] == "{" or (start[0] == "<" and start[1:2] != "/")
        is_answer = is_answer or not self._allow_lone_tag
        self._state = InlineReasoning._answering if is_answer else InlineReasoning._in_doubt
        return None

    def _inside(self, text: str) -> str | None:
        thought, closed, self._held = text.partition(self._closing)
        if closed:
            self.reasoning.append(thought)
            self._state = InlineReasoning._at_start
            return None
        self.reasoning.append(self._hold_back(text))
        return ""

    def _in_doubt(self, text: str) -> str | None:
        if not (tag := "<" in text and _TAG.search(text)):
            self._doubtful.append(text := self._hold_back(text) if "<" in text else text)
            return "" if self._expect_lone_tag else text
        before = "".join([*self._doubtful, text[: tag.start()]])
        is_quoted = before.endswith(tuple(_BEFORE_A_MENTION)) or before.count("```") % 2
        if tag[0] != "</think>" or is_quoted:
            self._state, self._held = InlineReasoning._answering, self._withheld() + text
        else:
            self.reasoning.append(before)
            self.found_lone_tag, self._closing = True, tag[0]
            self._state, self._held = InlineReasoning._at_start, text[tag.end() :]
        self._doubtful = []
        return None

    def _answering(self, text: str) -> str | None:
        return text

    def _withheld(self) -> str:
        return "".join(self._doubtful) if self._expect_lone_tag else ""

    def _hold_back(self, text: str) -> str:
        at = text.rfind("<")
        if at >= 0 and any(tag.startswith(text[at:]) for tag in _TAGS):
            text, self._held = text[:at], text[at:]
        return text
