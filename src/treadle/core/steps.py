"""What one turn handed to other agents, read from its entries."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from treadle.core.entries import Body, Concluded, Noted, RunBegun, Stepped, Stepping


@dataclass(slots=True)
class Steps:
    run: RunBegun | None = None
    open: dict[str, Stepping] = field(default_factory=dict)
    ended: dict[str, Stepped] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    seats: Counter[str] = field(default_factory=Counter)  # the steps begun in each session
    conclusion: Concluded | None = None

    @property
    def model_calls(self) -> int:
        return sum(each.model_calls for each in self.ended.values())

    @property
    def tool_calls(self) -> int:
        return sum(each.tool_calls for each in self.ended.values())

    def apply(self, body: Body) -> None:
        match body:
            case RunBegun():
                self.run = body
            case Stepping():
                self.open[body.step] = body
                self.seats[body.session] += 1
            case Stepped():
                self.open.pop(body.step, None)
                self.ended[body.step] = body
            case Noted(step, value):
                self.notes[step] = value
            case Concluded():
                self.conclusion = body
