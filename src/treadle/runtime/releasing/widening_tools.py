"""What a revision's tools, and the terms on which it has them, allow beyond another's."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from treadle.core.tool import Contract, Tool
from treadle.knowledge.skills.skills import Skills
from treadle.registry.compiler import Built
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.releasing.widening_keys import KEYS, Wider
from treadle.runtime.releasing.widening_specs import Side, compare, sentence
from treadle.spec.policy import HookSpec, PermissionsSpec
from treadle.spec.skill_files import Skill
from treadle.spec.tools import ContractSpec, ToolsSpec
from treadle.tools.mcp.source import McpSource
from treadle.tools.policy import is_named

Agent = Built[Deployment]
_CLAIMS = {
    "read_only": "is now claimed to be read-only, so checks and replays run it",
    "idempotent": "is now claimed to be idempotent, so it may run twice",
    "requires_approval": "no longer needs approval",
    "hidden": "is no longer hidden from the model",
    "timeout": "may take longer",
    "max_cost": "may cost more in a turn",
    "cost": "counts for less in budgets",
}
# What an MCP server may say of a tool of its own, which is not known until it is connected.
_REMOTE = (Contract(), Contract(read_only=True, idempotent=True))


def own_tools(built: Agent | None) -> dict[str, Tool]:
    """Without those of MCP servers, which come and go, and those that only read its session."""
    if built is None:
        return {}
    kit, fixed = built.agent.latest.kit, built.agent.stock.fixed
    every = {**kit.tools, **kit.hidden}
    return {name: every[name] for name in sorted(every) if name in (*fixed, "contact_human")}


def skills_of(built: Agent | None) -> dict[str, Skill]:
    faculties = built.agent.faculties if built else ()
    bound = next((each.bound for each in faculties if isinstance(each, Skills)), {})
    return {name: each.skill for name, each in bound.items()}


def tools_widened(before: Agent | None, after: Agent) -> Iterator[str]:
    had, stock, written = own_tools(before), after.agent.stock, _as_written(after)
    for name, tool in own_tools(after).items():
        shown = written.get(name, name)
        if before is None or name not in had:
            yield f"New tool: {shown}{' (while a skill needs it)' * (name in stock.locked)}."
            yield from _loosened(shown, stock.fixed.get(name, tool).contract, tool.contract)
            continue
        if name in before.agent.stock.locked and name not in stock.locked:
            yield f"{shown} no longer waits for a skill that needs it."
        yield from _loosened(shown, had[name].contract, tool.contract)
    if before:
        yield from _code_changed(before, after)
    if any(isinstance(each, McpSource) for each in stock.sources):
        yield from _remote_terms(before, after)
    old_skills = skills_of(before)
    for name, skill in skills_of(after).items():
        if (old := old_skills.get(name)) is None:
            yield f"New skill: {name}."
            continue
        if old.is_risky and not skill.is_risky:
            yield f"The skill {name} no longer needs approval."
        was, now = old.spec.tools, skill.spec.tools
        if set(was.excluded_tools) - set(now.excluded_tools):
            yield f"The skill {name} switches fewer tools off."
        if set(now.required_tools) - set(was.required_tools):
            yield f"The skill {name} brings more tools."


def rules_widened(old: Side, new: Side) -> Iterator[str]:
    """Of two `tools` blocks."""
    path, was, now = "tools.permissions.", old["permissions"], new["permissions"]
    yield from compare(PermissionsSpec, was, now, path)
    if was.value.require_approval and now.value.require_approval and not was.value.yolo:
        if now.value.yolo:
            yield f"{path}yolo is switched on, so calls need no approval."
        if exempt := now["allowed_tools"].beyond(was["allowed_tools"]):
            yield f"No longer in need of approval: {exempt}."
        if now.value.default_action == "allow" and was.value.default_action == "deny":
            yield "A call that nobody approves in time now runs."
        elif (
            now.value.default_action == "allow"
            and now.value.timeout_seconds < was.value.timeout_seconds
        ):
            yield "A call that nobody approves runs sooner."
    yield from _hooks(old.value, new.value)


def _hooks(old: ToolsSpec, new: ToolsSpec) -> Iterator[str]:
    def called(hook: HookSpec) -> str:
        return f'rule "{hook.name}"' if hook.name else f"rule on {hook.scope}"

    def has(keys: ToolsSpec, hook: HookSpec) -> bool:
        return any(each.model_copy(update={"name": hook.name}) == hook for each in keys.hooks)

    added = [hook for hook in new.hooks if not has(old, hook)]
    for hook in old.hooks:
        if hook.kind != "allow" and not has(new, hook):
            is_changed = any(called(each) == called(hook) for each in added)
            yield f"The {called(hook)} {'changed' if is_changed else 'is removed'}."
    if old.permissions.require_approval:  # which is all that such a rule lifts
        allowing = (hook for hook in added if hook.kind == "allow")
        yield from (f"The {called(hook)} lets calls run without approval." for hook in allowing)


def _loosened(name: str, old: Contract, new: Contract) -> Iterator[str]:
    for key, when in KEYS[ContractSpec].items():
        was, now = (Side(_term(each, key)) for each in (old, new))
        if key == "timeout" and None in (was.value, now.value):  # the server's, not an endless one
            when = Wider.CHANGED
        if was.value != now.value and sentence(when, was, now, key):
            is_known = when is not Wider.CHANGED
            yield f"{name} {_CLAIMS[key]}." if is_known else f'The "{key}" of {name} changed.'


def _term(contract: Contract, key: str) -> Any:
    value = getattr(contract, key)
    return value.schema.name if isinstance(value, Tool) else value


def _remote_terms(before: Agent | None, after: Agent) -> Iterator[str]:
    """Each pattern of the file stands for the tools that it may name."""
    old = before.definition.shown.tools if before else ToolsSpec()
    new, local = after.definition.shown.tools, {*own_tools(before), *after.agent.stock.fixed}

    def terms(keys: ToolsSpec, name: str, contract: Contract) -> Contract:
        for pattern, given in keys.contracts.items():
            if is_named([name], [pattern]):
                contract = replace(contract, **given.model_dump(exclude_unset=True))
        return contract

    for name in sorted({*old.contracts, *new.contracts} - local):
        for own in _REMOTE:
            yield from _loosened(name, terms(old, name, own), terms(new, name, own))
    for name in old.hide:
        if name not in local and not is_named([name], new.hide):
            yield f"{name} {_CLAIMS['hidden']}."


def _code_changed(before: Agent, after: Agent) -> Iterator[str]:
    """A function that is new to the agent may also take the name of a tool that it had."""
    old, new_tools = _code(before), own_tools(after).keys() - own_tools(before).keys()
    written = _as_written(after)
    for name, code in _code(after).items():
        if code != old.get(name) and name not in new_tools:
            yield f"The code of {written[name]} {'changed' if name in old else 'is new'}."


def _as_written(built: Agent) -> dict[str, str]:
    """The names of its tools, where a variable may have given them."""
    spec, shown = built.definition.spec.tools, built.definition.shown.tools
    names = zip(spec.builtin, shown.builtin, strict=True)
    custom = ((a.called, b.called) for a, b in zip(spec.custom, shown.custom, strict=True))
    return dict(names) | dict(custom)


def _code(built: Agent) -> dict[str, tuple[str, bytes]]:
    """The function of each Python tool, and the whole of its file."""
    code = {}
    for each in built.definition.spec.tools.custom:
        path, _, function = each.implementation.replace("\\", "/").rpartition(":")
        if source := built.revision.files.get(posixpath.normpath(path)):
            code[each.called] = function, source
    return code
