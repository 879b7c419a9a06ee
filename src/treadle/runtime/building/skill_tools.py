"""Stocking an agent with the tools that its skills need."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.core.entries import RETRIEVAL_TOOLS
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.skills.skills import Skills
from treadle.spec.problems import Report, did_you_mean
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.host import RUNTIME_TOOLS
from treadle.tools.policy import is_named
from treadle.tools.toolbox import Stock, Toolbox


def stock_for(
    toolbox: Toolbox,
    definition: Definition,
    faculties: Sequence[Faculty],
    sources: Sources,
    report: Report,
) -> Stock:
    """Blocks. A built-in tool that only skills ask for is locked until one of them is active."""
    bound = next((each.bound for each in faculties if isinstance(each, Skills)), {})
    of_skills = {name: each.skill.spec.tools for name, each in bound.items()}
    keys = definition.spec.tools
    required = {name for tools in of_skills.values() for name in tools.required_tools}
    if locked := required.intersection(toolbox.builtins).difference(keys.builtin, RUNTIME_TOOLS):
        keys = keys.model_copy(update={"builtin": (*keys.builtin, *sorted(locked))})
        definition = replace(definition, spec=definition.spec.model_copy(update={"tools": keys}))
    implied = (tool for faculty in faculties for tool in faculty.tools)
    stock = toolbox.stock(definition, implied, sources, report)
    known = [*stock.fixed, *RETRIEVAL_TOOLS, *set(RUNTIME_TOOLS).intersection(keys.builtin)]
    for each in bound.values():
        excluded = each.skill.spec.tools.excluded_tools
        if keys.require_first and is_named([keys.require_first], excluded):
            problem = f'{definition.spec.name} must call "{keys.require_first}" first, and cannot.'
            report.warn(each.skill.place("tools", "excluded_tools"), problem)
        for index, name in enumerate(each.skill.spec.tools.required_tools):
            if not (stock.sources or is_named(known, [name])):
                problem = f'{definition.spec.name} has no tool "{name}".{did_you_mean(name, known)}'
                report.warn(each.skill.place("tools", "required_tools", index), problem)
    return replace(stock, locked=frozenset(locked), of_skills=of_skills)
