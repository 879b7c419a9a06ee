"""Judging a call: a pure function of the rules and of exactly what would run."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from treadle.core.tool import Tool
from treadle.spec.policy import HookSpec, MatcherSpec, PermissionsSpec
from treadle.spec.tools import ServerToolsSpec, ToolsSpec
from treadle.tools.output import json_or_text

if TYPE_CHECKING:
    import regex

ResultsOf = Callable[[str], Iterable[str]]  # the turn's results so far, by a tool's name or glob
_REGEX_SECONDS = 0.2  # for all the patterns and values of one call, as it runs on the event loop
_NO_RULES = PermissionsSpec()


class Ruling(NamedTuple):
    verdict: Literal["allow", "deny", "ask"]
    rule: str
    allows_silence: bool = False  # the call runs if nobody answers


def is_named(names: Iterable[str], patterns: Iterable[str]) -> bool:
    """Loom writes an MCP tool as server:tool, and models see server_tool."""
    return any(
        fnmatchcase(name.replace(":", "_").lower(), pattern.replace(":", "_").lower())
        for name in names
        for pattern in patterns
    )


def names_of(tool: Tool) -> list[str]:
    return [tool.schema.name, *tool.aliases]


class Policy(NamedTuple):
    """The stricter wins, so an agent's file cannot loosen the server's rules."""

    server: ServerToolsSpec
    agent: ToolsSpec

    @property
    def approval_seconds(self) -> int:
        own, server = self.agent.permissions, self.server.permissions
        if "timeout_seconds" not in own.model_fields_set:
            return server.timeout_seconds
        if server.require_approval and server.default_action == "allow":  # shorter is looser
            return max(own.timeout_seconds, server.timeout_seconds)
        return own.timeout_seconds

    def judge(
        self, tool: Tool, arguments: dict[str, Any], results_of: ResultsOf, *, is_ours: bool
    ) -> Ruling | None:
        """None if there is no policy at all. `is_ours` exempts a tool from the blanket rule."""
        call = _Call(tool, arguments, results_of, is_ours)
        rulings = [Ruling("ask", "the tool's contract")] if tool.contract.requires_approval else []
        rulings += call.rulings("the server's", self.server)
        rulings += call.rulings("the agent's", self.agent)
        return max(rulings, key=_strictness, default=None)

    def judge_undo(
        self, tool: Tool, arguments: dict[str, Any], results_of: ResultsOf
    ) -> Ruling | None:
        """The agent's author chose the compensation, which stands for the agent's approval."""
        call = _Call(tool, arguments, results_of, is_ours=False)
        rulings = list(call.rulings("the server's", self.server))
        rulings += (r for r in call.rulings("the agent's", self.agent) if r.verdict != "ask")
        return max(rulings, key=_strictness, default=None)


def _strictness(ruling: Ruling) -> tuple[int, bool, bool]:
    """Of two alike, the one that names a rule is the one to record."""
    rank = ("allow", "ask", "deny").index(ruling.verdict)
    return rank, not ruling.allows_silence, bool(ruling.rule)


class _Call:
    def __init__(
        self, tool: Tool, arguments: dict[str, Any], results_of: ResultsOf, is_ours: bool
    ) -> None:
        self._names, self._arguments = names_of(tool), arguments
        self._results_of, self._is_ours = results_of, is_ours
        self._regex_seconds = _REGEX_SECONDS

    def rulings(self, whose: str, keys: ServerToolsSpec | ToolsSpec) -> Iterator[Ruling]:
        permissions = keys.permissions
        if not keys.hooks and permissions == _NO_RULES:
            return
        if is_named(self._names, permissions.disabled_tools):
            yield Ruling("deny", f"{whose} disabled_tools")
        is_allowed = self._is_ours
        for number, hook in enumerate(keys.hooks, 1):
            if self._is_selected(hook):
                rule = f'{whose} rule "{hook.name}"' if hook.name else f"{whose} rule {number}"
                is_allowed |= hook.kind == "allow"
                yield self._ruling(hook, rule)
        if is_allowed or not permissions.require_approval:
            yield Ruling("allow", "")
        elif is_named(self._names, permissions.allowed_tools):
            yield Ruling("allow", f"{whose} allowed_tools")
        elif permissions.yolo:
            yield Ruling("allow", f"{whose} yolo")
        else:
            yield Ruling("ask", f"{whose} require_approval", permissions.default_action == "allow")

    def _is_selected(self, hook: HookSpec) -> bool:
        if not is_named(self._names, [hook.scope]):
            return False
        if (matcher := hook.matcher) is None:
            return True
        found = (self._matches(matcher, each) for each in _at(self._arguments, matcher.param_path))
        # In doubt, a rule that loosens does not apply, and one that restricts does.
        return all(found) if hook.kind == "allow" else any(each is not False for each in found)

    def _ruling(self, hook: HookSpec, rule: str) -> Ruling:
        if hook.kind == "denylist" or (hook.kind == "gated-allowlist" and not self._passes(hook)):
            return Ruling("deny", rule)
        if hook.kind == "audit":
            return Ruling("allow", f"{rule} (audit)")
        return Ruling("ask" if hook.kind == "ask" else "allow", rule)

    def _passes(self, gate: HookSpec) -> bool:
        trusted = {
            value.strip()
            for result in (self._results_of(gate.source_tool) if gate.source_tool else ())
            for value in _at(json_or_text(result), gate.result_path)
            if isinstance(value, str)
        }

        def only_reads(text: str) -> bool:
            pattern = _compiled(gate.read_pattern, any_case=True)
            parts = filter(None, map(str.strip, text.split(";")))
            return bool(gate.read_pattern) and all(self._found(pattern.match, p) for p in parts)

        return all(
            isinstance(text, str) and (text.strip() in trusted or only_reads(text))
            for text in _at(self._arguments, gate.stmt_param)
        )

    def _matches(self, matcher: MatcherSpec, value: Any) -> bool | None:
        """None if it cannot be told."""
        if value is None:
            return False
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        match matcher.op:
            case "equals":
                return _equals(value, text, matcher.value)
            case "contains":
                return matcher.value in text
            case "regex":
                return self._found(_compiled(matcher.value).search, text)
        if (number := _number(text)) is None:
            return None
        limit = Decimal(matcher.value)
        return number > limit if matcher.op == "above" else number < limit

    def _found(self, look: Callable[..., object], text: str) -> bool | None:
        began = time.thread_time()
        try:
            if self._regex_seconds > 0:
                return look(text, timeout=self._regex_seconds) is not None
        except TimeoutError:
            self._regex_seconds = 0
        finally:
            self._regex_seconds -= time.thread_time() - began
        return None


def _compiled(pattern: str, *, any_case: bool = False) -> "regex.Pattern[str]":
    import regex

    return regex.compile(pattern, regex.IGNORECASE if any_case else 0)


def _at(value: Any, path: str) -> Iterator[Any]:
    """Every value at a dotted path: through lists, and in any case, as a tool may not mind.

    None stands for each that is missing, so there is always at least one.
    """
    pending = [(value, path.lower().split(".") if path else [])]
    while pending:
        value, steps = pending.pop()
        inner: Sequence[Any] = ()
        if isinstance(value, list):
            inner = value
            if steps and steps[0].isdecimal():
                inner, steps = value[int(steps[0]) :][:1], steps[1:]
        elif steps and isinstance(value, dict):
            inner, steps = [value[key] for key in value if key.lower() == steps[0]], steps[1:]
        elif not steps:
            yield value
            continue
        pending += [(each, steps) for each in inner] or [(None, [])]


def _equals(value: Any, text: str, wanted: str) -> bool | None:
    if text == (wanted.lower() if isinstance(value, bool) else wanted):
        return True
    if (number := _number(text)) is None or number != _number(wanted):
        return False
    return None if isinstance(value, str) else True  # "7.0" may be an amount, or a name


def _number(text: str) -> Decimal | None:
    """Exact, as a float would take two long account numbers for the same."""
    with suppress(InvalidOperation):
        if not (number := Decimal(text)).is_nan():
            return number
    return None
