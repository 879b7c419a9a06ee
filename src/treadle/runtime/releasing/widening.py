"""What a revision lets its agent do, reach or spend that another did not. No I/O."""

import re
from collections.abc import Iterator

from treadle.core.text import shorten
from treadle.registry.compiler import Built
from treadle.runtime.building.cast import ROLES
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.releasing.widening_backend import backend_tree, backend_widened
from treadle.runtime.releasing.widening_specs import Side, compare
from treadle.runtime.releasing.widening_tools import (
    own_tools,
    rules_widened,
    skills_of,
    tools_widened,
)
from treadle.spec.agent import AgentSpec
from treadle.spec.llm import LlmSpec
from treadle.spec.project import Definition
from treadle.spec.rollout import RolloutSpec
from treadle.spec.tree import Items, Map, Node, Text, as_values

_VARIABLE = re.compile(r"\$\$\{|\$\{([A-Za-z_]\w*)", re.ASCII)
_NETWORK_TOOLS = {"http_request", "grpc_call"}
_WORDING = ("prompt", "prompt_template", "initial_prompt", "condition_prompt", "feedback_template")
_LONGEST = 500


def widenings(before: Built[Deployment] | None, after: Built[Deployment]) -> list[str]:
    """A sentence each, with no variable expanded. Without `before`, all that it is granted."""
    old = _side(before.definition) if before else _blank(after.definition)
    new = _side(after.definition)
    found = (
        *tools_widened(before, after),
        *rules_widened(old["tools"], new["tools"]),
        *_hosts(before, after, old["config"]["allowed_domains"], new["config"]["allowed_domains"]),
        *backend_widened(before, after),
        *compare(AgentSpec, old, new),
        *_fallbacks(old, new),
        *_roles(old["ephemeral_agents"], new["ephemeral_agents"]),
        *_workflow(before.definition if before else None, after.definition),
        *(
            f"Reads the variable {name}, in {where}."
            for name, where in sorted(_variables(after) - _variables(before))
        ),
        *_safeguards(old, new),
    )
    return list(dict.fromkeys(map(one_line, found)))


def _side(definition: Definition) -> Side:
    return Side(definition.shown, definition.tree)


def _blank(like: Definition) -> Side:
    """What an empty file would grant. No file sets a workflow's `config`."""
    blank = AgentSpec(name=like.spec.name)
    return Side(blank.model_copy(update={"config": like.shown.config}) if like.workflow else blank)


def one_line(text: str) -> str:
    """So that no name in a file can pass for a sentence of ours, or hide one."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shorten(text, _LONGEST))


def _hosts(
    before: Built[Deployment] | None, after: Built[Deployment], old: Side, new: Side
) -> Iterator[str]:
    """Even the first entry may widen, as one can open a private address."""
    could, can = (_NETWORK_TOOLS & own_tools(each).keys() for each in (before, after))
    if can and not new.value and (old.value or not could):
        yield "May reach any public host."
    elif can and (added := new.beyond(old if could else Side(()))):
        yield from (f"May reach {each}." for each in added.split(", "))


def _fallbacks(old: Side, new: Side) -> Iterator[str]:
    for key in ("llm" if role == "agent" else f"{role}_llm" for role in ROLES):
        yield from _fallbacks_of(old[key], new[key], key)


def _fallbacks_of(old: Side, new: Side, path: str) -> Iterator[str]:
    def label(choice: Side) -> str:
        parts = (str(choice[key]) for key in ("provider", "model") if choice[key].value)
        return "/".join(dict.fromkeys(parts)) or "the server's model"

    known = {label(each): each for each in old["fallback"]}
    for each in new["fallback"]:
        if was := known.get(label(each)):
            yield from compare(LlmSpec, was, each, f"{path}.fallback[{label(each)}].")
        else:
            yield f"{path} may fall back on {label(each)}."


def _roles(old: Side, new: Side) -> Iterator[str]:
    known = {each.value.role: each["template"] for each in old}
    for each in new:
        was, now = known.get(each.value.role, Side(None)), each["template"]
        had = was.value.tools.names if was.value else ()
        if added := [name for name in now.value.tools.names if name not in had]:
            yield f"The role {each['role']} gets the tools {', '.join(added)}."
        yield from _fallbacks_of(was["llm"], now["llm"], f"The role {each['role']}")


def _workflow(old: Definition | None, new: Definition) -> Iterator[str]:
    def members(definition: Definition | None) -> list[str]:
        if definition and definition.workflow:
            return list(definition.workflow.members)
        team = definition.team if definition else None
        return [name for name in team.members if name != team.me] if team else []

    known = members(old)
    yield from (f"Hands work to {name}." for name in members(new) if name not in known)
    if old and old.team and new.team:
        terms = [(t.hub, t.topic, t.most_messages) for t in (old.team, new.team)]
        yield from ["How its team may talk changed."] * (terms[0] != terms[1])
    was, now = old.workflow if old else None, new.workflow
    if was and now:
        if _count(now.flow.tree, "hitl_gate") < _count(was.flow.tree, "hitl_gate"):
            yield "Fewer stages wait for a person."
        if _steps(was.flow.tree) != _steps(now.flow.tree):
            yield "The workflow's steps, gates or limits changed."
    if now and (schedule := now.schedule) and schedule != (was and was.schedule):
        causes = [schedule.cron, *(f"events of {topic}" for topic in schedule.wake_on)]
        when = ", ".join(filter(None, causes)) if schedule.enabled else "when triggered"
        yield f"Runs on a new or changed schedule ({when}), as the user {schedule.user}."


def _steps(node: Node) -> object:
    if isinstance(node, Map):
        return {key: _steps(each) for key, each in node.items() if key not in _WORDING}
    return list(map(_steps, node)) if isinstance(node, Items) else as_values(node)


def _count(node: Node, key: str) -> int:
    if isinstance(node, Map):
        return (node.get(key) is not None) + sum(_count(each, key) for each in node.values())
    return sum(_count(each, key) for each in node) if isinstance(node, Items) else 0


def _variables(built: Built[Deployment] | None) -> set[tuple[str, str]]:
    """Each with where it is read: a key that moves into the prompt is told to the model."""
    if built is None:
        return set()
    tree, shown = built.definition.tree, built.definition.shown
    places = {key: _names(node) for key, node in tree.items() if key in AgentSpec.model_fields}
    for key, value in shown.model_dump(exclude_defaults=True).items():  # parameters, prompt files
        names = places.setdefault(key, set())
        written = set(map(str.lower, names))  # as some keys are read in lower case
        names |= {name for name in _names(value) if name not in written}
    if backend := backend_tree(built):
        named = (backend.get(key) for key in ("auth_token_env", "api_key_env"))
        names = {str(each) for each in named if isinstance(each, Text) and each.isidentifier()}
        places["backend"] = places.get("backend", set()) | names | _names(backend)
    places |= {f"the skill {name}": _names(each.tree) for name, each in skills_of(built).items()}
    return {(name, where) for where, names in places.items() for name in names}


def _names(value: object) -> set[str]:
    if isinstance(value, str):
        return set(filter(None, _VARIABLE.findall(value)))
    if isinstance(value, dict):
        value = list(value.values())
    return {n for each in value for n in _names(each)} if isinstance(value, list | tuple) else set()


def _safeguards(old: Side, new: Side) -> Iterator[str]:
    """Any change to a check may weaken it."""
    cases = {each.value.name: each.value for each in new["checks"]}
    for each in old["checks"]:
        if (now := cases.get(each.value.name)) != each.value:
            yield f'The check "{each["name"]}" {"changed" if now else "is removed"}.'
    if old["rollout"].value and new["rollout"].value:
        yield from compare(RolloutSpec, old["rollout"], new["rollout"], "rollout.")
    elif old["rollout"].value:
        yield "The rollout is removed, so this revision and later ones have no canary."
