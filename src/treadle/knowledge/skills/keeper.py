"""Giving an agent its skills, and saying what is amiss with them."""

from collections.abc import Mapping

from treadle.knowledge.faculty import Blueprint, Faculty, Keeper
from treadle.knowledge.patterns.library import index_of, library_of
from treadle.knowledge.skills import wording
from treadle.knowledge.skills.binding import Bound, bind, skill_keys
from treadle.knowledge.skills.skills import Skills
from treadle.knowledge.skills.triggers import Triggers
from treadle.providers.model import Model
from treadle.providers.selection import UnknownProvider
from treadle.spec.problems import did_you_mean, rejected
from treadle.spec.skills import SkillsSpec


class SkillKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        if not ((keys := skill_keys(blueprint)) and (bound := bind(blueprint, keys))):
            return None
        has_refs = any(each.skill.spec.pattern_refs for each in bound.values())
        patterns = index_of(library_of(blueprint).items.values()) if has_refs else {}
        triggers = Triggers(bound, keys, self.site.search, _router(blueprint, keys))
        skills = Skills(self.site, keys, bound, triggers, patterns, blueprint.window)
        _check_references(blueprint, bound, patterns)
        _check_limits(blueprint, skills)
        return skills


def _router(blueprint: Blueprint, keys: SkillsSpec) -> tuple[Model, ...]:
    if not keys.router_model_override:
        return ()
    place = blueprint.definition.place("config", "skills", "router_model_override")
    try:
        models = blueprint.choose("classifier", keys.router_model_override)
    except UnknownProvider as error:
        raise rejected(place, str(error)) from None
    if keys.router_enabled is False:
        blueprint.report.warn(place, 'it has no effect, as "router_enabled" is false.')
    elif problem := models[0].problem:
        blueprint.report.warn(place, problem)
    return models


def _check_references(
    blueprint: Blueprint, bound: Mapping[str, Bound], patterns: Mapping[str, object]
) -> None:
    agent, report, commands = blueprint.definition.spec, blueprint.report, dict[str, str]()
    servers = [each.server for each in agent.tools.mcp]
    board = agent.memory.task_board
    has_board = board.enabled if board else blueprint.lists("task_board")
    for each in bound.values():
        skill, spec = each.skill, each.skill.spec
        for what, path, names, known in (
            ("pattern", ("pattern_refs",), spec.pattern_refs, list(patterns)),
            ("skill", ("skill_refs",), spec.skill_refs, list(bound)),
            ("MCP server", ("tools", "mcp_servers"), spec.tools.mcp_servers, servers),
        ):
            for index, name in enumerate(names):
                if name not in known:
                    problem = f'{agent.name} has no {what} "{name}".{did_you_mean(name, known)}'
                    report.warn(skill.place(*path, index), problem)
        for command in each.commands:
            if (first := commands.setdefault(command, each.name)) != each.name:
                problem = f'"{command}" is also a command of the skill "{first}". Rename one.'
                report.warn(skill.place("trigger", "slash_commands"), problem)
        wants_tasks = agent.config.skills and agent.config.skills.tasks_enabled
        if spec.task_template and wants_tasks and not has_board:
            problem = f'{agent.name} has no "memory.task_board", so this makes no tasks.'
            report.warn(skill.place("task_template"), problem)


def _check_limits(blueprint: Blueprint, skills: Skills) -> None:
    budget, report = skills.budget(blueprint.window), blueprint.report
    # A token is at least a byte, so small skills need no counting.
    sizes = {name: len(wording.body_of(b.skill.spec).encode()) for name, b in skills.bound.items()}
    at_once = [name for name, each in skills.bound.items() if each.mode != "lazy"]
    is_crowded = len(at_once) > skills.keys.max_concurrent_skills
    if max(*sizes.values(), sum(sizes[name] for name in at_once)) > budget:
        texts = skills.texts(budget)
        is_crowded |= sum(texts[name][1] for name in at_once) > budget
        for name, each in skills.bound.items():
            if (
                wording.is_cut(texts[name][0])
                and (each.skill.spec.max_prompt_tokens or budget) >= budget
            ):
                report.warn(
                    each.skill.place("prompt"),
                    f"{blueprint.definition.spec.name} shows only the first {budget:,} tokens of "
                    'this skill, unless the model asks for more. Raise "context_budget_percent".',
                )
    if is_crowded:
        report.warn(
            blueprint.definition.place("config", "skills"),
            f"{', '.join(at_once)} cannot all be active at once. "
            'Raise "max_concurrent_skills" or "context_budget_percent".',
        )
