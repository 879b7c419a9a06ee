"""A finished council as a result."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import Any

from treadle.core.entries import Stepped
from treadle.core.text import shorten
from treadle.teams.council.lines import items, key_of
from treadle.teams.council.sitting import Sitting
from treadle.teams.council.transcript import Statement
from treadle.teams.prompts import paragraphs
from treadle.teams.run import Outcome, result_of


def minutes(sitting: Sitting, *, is_agreed: bool) -> Outcome:
    said = [each for each in sitting.statements if each.text]
    last = list({each.member: each for each in said}.values())
    leading = max(last, key=lambda each: (_support(each, last), each.confidence))
    has_most = is_agreed or _support(leading, last) * 2 > len(sitting.keys.members)
    failed = list(dict.fromkeys(each.member for each in sitting.statements if each.has_failed))
    passed = [s.member for s in sitting.statements if not (s.text or s.has_failed)]
    remarks = {
        "failed_members": ", ".join(failed),
        "failed_steps": ", ".join(
            [*(done.step for done, _ in sitting.steps if done.error), *sitting.troubles]
        ),
        "passed_members": ", ".join(dict.fromkeys(passed)),
        "interjections": len(sitting.audience.remarks),
    }
    metadata: dict[str, object] = {
        "topic": shorten(sitting.topic, 2_000),
        "rounds": len(sitting.rounds),
        "agent_count": len(sitting.keys.members),
        "consensus_achieved": is_agreed,
        **{key: value for key, value in remarks.items() if value},
        **_usage(sitting),
    }
    names = [member.called for member in sitting.keys.members]
    rounds = [
        {
            "round_number": number,
            "positions": [_position(each, names) for each in statements if each.text],
            "consensus_reached": converged
            and sitting.keys.convergence.method != "position_stability",
        }
        for number, (statements, converged) in enumerate(
            zip(sitting.rounds, sitting.converged, strict=True), 1
        )
    ]
    debate = {
        "rounds": rounds,
        "consensus": leading.position if is_agreed else "",
        "consensus_achieved": is_agreed,
        "moderator_synthesis": sitting.synthesis,
        "winning_position": leading.position if has_most else "",
    }
    stances = ["" if is_agreed else key_of(each.position) for each in last]
    measured = metrics(stances, [each.confidence for each in last], [each.text for each in said])
    measured["time_to_consensus_ms"] = sitting.converged_ms if is_agreed else 0
    text = sitting.synthesis or paragraphs(
        f"The members agree: {leading.position}" if is_agreed and not leading.is_anonymous else "",
        "The last statements:",
        sitting.transcript.shown(last),
    )
    results = [_result(done, part) for done, part in sitting.steps]
    return Outcome(text, results, metadata, {"debate_result": debate, "metrics": measured})


def metrics(
    stances: Sequence[str], confidences: Sequence[float], texts: Sequence[str]
) -> dict[str, float]:
    """Loom's CollaborationMetrics."""
    sizes = Counter(stances).values()
    return {
        "perspective_diversity": max(len(sizes) - 1, 0) / max(len(stances) - 1, 1),
        "agreement_level": max(sizes, default=0) / max(len(stances), 1),
        "avg_response_length": round(fmean(map(len, texts or [""]))),
        "interaction_count": len(texts),
        "confidence_variance": pvariance(confidences or [0]),
    }


def _support(said: Statement, last: Sequence[Statement]) -> int:
    return [key_of(each.position) for each in last].count(key_of(said.position))


def _result(done: Stepped, part: Statement | str) -> dict[str, Any]:
    if isinstance(part, str):
        return result_of(done, metadata={"office": part})
    return result_of(done, part.confidence, {"member": part.member, "round": str(part.round)})


def _position(said: Statement, names: Sequence[str]) -> dict[str, Any]:
    replies = {name: said.sections.get(f"response to {name.lower()}") for name in names}
    position = {
        "agent_id": said.member,
        "position": said.position,
        "arguments": items(said.sections.get("arguments", "")) or [shorten(said.text, 2_000)],
        "confidence": said.confidence,
        "responses": {name: shorten(text, 500) for name, text in replies.items() if text},
    }
    if done := said.done:
        position |= {"model": done.model, "provider": done.provider}
        position["tool_call_count"] = done.tool_calls
    return position


def _usage(sitting: Sitting) -> dict[str, str]:
    """By member, since several may be the same agent."""
    steps = defaultdict[str, list[Stepped]](list)
    for done, part in sitting.steps:
        steps[f"({part})" if isinstance(part, str) else part.member].append(done)
    return {
        f"usage.{name}": json.dumps(
            {
                "steps": len(own),
                "input_tokens": sum(done.usage.input for done in own),
                "output_tokens": sum(done.usage.output for done in own),
                "cost_usd": None
                if any(done.unpriced for done in own)
                else round(sum(done.cost for done in own), 8),
            }
        )
        for name, own in steps.items()
    }
