"""Loom's WorkflowPattern message, to and from a workflow's `spec`. The keys have the same names."""

from typing import Any

import yaml

from treadle._proto.loom.v1.workflow_pattern_pb2 import WorkflowPattern
from treadle.api.rpcs.agent_config import fill, keys_in, set_keys_of
from treadle.core.errors import Code, TreadleError
from treadle.spec.workflow import Flow


def to_inline(pattern: WorkflowPattern) -> str:
    """As a file would have it, so that it goes through the one parser."""
    return yaml.safe_dump(_spec(pattern), sort_keys=False)


def from_flow(flow: Flow) -> WorkflowPattern:
    """Empty for a type that Loom does not have."""
    pattern = WorkflowPattern()
    fill(pattern, {flow.type: set_keys_of(flow.keys)})
    for label, branch in flow.branches.items():
        pattern.conditional.branches[label].CopyFrom(from_flow(branch))
    if flow.default_branch:
        pattern.conditional.default_branch.CopyFrom(from_flow(flow.default_branch))
    return pattern


def _spec(pattern: WorkflowPattern) -> dict[str, Any]:
    if (kind := pattern.WhichOneof("pattern")) is None:
        raise TreadleError(Code.INVALID_ARGUMENT, "A pattern is empty. Set one of its types.")
    keys = {"type": kind, **keys_in(getattr(pattern, kind))}
    if kind == "conditional":
        inner = pattern.conditional
        keys["branches"] = {label: _spec(inner.branches[label]) for label in sorted(inner.branches)}
        keys |= {"default_branch": _spec(inner.default_branch)} if "default_branch" in keys else {}
    return keys
