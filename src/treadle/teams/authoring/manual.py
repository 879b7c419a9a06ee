"""The keys of a file, a block at a time, so that no prompt has to hold them all."""

import json
from typing import Any, Literal, get_args, get_origin

from treadle.core.tool import ToolError
from treadle.spec.agent import AgentSpec
from treadle.spec.conform import is_spec, keys_of
from treadle.spec.fields import Spec
from treadle.spec.problems import did_you_mean
from treadle.spec.schedule import ScheduleSpec
from treadle.spec.workflow import TYPES

_FRAME = "apiVersion: loom/v1\nkind: {}\nmetadata: {{name: NAME, description: TEXT}}\nspec: ...\n\n"
_WORKFLOWS = (
    f"{_FRAME.format('Workflow')}`spec` has `type`, the keys of that type, and `variables`: names "
    "with defaults, which prompts use as {{name}}. {{input}} is the user's message. `schedule` "
    f"stands beside `spec`. Give schedule, or a type, as name: {', '.join(TYPES)}."
)
_WORDS = {str: "text", int: "whole number", float: "number", bool: "true or false"}


def keys_under(kind: str, path: str) -> str:
    """Raises ToolError."""
    steps = [step for step in path.replace("[]", "").split(".") if step not in ("", "spec")]
    if kind not in ("agent", "workflow"):
        raise ToolError("invalid_arguments: keys are told of the types agent and workflow.")
    if kind == "workflow" and not steps:
        return _WORKFLOWS
    model: type[Spec] = AgentSpec
    blocks = _blocks(model) if kind == "agent" else TYPES | {"schedule": ScheduleSpec}
    for step in steps:
        if step not in blocks:
            hint = did_you_mean(step, blocks) or f" The blocks are: {', '.join(blocks) or 'none'}."
            raise ToolError(f'there is no block "{step[:100]}" there.{hint}')
        model = blocks[step]
        blocks = _blocks(model)
    rows = "\n".join(_row(model, name) for name, key in keys_of(model).items() if not key.no_effect)
    more = f"\n\nFor the keys of a block, give its path as name: {'.'.join([*steps, 'KEY'])}"
    opening = "" if steps else f"{_FRAME.format('Agent')}The keys of `spec`:\n"
    return f"{opening}{rows}{more if blocks else ''}"


def _blocks(model: type[Spec]) -> dict[str, type[Spec]]:
    keys = keys_of(model).items()
    found = {name: _spec_in(key.type) for name, key in keys if not key.no_effect}
    return {name: block for name, block in found.items() if block}


def _spec_in(wanted: Any) -> Any:
    if is_spec(wanted):
        return wanted
    return next(filter(None, map(_spec_in, get_args(wanted))), None)


def _row(model: type[Spec], name: str) -> str:
    info, notes = model.model_fields[name], [_form(keys_of(model)[name].type)]
    if info.is_required() and (model, name) != (AgentSpec, "name"):
        notes.append("required")
    elif isinstance(info.default, int | float | str) and info.default != "":
        notes.append(f"default {json.dumps(info.default)}")
    return f"{name} ({', '.join(notes)}): {info.description or ''}".rstrip(": ")


def _form(wanted: Any) -> str:
    origin = get_origin(wanted)
    if origin is Literal:
        return " | ".join(map(str, get_args(wanted)))
    if origin in (tuple, dict):
        return ("list" if origin is tuple else "map") + " of blocks" * bool(_spec_in(wanted))
    return "block" if is_spec(wanted) else _WORDS.get(wanted, "any value")
