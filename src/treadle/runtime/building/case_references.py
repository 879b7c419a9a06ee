"""What is wrong with `checks` and `rollout`, which only the built agent can tell."""

from collections.abc import Iterator

from treadle.runtime.building.agent import Agent
from treadle.spec.cases import CaseSpec
from treadle.spec.problems import Report, did_you_mean
from treadle.spec.project import Definition
from treadle.tools.host import RUNTIME_TOOLS
from treadle.tools.output import schema_problem
from treadle.tools.policy import is_named, names_of
from treadle.tools.toolbox import Stock

_Path = tuple[str | int, ...]


def check_cases(definition: Definition, stock: Stock, agent: Agent, report: Report) -> None:
    spec, names = definition.spec, set[str]()
    known = [*RUNTIME_TOOLS, *(name for each in stock.fixed.values() for name in names_of(each))]
    has_more = stock.sources or spec.delegates or definition.workflow
    for at, case in enumerate(definition.shown.checks):
        if case.name in names:
            message = f'two checks are called "{case.name}". Rename one.'
            report.error(definition.place("checks", at, "name"), message)
        names.add(case.name)
        if (schema := case.expect.json_schema) and (problem := schema_problem(schema)):
            place = definition.place("checks", at, "expect", "json_schema")
            report.error(place, f'"json_schema" is no JSON Schema: {problem}')
        for tool, path in () if has_more else _tools_in(case):
            hint = did_you_mean(tool, known)
            # `never_calls` may guard against a tool that a later edit adds, so only a slip counts.
            if not is_named(known, [tool]) and (hint or "never_calls" not in path):
                message = f'the agent has no tool "{tool}".{hint}'
                report.warn(definition.place("checks", at, *path), message)
    for path in _cost_limits(definition) if agent.model.price is None else ():
        message = f"the price of {agent.model.label} is unknown, so this fails. Set llm.price."
        report.warn(definition.place(*path), message)


def _tools_in(case: CaseSpec) -> Iterator[tuple[str, _Path]]:
    yield from ((s.tool, ("tool_results", at)) for at, s in enumerate(case.tool_results))
    for key, calls in (("calls", case.expect.calls), ("never_calls", case.expect.never_calls)):
        yield from ((call.tool, ("expect", key, at)) for at, call in enumerate(calls))


def _cost_limits(definition: Definition) -> Iterator[_Path]:
    spec = definition.spec
    if definition.workflow:  # whose members have models of their own
        return
    for at, case in enumerate(spec.checks):
        if case.expect.max_cost is not None:
            yield "checks", at, "expect", "max_cost"
    for key in ("max_cost", "max_cost_ratio"):
        if spec.rollout and getattr(spec.rollout, key) is not None:
            yield "rollout", key
