"""What the turns of a check or a replay get in place of tools that have side effects."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.core.tool import Tool
from treadle.registry.compiler import Built
from treadle.runtime.building.agent import Agent
from treadle.runtime.tooling.attempts import Attempt
from treadle.spec.cases import CallSpec, StubSpec
from treadle.tools.policy import is_named

if TYPE_CHECKING:
    from treadle.runtime.building.deployment import Deployment

NOT_RUN = Attempt("error", "not_run: this is a test, and it has no result for this call.")


class Made(NamedTuple):
    """A call, as the model wrote it."""

    names: Sequence[str]  # the tool's own comes first
    arguments: dict[str, Any]

    def fits(self, wanted: CallSpec) -> bool:
        return is_named(self.names, [wanted.tool]) and all(
            name in self.arguments and _is_equal(self.arguments[name], value)
            for name, value in wanted.arguments.items()
        )


@dataclass(eq=False)
class Trial:
    """One conversation, with the turns that it hands to other agents."""

    built: "Built[Deployment]"
    stubs: Sequence[StubSpec] = ()
    calls: list[Made] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)  # tools that neither ran nor had a stub
    _used: set[int] = field(default_factory=set)

    def stubbed(self, call: Made) -> Attempt | None:
        """Of those that fit most closely, the first that is unused, or else the last."""
        fitting = {at: len(each.arguments) for at, each in enumerate(self.stubs) if call.fits(each)}
        if not (closest := [at for at in fitting if fitting[at] == max(fitting.values())]):
            return None
        self._used.add(at := next((at for at in closest if at not in self._used), closest[-1]))
        stub = self.stubs[at]
        if stub.error:
            return Attempt("error", stub.error)
        is_text = isinstance(stub.result, str)
        return Attempt(
            "ok", stub.result if is_text else json.dumps(stub.result, ensure_ascii=False)
        )


def is_harmless(tool: Tool, agent: Agent) -> bool:
    own = (each for faculty in agent.faculties if faculty.runs_in_trials for each in faculty.tools)
    return tool.contract.read_only or any(each.schema.name == tool.schema.name for each in own)


def _is_equal(given: Any, wanted: Any) -> bool:
    """A file cannot well say whether an id is text or a number, so 7 is "7"."""
    is_scalar = all(isinstance(each, str | int | float) for each in (given, wanted))
    return bool(given == wanted or (is_scalar and str(given) == str(wanted)))
