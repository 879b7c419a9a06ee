"""Whom an agent's file lets it reach, and what its model is told of them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from treadle.core.errors import TreadleError
from treadle.core.text import shorten
from treadle.core.tool import ToolError
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.spec.agent import AgentSpec
from treadle.spec.delegation import DelegateSpec, EphemeralAgentSpec, SpawnTriggerSpec
from treadle.spec.problems import Report, did_you_mean
from treadle.spec.project import Definition
from treadle.tools.host import RUNTIME_TOOLS
from treadle.tools.policy import is_named, names_of

Target = DelegateSpec | EphemeralAgentSpec
_MOST, _DESCRIPTION_CHARACTERS = 100, 500
_OCCASIONS = {
    "consensus_not_reached": "those whom you asked do not agree",
    "confidence_below": "you, or those whom you asked, are unsure",
    "tie_detected": "a vote is tied",
    "escalation_requested": "the user or an agent asks to escalate",
}
_MEASURES = {"consensus_not_reached": "agreement", "confidence_below": "confidence"}


class Menu:
    def __init__(self, spec: AgentSpec) -> None:
        self.delegates = {each.agent: each for each in spec.delegates}
        self.roles = {each.role: each for each in spec.ephemeral_agents}
        aliases = {each.template.name: each for each in spec.ephemeral_agents if each.template.name}
        self._targets: dict[str, Target] = {**aliases, **self.roles, **self.delegates}

    def find(self, name: str) -> Target:
        if name not in self._targets:
            known = ", ".join([*self.delegates, *self.roles])
            raise ToolError(f'unknown_agent: you cannot reach "{name[:200]}", only: {known}.')
        return self._targets[name]

    def problems(self, engine: Engine) -> list[str]:
        problems: list[str] = []
        for name, delegate in self.delegates.items():
            try:
                problems += _idle_terms(delegate, engine.registry.serving(name)[1].agent)
            except TreadleError as error:
                problems.append(f'The delegate "{name}" takes no tasks. {error.message}')
        return problems

    def for_tasks(self, engine: Engine | None) -> str:
        """Another agent's description is as it is now, and is unknown without an engine."""
        lines = [
            _line(name, each.description or _description_of(name, engine))
            for name, each in self.delegates.items()
        ]
        lines += [
            _line(name, each.template.description, "It remembers its earlier tasks.")
            for name, each in self.roles.items()
            if each.trigger.type == "always"
        ]
        return "\n".join(["The agents:", *lines]) if lines else ""

    def for_spawning(self) -> str:
        lines = [
            _line(name, each.template.description, _occasion(each.trigger), _allowance(each))
            for name, each in self.roles.items()
        ]
        lines += [_line(name) for name in self.delegates]
        return "\n".join(["You can spawn:", *lines])


def name_of(target: Target) -> str:
    return target.agent if isinstance(target, DelegateSpec) else target.role


def check_menu(definition: Definition, report: Report) -> None:
    spec, seen = definition.spec, set()
    blocks: dict[str, Sequence[Target]] = {
        "delegates": spec.delegates,
        "ephemeral_agents": spec.ephemeral_agents,
    }
    for key, targets in blocks.items():
        if len(targets) > _MOST:
            report.error(definition.place(key), f'"{key}" may list {_MOST}. Take some out.')
        for index, target in enumerate(targets):
            if (name := name_of(target)) in seen:
                message = f'"{name}" is a delegate or a role already. Keep one of them.'
                report.error(definition.place(key, index), message)
            seen.add(name)
    report.raise_errors()  # before any template is built
    for index, policy in enumerate(spec.ephemeral_agents):
        trigger, place = policy.trigger, definition.place("ephemeral_agents", index, "trigger")
        if trigger.threshold is not None and trigger.type not in _MEASURES:
            report.warn(place, f'"threshold" has no effect: it is for {" and ".join(_MEASURES)}.')
        if trigger.type == "custom" and not trigger.condition:
            report.warn(place, 'a custom trigger has no effect without a "condition".')


def _idle_terms(delegate: DelegateSpec, agent: Deployment) -> Iterator[str]:
    name, definition = delegate.agent, agent.definition
    if definition.workflow and delegate.max_turns:
        yield f'"max_turns" has no effect on the workflow "{name}". Set it in its members.'
    if not (definition.workflow or definition.spec.delegates or agent.stock.sources):
        known = [*RUNTIME_TOOLS, *(n for t in agent.stock.fixed.values() for n in names_of(t))]
        for tool in delegate.tools or ():
            if not is_named(known, [tool]):
                yield f'The delegate "{name}" has no tool "{tool}".{did_you_mean(tool, known)}'


def _description_of(name: str, engine: Engine | None) -> str:
    with suppress(TreadleError):
        if engine and (live := engine.registry.find(name).live):
            return live.definition.spec.description
    return ""


def _line(name: str, *remarks: str) -> str:
    said = " ".join(shorten(each, _DESCRIPTION_CHARACTERS) for each in remarks if each)
    return f"- {name}: {said}" if said else f"- {name}"


def _occasion(trigger: SpawnTriggerSpec) -> str:
    when = _OCCASIONS.get(trigger.type or "", "")
    if trigger.threshold is not None and (measure := _MEASURES.get(trigger.type or "")):
        when += f" ({measure} below {trigger.threshold:.0%})"
    when = " and ".join(filter(None, (when, trigger.condition.rstrip(". "))))
    return when and f"Spawn it when {when}."


def _allowance(policy: EphemeralAgentSpec) -> str:
    return f"At most {policy.max_spawns} in this conversation." if policy.max_spawns else ""
