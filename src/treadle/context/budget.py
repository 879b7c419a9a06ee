"""How an agent's window is shared out. All sizes are in tokens unless named otherwise."""

from dataclasses import dataclass
from typing import NamedTuple

from treadle.context.tokens import Weight
from treadle.spec.llm import ModelSpec
from treadle.spec.problems import Report, rejected
from treadle.spec.project import Definition

_LEAST_ROOM = 160  # for a short question and a shorter summary
_MOST_SUMMARY = 4_000
_RESULT_BYTES, _LEAST_RESULT_BYTES = 16_384, 256
_START, _RELEASE, _PENALTY = 90, 60, 20


class Batches(NamedTuple):
    """The fewest messages that a fold takes, by how full the view is."""

    normal: int
    warning: int
    critical: int


class _Profile(NamedTuple):
    summary_percent: int
    result_percent: int
    min_messages: int
    batches: Batches


_PROFILES = {
    "balanced": _Profile(15, 20, 4, Batches(3, 5, 7)),
    "data_intensive": _Profile(10, 12, 3, Batches(2, 4, 6)),
    "conversational": _Profile(25, 20, 6, Batches(4, 6, 8)),
}


@dataclass(frozen=True)
class Budget:
    window: int
    reserve: int  # for the reply
    fixed: int  # at least what the ROM and the tools take
    start: int  # past this, relief begins
    release: int  # and brings the request down to this
    harder: int  # or to this, after a provider's refusal
    summary: int
    result: int  # a larger tool result is shown as a stub
    result_bytes: int
    protected_turns: int
    min_messages: int
    max_messages: int | None
    max_turns: int | None
    max_results: int | None
    batches: Batches

    @property
    def usable(self) -> int:
        return self.window - self.reserve

    @property
    def ceiling(self) -> int:
        """Past this, a turn waits for relief. What is left above it absorbs errors of counting."""
        return (self.start + self.usable) // 2

    @property
    def pins(self) -> int:
        return (self.usable - self.fixed) // 5

    @property
    def counts_messages(self) -> bool:
        return bool(self.max_messages or self.max_turns or self.max_results)


def at_least(frame: Weight, window: int) -> int:
    """May block. A small frame is not worth counting: its bytes are a bound."""
    return frame.size if frame.size < window // 10 else frame.tokens


def reserve_for(window: int, reserved: int | None, max_tokens: int | None, fixed: int = 0) -> int:
    """What was asked for, as far as the window can spare it."""
    wanted = max(reserved or window // 10, max_tokens or 0)
    return min(wanted, window // 2, max(window - fixed - 2 * _LEAST_ROOM, window // 10))


def plan_budget(
    definition: Definition, llm: ModelSpec, window: int, fixed: int, report: Report
) -> Budget:
    """Raises SpecError if the ROM and the tools leave no room for a conversation."""
    memory = definition.spec.memory
    keys = memory.memory_compression
    reserve = reserve_for(window, llm.reserved_output_tokens, llm.max_tokens, fixed)
    usable = window - reserve
    room = usable - fixed
    if room < _LEAST_ROOM:
        raise rejected(
            definition.place("system_prompt" if "system_prompt" in definition.tree else "llm"),
            f"the system prompt and tools take {fixed:,} tokens, which leaves no room in a window "
            f"of {window:,}. Shorten them, or raise llm.max_context_tokens if the model has more.",
        )
    for key in ("reserved_output_tokens", "max_tokens"):
        if (getattr(definition.spec.llm, key) or 0) > reserve:
            message = f'"{key}" is cut to {reserve:,}, as the window is {window:,} tokens.'
            report.warn(definition.place("llm", key), message)
    start, release = keys.critical_threshold_percent, keys.warning_threshold_percent
    if release >= start:
        report.warn(
            definition.place("memory", "memory_compression"),
            f"the warning threshold is not below the critical, so {_RELEASE} and {_START} apply.",
        )
        start, release = _START, _RELEASE

    def mark(percent: int) -> int:
        """A long prompt would put a mark out of reach, and bring relief on every turn."""
        return max(usable * percent // 100, fixed + room * percent // 150)

    profile, threshold = _PROFILES[keys.workload_profile], memory.shared_memory_threshold_bytes or 0
    return Budget(
        window=window,
        reserve=reserve,
        fixed=fixed,
        start=mark(start),
        release=mark(release),
        harder=mark(max(release - _PENALTY, 1)),
        summary=min(room * profile.summary_percent // 100, _MOST_SUMMARY),
        result=room * profile.result_percent // 100,
        result_bytes=max(threshold, _LEAST_RESULT_BYTES) if threshold > 0 else _RESULT_BYTES,
        protected_turns=keys.protected_turns,
        min_messages=keys.min_l1_messages or profile.min_messages,
        max_messages=keys.max_l1_messages,
        max_turns=memory.max_history,
        max_results=memory.max_tool_results,
        batches=profile.batches._replace(**keys.batch_sizes.model_dump(exclude_none=True)),
    )
