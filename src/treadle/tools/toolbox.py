"""Every family of tools, and the one way in which an agent gets its own."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from treadle.core.entry_points import TOOLS, offered
from treadle.core.logs import log_bug
from treadle.core.tool import Tool, ToolSource
from treadle.spec.problems import Report, SpecError, did_you_mean
from treadle.spec.project import Definition
from treadle.spec.skills import SkillToolsSpec
from treadle.spec.sources import Sources
from treadle.tools.backends.supplier import Backends
from treadle.tools.code.supplier import CodeTools
from treadle.tools.documents.supplier import DocumentTools
from treadle.tools.files.supplier import FileTools
from treadle.tools.host import RUNTIME_TOOLS, Host, Supplier
from treadle.tools.images import ImageTools
from treadle.tools.loading import ToolLoader
from treadle.tools.mcp.supplier import McpServers
from treadle.tools.network.supplier import NetworkTools

KNOWLEDGE_TOOLS = (  # which come with a block in the agent's file
    *("manage_skills", "load_pattern", "graph_memory", "task_board"),
    *("search_documents", "final_answer", "present_plan"),
    *("task", "manage_ephemeral_agents", "send_message", "publish", "read_session"),
    *("shared_memory_read", "shared_memory_write", "top_n_query", "group_by_query"),
    "agent_management",
)
_WHY_LEFT_OUT = dict.fromkeys(
    ("send_message", "read_session"), "only the copies that a coordinator workflow makes have it"
)


@dataclass
class Stock:
    """One agent's tools."""

    fixed: dict[str, Tool] = field(default_factory=dict)
    sources: list[ToolSource] = field(default_factory=list)
    lent: Mapping[str, Tool] = field(default_factory=dict)  # for one turn, by who began it
    locked: frozenset[str] = frozenset()  # those that only skills ask for
    of_skills: Mapping[str, SkillToolsSpec] = field(default_factory=dict)


class Toolbox:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.mcp, files = McpServers(host), FileTools(host)
        self.backends = Backends(host, self.mcp)
        self._python = ToolLoader(host.settings().root, host.threads)
        self._suppliers: list[Supplier] = [
            files,
            CodeTools(host, files),
            DocumentTools(host, files),
            ImageTools(host, files),
            NetworkTools(host),
            self.mcp,
            self.backends,
        ]

    @property
    def builtins(self) -> list[str]:
        return [*RUNTIME_TOOLS, *(name for each in self._suppliers for name in each.builtins)]

    def stock(
        self, definition: Definition, implied: Iterable[Tool], sources: Sources, report: Report
    ) -> Stock:
        """Blocks."""
        stock = Stock({tool.schema.name: tool for tool in implied})
        for supplier in self._suppliers:
            try:
                for each in supplier.supply(definition, sources, report):
                    if isinstance(each, Tool):
                        stock.fixed[each.schema.name] = each
                    else:
                        stock.sources.append(each)
            except SpecError as error:
                report.add(error.problems)
        known = [*self.builtins, *stock.fixed]
        for index, name in enumerate(definition.spec.tools.builtin):
            if name in known:
                continue
            place, installed = definition.place("tools", "builtin", index), offered(TOOLS)
            if name in KNOWLEDGE_TOOLS:
                why = _WHY_LEFT_OUT.get(name, "its block is missing or not enabled")
                report.warn(place, f'"{name}" is left out, as {why}.')
            elif name not in installed:
                message = f'there is no built-in tool "{name}" in this version, so it is left out.'
                report.warn(
                    place, message + did_you_mean(name, [*known, *KNOWLEDGE_TOOLS, *installed])
                )
            elif tool := self._python.installed(name, place, report):
                stock.fixed[name] = tool
        taken = {*stock.fixed, *RUNTIME_TOOLS}
        stock.fixed |= self._python.load(definition, taken, sources, report)
        return stock

    def forget(self) -> None:
        self._python.forget()

    async def run(self) -> None:
        """Runs until cancelled."""
        async with asyncio.TaskGroup() as group:
            for supplier in self._suppliers:
                group.create_task(_chores(supplier))


async def _chores(supplier: Supplier) -> None:
    try:
        await supplier.run()
    except Exception as error:  # which must not stop the other families
        log_bug("a family of tools stopped", error)
