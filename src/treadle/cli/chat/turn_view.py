"""Showing the events of one turn as they arrive."""

from treadle import events
from treadle.cli.approvals import commands_for, wording
from treadle.cli.chat.status_line import StatusLine
from treadle.cli.output import note, say
from treadle.client import Approval, Turn
from treadle.core.checks import PRESENT_PLAN, Checks
from treadle.core.text import shorten

_TOOL_TEXT_LENGTH = 160
_UNTOLD = ("started", "judged", "no_answer", "checked")  # the last is shown below the answer


def is_told(event: events.Event) -> bool:
    """Of the events that can come while a question is open: whether it gets a line."""
    if isinstance(event, events.Note):
        return event.kind not in _UNTOLD
    return isinstance(event, events.ToolStarted | events.ToolEnded | events.Decided)


def show_checks(checks: Checks | None) -> None:
    if checks and (report := str(checks)):
        note(report, **({"fg": "yellow"} if checks.has_concerns else {}))


class TurnView:
    """Without `streams`, standard output gets the answer alone: a pipe cannot take text back."""

    def __init__(
        self, server: str, *, streams: bool, answers: bool = True, is_asking: bool = False
    ) -> None:
        """`is_asking` says that someone else puts the turn's questions to the user."""
        self._streams, self._answers, self._is_asking = streams, answers, is_asking
        self._server, self._status = server, StatusLine()
        self._draft = ""  # as far as it was shown
        self._has_shown = False  # the text of the last reply
        self._open_questions = 0

    def show(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text) if self._streams:
                self._status.clear()
                say(text, end="")
                self._draft += text
            case events.TextReset() if self._draft:
                self._tell("(That text was dropped.)", "Thinking")
                self._draft = ""
            case events.Replied():
                self._end_line()
                self._has_shown, self._draft = bool(self._draft.strip()), ""
            case events.ToolStarted(tool) if tool == PRESENT_PLAN:
                pass
            case events.ToolEnded(tool, "ok", plan) if tool == PRESENT_PLAN:
                self._tell(plan, "Working")
            case events.ToolStarted(tool, arguments):
                self._tell(f"→ {tool} {shorten(arguments, _TOOL_TEXT_LENGTH)}", "Running tools")
            case events.ToolEnded(tool, outcome, text):
                said = shorten(text if outcome == "ok" else f"failed: {text}", _TOOL_TEXT_LENGTH)
                self._tell(f"← {tool} {said}", "Working")
            case events.Asked(approval):
                self._ask(approval)
            case events.Decided(approval):
                self._open_questions = max(self._open_questions - 1, 0)
                by = approval.decided_by and f" by {approval.decided_by}"
                self._tell(f"{approval.id}: {approval.verdict}{by}.", "Working")
            case events.Note("started"):
                self._status.spin("Thinking")
            case events.Note("briefed" | "unknown_ids", text):
                self._tell(text, "Thinking")
            case events.Note(kind, text) if kind not in _UNTOLD:
                self._end_line()
                self._status.report(text, spins=not self._open_questions)
            case events.Ended(turn):
                self._end(turn)

    def close(self) -> None:
        self._status.clear()
        self._end_line()

    def _ask(self, approval: Approval) -> None:
        self._open_questions += 1
        self.close()
        if not self._is_asking:
            note(wording(approval), fg="yellow")
            note(f"The turn waits for: {commands_for(approval, self._server)}")

    def _end(self, turn: Turn) -> None:
        self.close()
        if self._answers and turn.text and not self._has_shown:
            say(turn.text, end="" if turn.text.endswith("\n") else "\n")
        if turn.is_incomplete and not turn.error:
            note("The answer was cut short.", fg="yellow")
        show_checks(turn.answer_checks)

    def _tell(self, line: str, then: str) -> None:
        self.close()
        note(line)
        if not self._open_questions:  # a spinner would draw over what the user types
            self._status.spin(then)

    def _end_line(self) -> None:
        if self._draft and not self._draft.endswith("\n"):
            say()
            self._draft += "\n"
