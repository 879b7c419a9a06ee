"""Checking the names in an agent's `tools` block: a rule on a misspelt one guards nothing."""

from collections.abc import Iterator

from msgspec import Struct

from treadle.core.model import ANY_TOOL
from treadle.core.tool import Tool
from treadle.runtime.building.kit import Kit
from treadle.spec.problems import Report, did_you_mean
from treadle.spec.project import Definition
from treadle.spec.tools import ToolsSpec
from treadle.tools.host import RUNTIME_TOOLS
from treadle.tools.output import schema_problem
from treadle.tools.policy import is_named
from treadle.tools.toolbox import Stock

_Path = tuple[str | int, ...]


def check_references(definition: Definition, stock: Stock, kit: Kit, report: Report) -> None:
    undoers = (tool.contract.compensate for tool in stock.fixed.values())
    own = {undo.schema.name: undo for undo in undoers if isinstance(undo, Tool)} | stock.fixed
    checker = _Checker(definition, own, bool(stock.sources), report)
    checker.check_names()
    checker.check_arguments()
    checker.check_contracts()
    checker.check_compensators(kit)
    checker.check_required(kit)


class _Checker(Struct, frozen=True):
    definition: Definition
    own: dict[str, Tool]
    has_more: bool  # the tools of an MCP server are not known yet
    report: Report

    @property
    def keys(self) -> ToolsSpec:
        return self.definition.spec.tools

    def check_names(self) -> None:
        known = [*self.own, *RUNTIME_TOOLS]
        for pattern, path in self._patterns():
            if not is_named(known, [pattern]):
                problem = f'the agent has no tool "{pattern}".'
                self._missing(path, problem, did_you_mean(pattern, known))

    def check_arguments(self) -> None:
        for at, hook in enumerate(self.keys.hooks):
            tools = [tool for name, tool in self.own.items() if is_named([name], [hook.scope])]
            if not tools:
                continue
            taken = [name.lower() for tool in tools for name in _arguments_of(tool)]
            paths = hook.matcher.param_path if hook.matcher else "", hook.stmt_param
            for path in filter(None, paths):
                if (name := path.partition(".")[0]).lower() not in taken:
                    problem = f'"{hook.scope}" has no argument "{name}".'
                    self._missing(("hooks", at), problem, did_you_mean(name, taken))

    def check_contracts(self) -> None:
        contracts, report = self.keys.contracts, self.report
        can_cost = self.keys.custom or any(terms.cost for terms in contracts.values())
        for pattern, terms in contracts.items():
            place = self.definition.place("tools", "contracts", pattern)
            if terms.output_schema and (problem := schema_problem(terms.output_schema)):
                report.error(place, f'"output_schema" is no valid JSON Schema: {problem}.')
            if pattern.lower() in RUNTIME_TOOLS:
                report.error(place, f'"{pattern}" takes no contract. Use a rule under "hooks".')
            if terms.max_cost is not None and not can_cost:
                report.warn(place, '"max_cost" has no effect, as calls are free. Add "cost".')

    def check_compensators(self, kit: Kit) -> None:
        place = self.definition.place("tools")
        for name, tool in kit.tools.items():
            if (undo := tool.contract.compensate) in RUNTIME_TOOLS:
                self.report.error(place, f'"{undo}" cannot compensate "{name}". Name another tool.')
            elif isinstance(undo := kit.compensator(name), str) and not self.has_more:
                problem = f'"{name}" is compensated by "{undo}", which the agent does not have.'
                self.report.error(place, problem + (did_you_mean(undo, self.own) or " Add it."))

    def check_required(self, kit: Kit) -> None:
        name = self.keys.require_first
        if name and not (self.has_more or (kit.tools if name == ANY_TOOL else name in kit.tools)):
            problem = f'the agent has no tool to call for "{name}".{did_you_mean(name, kit.tools)}'
            self.report.error(self.definition.place("tools", "require_first"), problem)

    def _patterns(self) -> Iterator[tuple[str, _Path]]:
        keys, permissions = self.keys, self.keys.permissions
        yield from ((pattern, ("contracts", pattern)) for pattern in keys.contracts)
        yield from ((pattern, ("hide", at)) for at, pattern in enumerate(keys.hide))
        for at, hook in enumerate(keys.hooks):
            yield from ((each, ("hooks", at)) for each in (hook.scope, hook.source_tool) if each)
        for pattern in (*permissions.disabled_tools, *permissions.allowed_tools):
            yield pattern, ("permissions",)

    def _missing(self, path: _Path, problem: str, hint: str) -> None:
        """With tools that are yet to come, only a near miss is worth a word."""
        place = self.definition.place("tools", *path)
        if hint and not self.has_more:
            self.report.error(place, problem + hint)
        elif hint or not self.has_more:
            self.report.warn(place, problem + hint)


def _arguments_of(tool: Tool) -> list[str]:
    return list(tool.schema.parameters.get("properties", ()))
