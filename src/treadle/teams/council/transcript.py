"""What was said in a council, and how much of it a prompt shows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from treadle.core.entries import Stepped
from treadle.core.records import digest_of
from treadle.core.text import shorten
from treadle.spec.council import MemberSpec
from treadle.teams.council.lines import confidence_in, first_line, sections

_CUT, _LEFT_OUT = " […]", "(Earlier statements are left out.)"


@dataclass(frozen=True)
class Statement:
    round: int
    member: str
    text: str  # empty if it passed or failed
    is_anonymous: bool = False
    done: Stepped | None = None  # a person has none

    @property
    def has_failed(self) -> bool:
        return bool(self.done and self.done.error)

    @cached_property
    def place(self) -> tuple[int, str]:
        """The hash of a text says nothing of who wrote it, as the order of speaking would."""
        return self.round, digest_of(self.text.encode()) if self.is_anonymous else ""

    @cached_property
    def sections(self) -> dict[str, str]:
        return sections(self.text)

    @cached_property
    def position(self) -> str:
        return first_line(self.sections.get("position", "")) or shorten(self.text, 300)

    @property
    def confidence(self) -> float:
        return confidence_in(self.sections.get("confidence", ""), 0.75, 100)


class Transcript:
    def __init__(self, members: Sequence[MemberSpec], limit: int) -> None:
        self._limit = limit
        names = {name for each in members for name in (each.called, each.agent_id) if name}
        # However its words are joined, and the longest first.
        longest = sorted(names, key=lambda name: (-len(name), name))
        spelt = (r"[\s_-]?".join(map(re.escape, re.split("[ _-]", name))) for name in longest)
        self._names = re.compile(rf"(?<![^\W_])(?:{'|'.join(spelt)})(?![^\W_])", re.IGNORECASE)

    def nameless(self, text: str) -> str:
        return self._names.sub("[a member]", text)

    def shown(self, statements: Iterable[Statement], reader: str = "") -> str:
        """All of it if it fits. Else each member's latest, and earlier positions as fit."""
        said = [each for each in statements if each.text]
        said.sort(key=lambda each: each.place)
        if sum(len(each.text) for each in said) <= self._limit:
            whole = "\n\n".join(self._block(each, each.text, reader) for each in said)
            if len(whole) <= self._limit:
                return whole
        latest = {each.member: each.round for each in said}
        recent = [each for each in said if latest[each.member] == each.round]
        share = self._limit * 3 // 4 // len(recent) - 2
        blocks = [_cut(self._block(s, _cut(s.text, share), reader), share) for s in recent]
        room = self._limit - len(_LEFT_OUT) - sum(len(block) + 2 for block in blocks)
        older = [each for each in reversed(said) if latest[each.member] != each.round]
        for _, of_round in groupby(older, key=lambda each: each.round):
            brief = [self._block(each, f"(in brief) {each.position}", reader) for each in of_round]
            if (room := room - sum(len(block) + 2 for block in brief)) < 0:
                return "\n\n".join([_LEFT_OUT, *blocks])
            blocks[:0] = reversed(brief)
        return "\n\n".join(blocks)

    def _block(self, said: Statement, text: str, reader: str) -> str:
        who = "you" if said.member == reader else "a member" if said.is_anonymous else said.member
        body = quoted(self.nameless(text) if said.is_anonymous else text)
        return f"Round {said.round}, {who}:\n{body}"


def quoted(text: str) -> str:
    """So that nobody can pass words off as another's."""
    return "\n".join(f"> {line}" for line in text.splitlines())


def _cut(text: str, limit: int) -> str:
    """The middle goes, since a position stands at the start or at the end."""
    if len(text) <= limit:
        return text
    kept = limit - len(_CUT)
    # At whole words, so that no part of a name is left where the name would have been found.
    head, tail = text[: kept - kept // 3], text[len(text) - kept // 3 :]
    return re.sub(r"\w{1,40}\Z", "", head) + _CUT + re.sub(r"\A\w{1,40}", "", tail)
