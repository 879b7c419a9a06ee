"""GetTrace."""

import time
from collections.abc import Sequence

from treadle._proto.loom.v1 import trace_pb2 as pb
from treadle._proto.loom.v1 import weave_pb2
from treadle.api.grpc.calls import REPLY_BYTES, Call
from treadle.api.grpc.progress import cost_info
from treadle.core.entries import Reply
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.runtime.engine import Engine
from treadle.telemetry import names
from treadle.telemetry.reading import find_tree
from treadle.telemetry.spans import Attributes, Span, as_text, clipped
from treadle.telemetry.tree import Tree

_MOST_CHARACTERS, _LEAST_CHARACTERS = 100_000, 200  # of each text


class TraceRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetTrace(self, request: pb.GetTraceRequest, call: Call) -> pb.Trace:
        name, store = request.trace_id, self._engine.sessions.store
        if (tree := await find_tree(store, call.owner, name, _MOST_CHARACTERS)) is None:
            message = f'There is no trace, turn or session with a turn named "{name[:200]}".'
            raise TreadleError(Code.NOT_FOUND, message if name else "There are no turns yet.")
        spans = tree.spans(self._engine.registry.name_of(tree.agent_id))
        return await in_daemon_thread(lambda: fitted_trace(tree, spans, time.time()))


def fitted_trace(tree: Tree, spans: Sequence[Span], now: float) -> pb.Trace:
    """Long texts are cut first. Only then do the last spans and events go."""
    characters, most = _MOST_CHARACTERS, len(spans) + sum(len(span.events) for span in spans)
    while (trace := _trace(tree, spans, now, characters, most)) is None:
        if characters > _LEAST_CHARACTERS:
            characters //= 2
        elif most > 1:
            most = most * 3 // 4
        else:
            raise TreadleError(Code.RESOURCE_EXHAUSTED, "The trace is too large for a reply.")
    return trace


def _trace(
    tree: Tree, spans: Sequence[Span], now: float, characters: int, most: int
) -> pb.Trace | None:
    root = _span(spans[0], now, characters, most)
    if left_out := sum(max(len(each) - most, 0) for each in (spans, spans[0].events)):
        root.attributes[names.LEFT_OUT] = str(left_out)
    kept, size = [root], 2 * root.ByteSize()
    for span in spans[1:most]:
        kept.append(_span(span, now, characters, most))
        if (size := size + kept[-1].ByteSize() + 8) > REPLY_BYTES:
            break
    if size > REPLY_BYTES:
        return None
    return pb.Trace(
        id=tree.trace_id,
        session_id=tree.session.id,
        root_span=root,
        spans=[root, *sorted(kept[1:], key=lambda each: each.start_time_us)],
        total_duration_ms=root.duration_us // 1000,
        total_cost=None if tree.unpriced else _cost(tree),
    )


def _span(span: Span, now: float, characters: int, most: int) -> pb.Span:
    start, end = _microseconds(span.start), _microseconds(span.end)
    return pb.Span(
        id=span.id,
        parent_id=span.parent_id,
        name=span.name,
        start_time_us=start,
        end_time_us=end,
        duration_us=max((end or _microseconds(now)) - start, 0),
        status=span.status,
        attributes=_texts(span.attributes | clipped(span.content, characters)),
        events=[
            pb.SpanEvent(name=name, timestamp_us=_microseconds(at), attributes=_texts(attributes))
            for name, at, attributes in span.events[:most]
        ],
    )


def _cost(tree: Tree) -> weave_pb2.CostInfo:
    cost = cost_info(Reply(*tree.last_model, frame="", seen=0), tree.usage, tree.model_cost)
    cost.total_cost_usd, cost.backend_cost_usd = tree.model_cost + tree.tool_cost, tree.tool_cost
    return cost


def _texts(attributes: Attributes) -> dict[str, str]:
    return {name: as_text(value) for name, value in attributes.items()}


def _microseconds(seconds: float) -> int:
    return int(seconds * 1e6)
