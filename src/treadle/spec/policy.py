"""The keys that allow, deny or hold tool calls."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from treadle.spec.fields import ANY_CASE, Count, NoEffect, Spec
from treadle.spec.regexes import regex_problem

_GATE_KEYS = {"stmt_param", "read_pattern", "source_tool", "result_path"}


class PermissionsSpec(Spec):
    disabled_tools: tuple[str, ...] = Field((), description="Always denied. Names or `glob*`.")
    require_approval: bool = Field(False, description="Ask before any call that no rule allows.")
    allowed_tools: tuple[str, ...] = Field((), description="Exempt from `require_approval`.")
    yolo: bool = Field(False, description="Switch off `require_approval`, and nothing else.")
    default_action: Annotated[Literal["deny", "allow"], ANY_CASE] = Field(
        "deny", description="What `require_approval` does when nobody answers."
    )
    timeout_seconds: Count = Field(300, description="How long an approval stays open.")


class MatcherSpec(Spec):
    param_path: str = Field(description="An argument, or a part of one: `order.total`.")
    op: Annotated[Literal["equals", "contains", "regex", "above", "below"], ANY_CASE] = Field(
        "equals", description="Or `contains`, `regex`, `above` or `below`."
    )
    value: str = Field("", description="What the argument is compared with.")

    @model_validator(mode="after")
    def _value_suits_op(self) -> Self:
        if self.op == "regex":
            _check_pattern("value", self.value)
        if self.op in ("above", "below") and not re.fullmatch(r"-?\d+(\.\d+)?", self.value):
            raise ValueError(f'needs a number as its "value" for "op: {self.op}"')
        return self


class HookSpec(Spec):
    kind: Annotated[Literal["denylist", "ask", "allow", "audit", "gated-allowlist"], ANY_CASE] = (
        Field(description="`denylist`, `ask`, `allow`, `audit` or `gated-allowlist`.")
    )
    name: str = Field("", description="What the journal and the model's error call the rule.")
    scope: str = Field("*", description="The tools it governs: a name or a `glob*`.")
    matcher: MatcherSpec | None = Field(None, description="Default: every call.")
    stmt_param: str = Field("", description="`gated-allowlist`: the argument that it checks.")
    read_pattern: str = Field("", description="Statements that start with this pass the gate.")
    source_tool: str = Field("", description="So do those that this tool returned in the turn.")
    result_path: str = Field("", description="Where they are in its result. Default: all of it.")
    state_key: Annotated[str, NoEffect("a gate trusts the results of its source_tool")] = ""
    pattern: str = ""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.pattern:
            raise ValueError('cannot select by "pattern". Use a "matcher" with "op: regex"')
        if self.kind == "gated-allowlist" and not self.stmt_param:
            raise ValueError('needs "stmt_param", the argument that holds the statement')
        if self.kind != "gated-allowlist" and (keys := self.model_fields_set & _GATE_KEYS):
            raise ValueError(f'has "{min(keys)}", which needs "kind: gated-allowlist"')
        _check_pattern("read_pattern", self.read_pattern)
        return self


def _check_pattern(key: str, pattern: str) -> None:
    if pattern and (problem := regex_problem(pattern)):
        raise ValueError(f'has no valid regular expression in "{key}": {problem}')
