"""Interjections. They, and how many of them each speaker was shown, are notes of the run.

Every choice is made under the journal's write lock, so that none is accepted and then not shown.
"""

from collections.abc import Collection, Mapping
from itertools import count, takewhile
from typing import Any

import msgspec
from msgspec import Struct

from treadle.core.entries import Noted
from treadle.core.errors import Code, TreadleError
from treadle.runtime.turn import Turn
from treadle.teams.run import Run

MOST_REMARKS, _LONGEST_TEXT, _LONGEST_SPEAKER = 20, 1_000, 100
# A run holds one council at most, so these need no prefix.
_OPEN, _CLOSED, _INHERITED = "(audience)/open", "(audience)/closed", "(audience)/inherited"


class Remark(msgspec.Struct, frozen=True):
    text: str
    speaker: str = ""
    key: str = ""


async def interject(turn: Turn, kind: str, remark: Remark) -> int:
    """Returns its number once it is stored. `kind` is the workflow's type. Raises TreadleError."""
    if not 0 < len(remark.text) <= _LONGEST_TEXT or len(remark.speaker) > _LONGEST_SPEAKER:
        message = (
            f"An interjection has from 1 to {_LONGEST_TEXT:,} characters, and its speaker up to "
            f"{_LONGEST_SPEAKER}."
        )
        raise TreadleError(Code.INVALID_ARGUMENT, message)
    notes, number = turn.progress.steps.notes, 0

    def unless_known() -> list[Noted]:
        nonlocal number
        remarks = _remarks(notes)
        for number, known in enumerate(remarks, 1):  # noqa: B007 - it is the answer
            if remark.key and known.key == remark.key:
                if known == remark:
                    return []
                message = "That idempotency key was used for another interjection. Use a new one."
                raise TreadleError(Code.INVALID_ARGUMENT, message)
        _require_listening(turn, kind, len(remarks))
        number = len(remarks) + 1
        return [Noted(f"(audience)/{len(_own(notes)) + 1}", msgspec.to_builtins(remark))]

    if turn.home:
        await turn.home.append_these(turn, unless_known)
    elif unless_known():
        raise TreadleError(Code.UNAVAILABLE, "The run is not under way just now. Try again.")
    return number


def _require_listening(turn: Turn, kind: str, remarks: int) -> None:
    notes, code = turn.progress.steps.notes, Code.FAILED_PRECONDITION
    if turn.progress.ended:
        raise TreadleError(code, "The run has ended, so nobody would see it.")
    if turn.stopped_by or not turn.home:
        raise TreadleError(Code.UNAVAILABLE, "The run is not under way just now. Try again.")
    if kind not in ("council", "debate") and _OPEN not in notes:
        raise TreadleError(code, "Only a council or a debate has an audience, and none is sitting.")
    if _CLOSED in notes:
        raise TreadleError(code, "The last speaker has begun, so nobody would see it.")
    if remarks >= MOST_REMARKS:
        message = f"The run has had {MOST_REMARKS} interjections, which is all that it takes."
        raise TreadleError(Code.RESOURCE_EXHAUSTED, message)


class Audience(Struct, frozen=True):
    run: Run

    @property
    def remarks(self) -> list[Remark]:
        return _remarks(self._notes)

    @property
    def _notes(self) -> Mapping[str, Any]:
        return self.run.turn.progress.steps.notes

    async def admit(self) -> None:
        """A retry takes over what was said to the run before it."""
        inherited = msgspec.to_builtins(_remarks(self.run.earlier.notes))
        notes = [Noted(_INHERITED, inherited), Noted(_OPEN, True)]
        await self.run.session.append_these(
            self.run.turn, lambda: [] if _OPEN in self._notes else notes
        )

    async def heard_by(self, step: str, last: Collection[str] = ()) -> list[Remark]:
        """What a step is shown, the same each time. It closes once all the `last` have asked."""
        name, earlier = self._heard(step), self.run.earlier
        done = earlier.ended.get(self.run.prefix + step)

        def listen() -> list[Noted]:
            if name in self._notes:
                return []
            # A retry asks a finished step the same, and so need not pay for it again.
            heard = earlier.notes.get(name) if done and not done.error else None
            others = (self._heard(each) for each in last if each != step)
            closes = last and all(each in self._notes for each in others)
            noted = Noted(name, len(self.remarks) if heard is None else heard)
            return [noted, Noted(_CLOSED, True)] if closes else [noted]

        await self.run.session.append_these(self.run.turn, listen)
        return self.remarks[: self._notes[name]]

    async def lets_go(self, step: str, speakers: Collection[str], *, closes: bool) -> bool:
        """Whether the council may end early, which it may not if none of them saw a remark."""
        name = self.run.prefix + step

        def decide() -> list[Noted]:
            if name in self._notes:
                return []
            if max(self._notes[self._heard(each)] for each in speakers) < len(self.remarks):
                return [Noted(name, False)]
            return [Noted(name, True), Noted(_CLOSED, True)] if closes else [Noted(name, True)]

        await self.run.session.append_these(self.run.turn, decide)
        return bool(self._notes[name])

    def _heard(self, step: str) -> str:
        return f"{self.run.prefix}{step}/heard"


def _own(notes: Mapping[str, Any]) -> list[Any]:
    return list(takewhile(bool, (notes.get(f"(audience)/{number}") for number in count(1))))


def _remarks(notes: Mapping[str, Any]) -> list[Remark]:
    return msgspec.convert([*notes.get(_INHERITED, ()), *_own(notes)], list[Remark])
