"""A run as Loom's WorkflowResult."""

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.json_format import ParseDict

from treadle._proto.loom.v1 import workflow_result_pb2 as pb
from treadle.api.rpcs.calls import REPLY_BYTES, fitted
from treadle.core.entries import Stepped
from treadle.core.progress import Progress
from treadle.core.text import clip_bytes

_INT32 = 2**31 - 1


def pattern_type(progress: Progress) -> str:
    kind = progress.steps.run.type if progress.steps.run else ""
    return "iterative_pipeline" if kind == "iterative" else kind


def workflow_result(progress: Progress, size: int = REPLY_BYTES) -> pb.WorkflowResult:
    """Its texts take about `size` bytes at most."""
    steps, conclusion = progress.steps, progress.steps.conclusion
    told = dict(conclusion.result) if conclusion else {}
    results, metadata = told.pop("results", None), told.pop("metadata", {})
    result = ParseDict(_clipped(told, size // 4), pb.WorkflowResult(), ignore_unknown_fields=True)
    result.pattern_type = pattern_type(progress)
    result.merged_output = fitted(progress.answer, max(size // 4, 200))
    result.duration_ms = int((progress.updated_at - progress.began_at) * 1000)
    result.metadata.update(_clipped(metadata, size // 16))
    listed = [{"step": step} for step in steps.ended] if results is None else results
    limit = size // 3 // max(len(listed), 1)
    result.agent_results.extend(
        agent_result(steps.ended[each["step"]], limit, each) for each in listed
    )
    for done in steps.ended.values():
        result.cost.agent_costs_usd[done.agent] += done.cost
        result.models_used.update({done.agent: done.model} if done.model else {})
    result.cost.total_cost_usd, result.cost.llm_calls = progress.cost, progress.all_model_calls
    result.cost.total_tokens = min(progress.usage.total, _INT32)
    return result


def agent_result(done: Stepped, limit: int, told: Mapping[str, Any] = {}) -> pb.AgentResult:
    error = {"error": clip_bytes(done.error.error, limit // 2)} if done.error else {}
    return pb.AgentResult(
        agent_id=done.agent,
        output=f"Error: {error['error']}" if error else fitted(done.text, max(limit, 200)),
        metadata={**told.get("metadata", {}), "step": done.step, "turn_id": done.turn_id, **error},
        confidence_score=told.get("confidence", 0 if error else 1),
        duration_ms=done.duration_ms,
        cost=pb.AgentExecutionCost(
            total_tokens=min(done.usage.total, _INT32),
            input_tokens=min(done.usage.input, _INT32),
            output_tokens=min(done.usage.output, _INT32),
            cost_usd=done.cost,
            model=done.model,
            provider=done.provider,
        ),
    )


def _clipped(value: Any, size: int) -> Any:
    """Its texts share `size` bytes, if they need more."""
    texts = list(_texts(value))
    if sum(len(text.encode()) for text in texts) <= size:
        return value

    def clipped(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: clipped(inner) for key, inner in each.items()}
        if isinstance(each, list):
            return list(map(clipped, each))
        return clip_bytes(each, max(size // len(texts), 50)) if isinstance(each, str) else each

    return clipped(value)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)
