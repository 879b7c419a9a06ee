"""Which tools an agent has now, on what terms, and which of them its model is shown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import Struct

from treadle.context.retrieval_tools import RETRIEVAL_SCHEMAS
from treadle.core.model import ToolSchema
from treadle.core.tool import Action, Contract, Tool
from treadle.runtime.tooling.asking import contact_human
from treadle.spec.skills import MANAGE_SKILLS, SkillToolsSpec
from treadle.spec.tools import ServerToolsSpec, ToolsSpec
from treadle.tools.function import FunctionTool
from treadle.tools.host import RUNTIME_TOOLS
from treadle.tools.policy import is_named, names_of
from treadle.tools.search import ToolSearch, weight_of
from treadle.tools.threads import ToolThreads
from treadle.tools.toolbox import KNOWLEDGE_TOOLS, Stock

_MOST_FOUND_TOKENS = 12_000
_ONLY_ANSWERS = "final_answer"  # no list of tools takes it away
# Of a tool that waits for an agent, which may wait for a person. No contract shortens it.
NO_TIMEOUT = 10 * 365 * 86_400.0


class _OnTerms(Struct, frozen=True):
    """A tool under the contract that the agent's file gives it."""

    schema: ToolSchema
    contract: Contract
    aliases: Sequence[str]
    prepare: Callable[[dict[str, Any]], Action]


class Kit(Struct, frozen=True):
    tools: Mapping[str, Tool]  # what the model may call, but for the retrieval tools
    hidden: Mapping[str, Tool]
    deferred: Mapping[str, ToolSchema]
    retrieval: Sequence[ToolSchema]  # which each turn makes
    found_tokens: int  # the room for deferred tools that were found
    locked: frozenset[str]  # which the agent has only while a skill that needs them is active
    of_skills: Mapping[str, SkillToolsSpec]

    @property
    def shown(self) -> list[ToolSchema]:
        unshown = self.locked.union(self.deferred)
        return [
            *(t.schema for name, t in self.tools.items() if name not in unshown),
            *self.retrieval,
        ]

    @property
    def extra_tokens(self) -> int:
        """The most that tools which are not always shown may take."""
        lent = self.under(self.of_skills)[0]
        return self.found_tokens + sum(weight_of(self.tools[name].schema) for name in lent)

    def under(self, skills: Iterable[str]) -> tuple[frozenset[str], frozenset[str]]:
        """With these skills active: the tools that are shown besides, and those that are off."""
        if not (active := [self.of_skills[name] for name in skills if name in self.of_skills]):
            return frozenset(), self.locked
        required = self._matching([name for each in active for name in each.required_tools])
        excluded = self._matching([name for each in active for name in each.excluded_tools])
        lent = required & self.locked.union(self.deferred)
        return lent, (self.locked - lent) | (excluded - {MANAGE_SKILLS})

    def _matching(self, patterns: Sequence[str]) -> frozenset[str]:
        return frozenset(n for n, tool in self.tools.items() if is_named(names_of(tool), patterns))

    def named(self, name: str) -> Tool | None:
        every = {**self.tools, **self.hidden}
        by_alias = (tool for tool in every.values() if is_named(tool.aliases, [name]))
        return every.get(name) or next(by_alias, None)

    def compensator(self, name: str) -> Tool | str | None:
        """A name, if the tool that it stands for is gone."""
        undo = self.tools[name].contract.compensate if name in self.tools else None
        return (self.named(undo) or undo) if isinstance(undo, str) else undo

    def offered(self, found: Sequence[str]) -> frozenset[str]:
        """The most recently found, as far as there is room."""
        names, room = set(), self.found_tokens
        for name in dict.fromkeys(reversed(found)):
            if name in self.deferred and (weight := weight_of(self.deferred[name])) <= room:
                room -= weight
                names.add(name)
        return frozenset(names)


def assemble(
    keys: ToolsSpec,
    server: ServerToolsSpec,
    stock: Stock,
    live: Iterable[Tool],
    threads: ToolThreads,
    window: int,
    lists: Sequence[Sequence[str]] = (),
) -> Kit:
    """Blocks. An agent's own tool wins over a server's of the same name.

    The runtime's tools take no contract: a timeout for `*` must not cut a person's answer off.
    The model can call only what each of `lists` names. The rest can still compensate.
    """

    def is_listed(names: Sequence[str]) -> bool:
        return all(is_named(names, [*each, _ONLY_ANSWERS]) for each in lists)

    every = {tool.schema.name: tool for tool in live if tool.schema.name not in RUNTIME_TOOLS}
    every |= stock.fixed
    every = {
        name: _on_terms(tool, keys)
        for name, tool in every.items()
        if not is_named(names_of(tool), keys.hide)
    }
    tools = {
        name: tool
        for name, tool in every.items()
        if not tool.contract.hidden and is_listed(names_of(tool))
    }
    hidden = {name: tool for name, tool in every.items() if name not in tools}
    tools |= stock.lent

    def has(name: str, *, is_implied: bool) -> bool:
        is_implied &= not (keys.none or server.none)
        return (is_implied or name in keys.builtin) and not is_named([name], keys.hide)

    if has("contact_human", is_implied=False) and is_listed(["contact_human"]):
        tools["contact_human"] = FunctionTool(contact_human, threads)
    unlocked = {name: tool for name, tool in tools.items() if name not in stock.locked}
    deferred: dict[str, ToolSchema] = {}
    if has("tool_search", is_implied=not (keys.minimal or server.minimal)):
        deferred = _deferred(unlocked, stock.fixed, keys, server.defer_after, window)
    room = min(window // 6, _MOST_FOUND_TOKENS) if deferred else 0
    if deferred or has("tool_search", is_implied=False):
        searched = deferred or {name: tool.schema for name, tool in unlocked.items()}
        search = ToolSearch(searched, room).tool_search
        tools["tool_search"] = FunctionTool(search, threads)
    retrieval = [schema for schema in RETRIEVAL_SCHEMAS if has(schema.name, is_implied=True)]
    return Kit(tools, hidden, deferred, retrieval, room, stock.locked, stock.of_skills)


def _on_terms(tool: Tool, keys: ToolsSpec) -> Tool:
    contract = tool.contract
    for pattern, terms in keys.contracts.items():
        if is_named(names_of(tool), [pattern]):
            contract = replace(contract, **terms.model_dump(exclude_unset=True))
    if contract is tool.contract:
        return tool
    if tool.contract.timeout == NO_TIMEOUT:
        contract = replace(contract, timeout=NO_TIMEOUT)
    return _OnTerms(tool.schema, contract, tool.aliases, tool.prepare)


def _deferred(
    tools: Mapping[str, Tool], fixed: Mapping[str, Tool], keys: ToolsSpec, most: int, window: int
) -> dict[str, ToolSchema]:
    """The lazy ones; then, if too many remain, those of servers; then all."""
    staying = [
        name
        for name, tool in tools.items()
        if name in (*RUNTIME_TOOLS, *KNOWLEDGE_TOOLS)
        or is_named(names_of(tool), [keys.require_first])
    ]
    shown = {name for name in tools if name not in staying and not tools[name].contract.lazy}
    lent = shown - fixed.keys()
    if len(shown) > most or sum(weight_of(tools[name].schema) for name in lent) > window // 3:
        shown -= lent
    if len(shown) > most:
        shown = set()
    return {name: tools[name].schema for name in tools if name not in (*shown, *staying)}
