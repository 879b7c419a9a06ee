"""The template of a role in `ephemeral_agents`, as a variant of the agent whose file has it."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.knowledge.faculty import Faculty
from treadle.runtime.building.agent import Agent
from treadle.runtime.building.kit import Kit
from treadle.spec.agent import AgentSpec
from treadle.spec.budget import AllowanceSpec
from treadle.spec.problems import Report, did_you_mean
from treadle.spec.project import Definition
from treadle.spec.tree import Map, locate
from treadle.tools.host import RUNTIME_TOOLS
from treadle.tools.policy import is_named, names_of
from treadle.tools.toolbox import Stock

_SPAWNING = "manage_ephemeral_agents"  # with it, a role would get round its own max_spawns


def cast_as(parent: Definition, index: int) -> Definition:
    """Its own prompt, model and limits. The rules on tools and the budgets are its parent's."""
    template = parent.spec.ephemeral_agents[index].template
    own = {
        "system_prompt": template.system_prompt,
        "llm": template.llm,
        "active_provider": template.active_provider,
        "tools": parent.spec.tools.model_copy(update={"require_first": ""}),
        "config": parent.spec.config.model_copy(update=template.limits),
        **({"rom": template.rom} if template.rom else {}),
    }
    spec = parent.spec.model_copy(update=own)
    node, place = locate(parent.tree, ("ephemeral_agents", index, "template"))
    return Definition(spec, spec, node if isinstance(node, Map) else Map(place))


def share_of(
    stock: Stock, faculties: Sequence[Faculty], granted: Sequence[str]
) -> tuple[Stock, tuple[Faculty, ...]]:
    """A faculty comes along only if one of its tools does."""
    kept = tuple(
        each for each in faculties if any(is_named(names_of(t), granted) for t in each.tools)
    )
    gone = {tool.schema.name for each in faculties if each not in kept for tool in each.tools}
    fixed = {name: tool for name, tool in stock.fixed.items() if name not in (*gone, _SPAWNING)}
    return replace(stock, fixed=fixed), kept


def check_grants(template: Definition, granted: Sequence[str], kit: Kit, report: Report) -> None:
    """`kit` is its parent's."""
    known = [name for tool in kit.tools.values() for name in names_of(tool) if name != _SPAWNING]
    known += [name for name in RUNTIME_TOOLS if name != "contact_human"]
    for name in granted:
        if name == _SPAWNING:
            report.error(template.place("tools"), f'a role cannot spawn. Take "{name}" out.')
        elif not is_named(known, [name]):
            hint = did_you_mean(name, known) or " Add it to the agent's own tools."
            message = f'a template has only tools of its agent, which has no "{name}".{hint}'
            report.error(template.place("tools"), message)


def limited_to(agent: Agent, dollars: float) -> Agent:
    """As if its file allowed a turn no more than that."""
    fallbacks = tuple(limited_to(each, dollars) for each in agent.fallbacks)
    return replace(agent, spec=_with_budget(agent.spec, dollars), fallbacks=fallbacks)


def _with_budget(spec: AgentSpec, dollars: float) -> AgentSpec:
    own = spec.budget.turn or AllowanceSpec()
    least = dollars if own.dollars is None else min(dollars, own.dollars)
    budget = spec.budget.model_copy(update={"turn": own.model_copy(update={"dollars": least})})
    return spec.model_copy(update={"budget": budget})
