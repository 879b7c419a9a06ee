"""Reading votes, and telling when two are for the same thing."""

import re
from itertools import islice

from msgspec import Struct

from treadle.core.text import shorten
from treadle.teams.council.counting import Ballot
from treadle.teams.council.lines import confidence_in, first_line, items, key_of, sections

ABSTAIN = "abstain"
_OPTION = re.compile(r"^[ \t*-]{0,8}\(?([A-Za-z]|\d\d?)[.):][ \t]+(\S.*)$", re.MULTILINE)
_INLINE_MARK = re.compile(r"(?:,? or)? (?=\(?(?:[A-Za-z]|\d\d?)\) )")  # "A) Go or B) Rust"
_BETWEEN = re.compile(r"[,;>]\s|\s>\s?|(?<!\d)[,;]")
_ASIDE = re.compile(r" \(| [-\u2013\u2014] |: |,? because ")  # as in "Rust (it is fast)"
_MOST_OPTIONS, _MOST_ALTERNATIVES = 100, 20


class Vote(Struct, frozen=True):
    ballot: Ballot
    reasoning: str = ""


class Choices:
    """Each is spelt as the question lists it, or else as it was first voted for."""

    def __init__(self, question: str) -> None:
        question = _INLINE_MARK.sub("\n", question)
        options = [each.groups() for each in islice(_OPTION.finditer(question), _MOST_OPTIONS)]
        marks = [mark.lower() for mark, _ in options]
        listed = [(mark, first_line(text).rstrip("?")) for mark, text in options]
        self._spelt = {key_of(text): text for _, text in reversed(listed)}
        for mark, text in listed:
            if marks.count(mark.lower()) == 1:  # "B", "Option B" and "B) Rust" are all "Rust"
                for form in (mark, f"option {mark}", f"{mark} {text}", f"option {mark} {text}"):
                    self._spelt.setdefault(key_of(form), self._spelt[key_of(text)])
        self._listed = set(self._spelt)

    def spelt(self, choice: str) -> str:
        bare = key_of(_ASIDE.split(choice)[0])
        if key_of(choice) not in self._listed and bare in self._listed:
            return self._spelt[bare]
        return self._spelt.setdefault(key_of(choice), choice)

    def vote_in(self, reply: str) -> Vote:
        found = sections(reply)
        choice, reasoning = _plain(found.get("vote", "")), found.get("reasoning", "")
        reasoning = shorten(reasoning if choice else reply, 2_000)
        if not choice or key_of(choice) == ABSTAIN:
            return Vote(Ballot((), 0), reasoning)
        lines = items(found.get("alternatives", ""), _MOST_ALTERNATIVES)
        others = (_plain(each) for line in lines for each in _BETWEEN.split(line))
        named = (each for each in others if key_of(each) not in ("", "none", "na", ABSTAIN))
        ranking = dict.fromkeys(map(self.spelt, (choice, *islice(named, _MOST_ALTERNATIVES))))
        confidence = confidence_in(found.get("confidence", ""), 0.5, 1)
        return Vote(Ballot(tuple(ranking), confidence), reasoning)


def has_vote(reply: str) -> bool:
    return bool(_plain(sections(reply).get("vote", "")))


def _plain(text: str) -> str:
    return first_line(text, 200).rstrip(".!").strip("[]*_`\"' ")
