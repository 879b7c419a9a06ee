"""MemoryService: memories with their dates and sources, and the profile."""

from functools import partial

from treadle._proto.treadle.v1 import memories_pb2 as pb
from treadle.api.rpcs.calls import Call, page_of, page_size
from treadle.api.rpcs.graph.access import open_graph
from treadle.core.errors import invalid
from treadle.knowledge.graph.graph import Graph
from treadle.knowledge.graph.keeper import GraphKeeper
from treadle.runtime.engine import Engine
from treadle.store.graph.records import Draft, Memory


class MemoryRpcs:
    def __init__(self, engine: Engine) -> None:
        self._open, self._keeper = partial(open_graph, engine), engine.knowledge.keeper(GraphKeeper)

    async def ListMemories(
        self, request: pb.ListMemoriesRequest, call: Call
    ) -> pb.ListMemoriesResponse:
        graph, _ = await self._open(call, request.agent)
        wanted = await graph.filter(request.type, request.tags, request.entities)
        limit = page_size(request.limit, request.offset)
        page, total = await graph.store.memories.page(
            graph.scope, wanted, request.offset, limit, with_replaced=request.include_replaced
        )
        memories = page_of(_message(graph, each) for each in page)
        return pb.ListMemoriesResponse(memories=memories, total_count=total)

    async def SearchMemories(
        self, request: pb.SearchMemoriesRequest, call: Call
    ) -> pb.SearchMemoriesResponse:
        graph, _ = await self._open(call, request.agent)
        if not request.query.strip():
            raise invalid("query cannot be empty. ListMemories lists all.")
        found = await graph.candidates(request.query, min_salience=0)
        best = found[: page_size(request.limit, 0)]
        return pb.SearchMemoriesResponse(
            memories=page_of(_message(graph, each.memory, each.score) for each in best)
        )

    async def AddMemory(self, request: pb.AddMemoryRequest, call: Call) -> pb.AddMemoryResponse:
        graph, _ = await self._open(call, request.agent, to_add=True)
        draft = Draft(
            request.content,
            kind=request.type,
            tags=tuple(request.tags),
            salience=request.salience,
            event_date=request.event_date,
            entities=dict.fromkeys(request.entities, ""),
            supersedes=tuple(dict.fromkeys(request.supersedes)),
        )
        return pb.AddMemoryResponse(memory=_message(graph, await graph.remember(draft)))

    async def GetProfile(self, request: pb.GetProfileRequest, call: Call) -> pb.GetProfileResponse:
        text, updated_at = await self._keeper.store.profiles.get(call.owner)
        return pb.GetProfileResponse(text=text, updated_at=updated_at)

    async def SetProfile(self, request: pb.SetProfileRequest, call: Call) -> pb.SetProfileResponse:
        store = self._keeper.store
        text, updated_at = await store.profiles.set(call.owner, request.text)
        store.memories.has_remains.set()
        return pb.SetProfileResponse(text=text, updated_at=updated_at)


def _message(graph: Graph, memory: Memory, score: float = 0) -> pb.Memory:
    return pb.Memory(
        id=memory.id,
        content=memory.content,
        summary=memory.summary,
        type=memory.kind,
        tags=memory.tags,
        event_date=memory.event_date,
        source=memory.source,
        session_id=memory.session_id,
        message=memory.seq,
        salience=graph.salience(memory),
        state=memory.state,
        replaced_by=memory.successor_id,
        created_at=memory.created_at,
        expires_at=memory.expires_at or 0,
        recalls=memory.recalls,
        score=score,
    )
