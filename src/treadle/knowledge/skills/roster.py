"""Changing which skills are active in a session, within the limits. Pure."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from treadle.core.entries import Briefed, Briefing
from treadle.core.model import rough_tokens
from treadle.knowledge.skills.binding import Bound


@dataclass
class Roster:
    bound: Mapping[str, Bound]
    shown: Callable[[str], tuple[str, int]]  # a bound skill's text, and its tokens
    most: int
    budget: int  # tokens, for all that are active
    room: int  # tokens, for what is added now
    active: list[str] = field(default_factory=list)  # oldest first
    added: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def take_up(self, as_shown: Mapping[str, str]) -> list[str]:
        """Keeps the session's skills that are as they were shown. Returns those that changed."""
        changed = []
        for name, text in as_shown.items():
            if name in self.bound and self.shown(name)[0] == text and self._fits(name, self.active):
                self.active.append(name)
            else:
                self.dropped.append(name)
                self.room += min(rough_tokens(text), self.budget)
                changed += [name] if name in self.bound else []
        return changed

    def why_not(self, name: str, *, is_asked_for: bool) -> str:
        """Empty if it can be added."""
        if self.shown(name)[1] > self.room:
            return "this turn has no room left for it"
        if self._staying(name, is_asked_for) is None:
            return f"there is no place for it beside {', '.join(self.active) or 'the prompt'}"
        return ""

    def add(self, name: str, *, is_asked_for: bool) -> None:
        """Unless it is active, or `why_not` gives a reason."""
        if name in self.active or self.why_not(name, is_asked_for=is_asked_for):
            return
        staying = self._staying(name, is_asked_for) or []
        self.dropped += [each for each in self.active if each not in staying]
        self.active, self.room = [*staying, name], self.room - self.shown(name)[1]
        self.added.append(name)

    def drop(self, name: str) -> None:
        self.active = [each for each in self.active if each != name]
        self.dropped.append(name)

    @property
    def gone(self) -> list[str]:
        return [name for name in dict.fromkeys(self.dropped) if name not in self.active]

    def briefed(self, remarks: list[str]) -> Briefed | None:
        ended = [
            f'[The skill "{name}" is no longer active. Stop following it.]' for name in self.gone
        ]
        renewed = [name for name in self.added if name in self.dropped]
        ended += [
            f'[The skill "{name}" has changed. What follows replaces it.]' for name in renewed
        ]
        briefings = (
            *(Briefing("skill", text) for text in ended),
            *(Briefing("skill", self.shown(name)[0], name) for name in self.added),
            *(Briefing("skill", f"[{text}]") for text in remarks),
        )
        return Briefed(briefings, tuple(dict.fromkeys(self.dropped))) if briefings else None

    def _staying(self, name: str, is_asked_for: bool) -> list[str] | None:
        """The lowest priority makes way first, then the oldest; a higher one only on request."""
        priority, staying = self.bound[name].priority, list(self.active)
        for other in sorted(self.active, key=lambda each: self.bound[each].priority):
            is_outranked = is_asked_for or self.bound[other].priority <= priority
            may_go = is_outranked and not self.bound[other].stays
            may_go |= self.bound[name].is_always and not self.bound[other].is_always
            if may_go and other not in self.added and not self._fits(name, staying):
                staying.remove(other)
        return staying if self._fits(name, staying) else None

    def _fits(self, name: str, beside: list[str]) -> bool:
        size = sum(self.shown(each)[1] for each in (*beside, name))
        return len(beside) < self.most and size <= self.budget


def all_ended(as_shown: Mapping[str, str]) -> Briefed | None:
    """For an agent that has no skills, in a session that has."""
    roster = Roster({}, lambda name: ("", 0), most=0, budget=0, room=0)
    roster.take_up(as_shown)
    return roster.briefed([])
