"""What followed what in a run, read from the order of its entries."""

import re

from treadle._proto.treadle.v1 import runs_pb2 as pb
from treadle.api.rpcs.calls import REPLY_BYTES, page_of
from treadle.core.entries import Asked, Body, Decided, Stepped, Stepping
from treadle.runtime.managing.sessions import Sessions
from treadle.runtime.turn import Turn

# Tasks and votes run side by side, even if one happens to begin after another has ended.
_LANE = re.compile(r"(?P<group>(?:.*/)?(?:task|vote))-\d+")


async def graph_of(sessions: Sessions, turn: Turn) -> list[pb.RunNode]:
    graph, record = _Graph(), await sessions.get(turn.session)
    async for entry in sessions.store.entries(record, turn.number, turn.last_seq):
        if entry.turn == turn.number:
            graph.apply(entry.body)
    return list(page_of(graph.nodes.values(), REPLY_BYTES // 12))


class _Graph:
    def __init__(self) -> None:
        self.nodes: dict[str, pb.RunNode] = {}
        self._tips: list[str] = []  # have ended, and no node that followed them has
        self._before: dict[str, list[str]] = {}  # by lane or group, what its next node follows
        self._questions: dict[str, str] = {}  # by the approval's id

    def apply(self, body: Body) -> None:
        match body:
            case Stepping(step):
                self._begin(step)
            case Stepped(step):
                self._end(step)
            case Asked():
                self._questions[body.id] = body.call_id
                self._begin(body.call_id).verdict = "waiting"
            case Decided():
                self._end(self._questions[body.id]).verdict = body.verdict

    def _begin(self, name: str) -> pb.RunNode:
        if name not in self.nodes:
            after = self._tips
            if lane := _LANE.match(name):
                after = self._before.get(lane[0], self._before.setdefault(lane["group"], after))
            self.nodes[name] = pb.RunNode(name=name, after=after)
        return self.nodes[name]

    def _end(self, name: str) -> pb.RunNode:
        node = self._begin(name)  # one that a retry took over has only an end
        self._tips = [*(tip for tip in self._tips if tip not in (name, *node.after)), name]
        if lane := _LANE.match(name):
            self._before[lane[0]] = [name]
        return node
