"""What a canary's turns say of it. No I/O."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from treadle.core.agents import TurnSample
from treadle.spec.rollout import RolloutSpec


class Traffic(NamedTuple):
    turns: int
    errors: int
    cancelled: int  # not among the turns
    mean_cost_usd: float | None  # None if a price is unknown
    p95_seconds: float


class Decision(NamedTuple):
    action: Literal["promote", "withdraw", "wait"]
    why: str = ""


def traffic_of(samples: Iterable[TurnSample], revision: str) -> Traffic:
    own = [each for each in samples if each.revision == revision]
    done = [each for each in own if each.outcome == "completed"]
    errors = sum(each.outcome == "failed" for each in own)
    costs = [each.cost for each in done if each.cost is not None]
    times = sorted(each.seconds for each in done if each.seconds is not None)
    return Traffic(
        len(done) + errors,
        errors,
        len(own) - len(done) - errors,
        sum(costs) / max(len(costs), 1) if len(costs) == len(done) else None,
        times[math.ceil(len(times) * 0.95) - 1] if times else 0.0,
    )


def decide(spec: RolloutSpec, new: Traffic, live: Traffic, age_seconds: float) -> Decision:
    # A model that hangs fails no turn: its callers just give up.
    if new.cancelled >= spec.min_turns and _given_up(new) > max(0.5, 2 * _given_up(live)):
        return Decision("withdraw", f"callers gave up {new.cancelled} of its turns")
    if new.turns < spec.min_turns:
        return Decision("wait")
    has_baseline = live.turns >= spec.min_turns and live.turns > live.errors
    if why := _too_much(spec, new) or (has_baseline and _worse(spec, new, live)):
        return Decision("withdraw", why)
    if age_seconds < spec.min_seconds or (spec.compares and live.turns < spec.min_turns):
        return Decision("wait")
    return Decision("promote", f"{new.turns} turns, of which {new.errors} failed")


def _given_up(traffic: Traffic) -> float:
    return traffic.cancelled / max(traffic.turns + traffic.cancelled, 1)


def _too_much(spec: RolloutSpec, new: Traffic) -> str:
    if new.errors / new.turns > spec.max_error_rate:
        limit = f"max_error_rate is {spec.max_error_rate:g}"
        return f"{new.errors} of its {new.turns} turns failed, and {limit}"
    if spec.max_latency_seconds and new.p95_seconds > spec.max_latency_seconds:
        limit = f"max_latency_seconds is {spec.max_latency_seconds:g}"
        return f"its slow turns took {new.p95_seconds:.2f} s, and {limit}"
    if new.mean_cost_usd is None:
        has_limit = spec.max_cost is not None or spec.max_cost_ratio
        return "its price is unknown, so a limit on cost needs llm.price" if has_limit else ""
    if spec.max_cost is not None and new.mean_cost_usd > spec.max_cost:
        return f"a turn cost ${new.mean_cost_usd:.4g}, and max_cost is ${spec.max_cost:g}"
    return ""


def _worse(spec: RolloutSpec, new: Traffic, live: Traffic) -> str:
    if (ratio := spec.max_latency_ratio) and new.p95_seconds > ratio * live.p95_seconds > 0:
        times = f"{new.p95_seconds:.2f} s against {live.p95_seconds:.2f} s"
        return f"its slow turns took {times}, and max_latency_ratio is {ratio:g}"
    if not (ratio := spec.max_cost_ratio) or new.mean_cost_usd is None:
        return ""
    if live.mean_cost_usd is None:
        return "the live revision's price is unknown, so use max_cost in place of max_cost_ratio"
    if new.mean_cost_usd > ratio * live.mean_cost_usd:
        costs = f"${new.mean_cost_usd:.4g} against ${live.mean_cost_usd:.4g}"
        return f"a turn cost {costs}, and max_cost_ratio is {ratio:g}"
    return ""
