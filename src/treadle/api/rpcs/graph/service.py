"""Loom's GraphMemoryService."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from treadle._proto.loom.v1 import graph_memory_pb2 as pb
from treadle.api.rpcs.calls import REPLY_BYTES, Call, page_of, page_size, require_not_negative
from treadle.api.rpcs.graph.access import open_graph
from treadle.api.rpcs.graph.messages import (
    edge_message,
    entity_message,
    lineage_message,
    memory_message,
    scored_message,
)
from treadle.core.errors import invalid
from treadle.knowledge.graph.graph import MAX_CANDIDATES, Graph, Scored, parts_of, within
from treadle.runtime.engine import Engine
from treadle.store.graph.entities import Direction
from treadle.store.graph.records import Draft, Link, required

_MAX_DEPTH = 5
_DIRECTIONS: dict[int, Direction] = {
    pb.NEIGHBOR_DIRECTION_UNSPECIFIED: "both",
    pb.NEIGHBOR_DIRECTION_OUTBOUND: "out",
    pb.NEIGHBOR_DIRECTION_INBOUND: "in",
    pb.NEIGHBOR_DIRECTION_BOTH: "both",
}


class GraphRpcs:
    def __init__(self, engine: Engine) -> None:
        self._open = partial(open_graph, engine)

    async def CreateEntity(
        self, request: pb.CreateEntityRequest, call: Call
    ) -> pb.CreateEntityResponse:
        graph, _ = await self._open(call, request.agent_id, request.owner, to_add=True)
        about = request.name, request.entity_type, request.properties_json
        entity = await graph.store.entities.create(graph.scope, *about)
        return pb.CreateEntityResponse(entity=entity_message(entity))

    async def GetEntity(self, request: pb.GetEntityRequest, call: Call) -> pb.GetEntityResponse:
        graph, _ = await self._open(call, request.agent_id)
        entity = await graph.store.entities.get(graph.scope, request.name)
        return pb.GetEntityResponse(entity=entity_message(entity))

    async def UpdateEntity(
        self, request: pb.UpdateEntityRequest, call: Call
    ) -> pb.UpdateEntityResponse:
        graph, _ = await self._open(call, request.agent_id)
        about = request.name, request.entity_type, request.properties_json
        entity = await graph.store.entities.update(graph.scope, *about)
        graph.store.memories.has_remains.set()
        return pb.UpdateEntityResponse(entity=entity_message(entity))

    async def ListEntities(
        self, request: pb.ListEntitiesRequest, call: Call
    ) -> pb.ListEntitiesResponse:
        graph, _ = await self._open(call, request.agent_id)
        span = request.offset, page_size(request.limit, request.offset)
        page, total = await graph.store.entities.page(graph.scope, request.entity_type, "", *span)
        entities = page_of(map(entity_message, page))
        return pb.ListEntitiesResponse(entities=entities, total_count=total)

    async def DeleteEntity(
        self, request: pb.DeleteEntityRequest, call: Call
    ) -> pb.DeleteEntityResponse:
        graph, _ = await self._open(call, request.agent_id)
        await graph.store.entities.delete(graph.scope, request.name)
        graph.store.memories.has_remains.set()
        return pb.DeleteEntityResponse(success=True)

    async def Relate(self, request: pb.RelateRequest, call: Call) -> pb.RelateResponse:
        graph, _ = await self._open(call, request.agent_id, to_add=True)
        link = Link(request.source_name, request.relation, request.target_name)
        relation = await graph.store.entities.relate(graph.scope, link, request.properties_json)
        return pb.RelateResponse(edge=edge_message(relation))

    async def Unrelate(self, request: pb.UnrelateRequest, call: Call) -> pb.UnrelateResponse:
        graph, _ = await self._open(call, request.agent_id)
        link = Link(request.source_name, request.relation, request.target_name)
        await graph.store.entities.unrelate(graph.scope, link)
        graph.store.memories.has_remains.set()
        return pb.UnrelateResponse(success=True)

    async def Neighbors(self, request: pb.NeighborsRequest, call: Call) -> pb.NeighborsResponse:
        graph, _ = await self._open(call, request.agent_id)
        if not 0 <= request.depth <= _MAX_DEPTH or request.direction not in _DIRECTIONS:
            raise invalid(f"depth is from 1 to {_MAX_DEPTH}, and direction a NeighborDirection.")
        start = await graph.store.entities.get(graph.scope, request.entity_name)
        way = request.relation, _DIRECTIONS[request.direction], request.depth or 1
        reply, seen = pb.NeighborsResponse(), {start.id}
        size = 0
        for relation in await graph.store.entities.around([start], *way):
            ends = {e.id: entity_message(e) for e in (relation.source, relation.target)}
            new, edge = [ends[name] for name in ends.keys() - seen], edge_message(relation)
            if (size := size + edge.ByteSize() + sum(e.ByteSize() for e in new)) > REPLY_BYTES:
                break
            reply.edges.append(edge)
            reply.entities.extend(new)
            seen |= ends.keys()
        return reply

    async def Remember(self, request: pb.RememberRequest, call: Call) -> pb.RememberResponse:
        graph, _ = await self._open(call, request.agent_id, request.owner, to_add=True)
        draft = Draft(
            request.content,
            request.summary,
            request.memory_type,
            request.source,
            request.source_id,
            request.memory_agent_id,
            tuple(request.tags),
            request.properties_json,
            request.salience,
            expires_at=request.expires_at or None,
            entities=dict.fromkeys(request.entity_ids, ""),
        )
        return pb.RememberResponse(memory=memory_message(await graph.remember(draft)))

    async def Recall(self, request: pb.RecallRequest, call: Call) -> pb.RecallResponse:
        graph, budget = await self._open(call, request.agent_id)
        require_not_negative(max_tokens=request.max_tokens)
        wanted = await graph.filter(request.memory_type, request.tags, request.entity_ids)
        ranked = await graph.candidates(request.query, wanted, request.min_salience or None)
        chosen = within(ranked, request.max_tokens or budget, page_size(request.limit, 0))
        memories, tokens = await _recalled(graph, chosen, REPLY_BYTES)
        return pb.RecallResponse(
            memories=memories, total_candidates=len(ranked), total_tokens_used=tokens
        )

    async def Forget(self, request: pb.ForgetRequest, call: Call) -> pb.ForgetResponse:
        graph, _ = await self._open(call, request.agent_id)
        await graph.store.memories.forget(graph.scope, required("memory_id", request.memory_id))
        return pb.ForgetResponse(success=True)

    async def Supersede(self, request: pb.SupersedeRequest, call: Call) -> pb.SupersedeResponse:
        graph, _ = await self._open(call, request.agent_id, to_add=True)
        old = required("old_memory_id", request.old_memory_id)
        draft = Draft(
            request.new_content,
            request.new_summary,
            tags=tuple(request.new_tags),
            properties=request.new_properties_json,
            supersedes=(old,),
        )
        new = await graph.remember(draft)
        lineage = lineage_message(new, old, pb.LINEAGE_RELATION_TYPE_SUPERSEDES)
        return pb.SupersedeResponse(new_memory=memory_message(new), lineage=lineage)

    async def Consolidate(
        self, request: pb.ConsolidateRequest, call: Call
    ) -> pb.ConsolidateResponse:
        graph, _ = await self._open(call, request.agent_id, to_add=True)
        draft = Draft(
            request.content,
            request.summary,
            tags=tuple(request.tags),
            salience=request.salience,
            consolidates=parts_of(request.memory_ids),
        )
        new, how = await graph.remember(draft), pb.LINEAGE_RELATION_TYPE_CONSOLIDATES
        lineage = [lineage_message(new, old, how) for old in draft.consolidates]
        return pb.ConsolidateResponse(consolidated_memory=memory_message(new), lineage=lineage)

    async def ContextFor(self, request: pb.ContextForRequest, call: Call) -> pb.ContextForResponse:
        graph, budget = await self._open(call, request.agent_id)
        require_not_negative(max_tokens=request.max_tokens)
        entity, relations, ranked = await graph.context_for(request.entity_name, request.topic)
        recall = pb.EntityRecall(
            entity=entity_message(entity),
            edges_out=[edge_message(each) for each in relations if each.source.id == entity.id],
            edges_in=[edge_message(each) for each in relations if each.target.id == entity.id],
            total_candidates=len(ranked),
        )
        chosen = within(ranked, request.max_tokens or budget, MAX_CANDIDATES)
        room = REPLY_BYTES - recall.ByteSize()
        memories, recall.total_tokens_used = await _recalled(graph, chosen, room)
        recall.memories.extend(memories)
        return pb.ContextForResponse(recall=recall)

    async def GetGraphStats(
        self, request: pb.GetGraphStatsRequest, call: Call
    ) -> pb.GetGraphStatsResponse:
        graph, _ = await self._open(call, request.agent_id)
        found = await graph.store.memories.stats(graph.scope)
        stats = pb.GraphStats(
            entity_count=found.entities,
            edge_count=found.relations,
            memory_count=found.memories,
            active_memory_count=sum(found.kinds.values()),
            total_memory_tokens=found.tokens,
            memories_by_type=dict(list(found.kinds.items())[:MAX_CANDIDATES]),
        )
        return pb.GetGraphStatsResponse(stats=stats)


async def _recalled(
    graph: Graph, chosen: Sequence[Scored], room: int
) -> tuple[list[pb.ScoredMemory], int]:
    """As many as fit in so many bytes, boosted, and their tokens."""
    messages = list(map(scored_message, chosen))
    count = sum(size <= room for size in accumulate(each.ByteSize() + 8 for each in messages))
    await graph.boost(chosen[:count])
    return messages[:count], sum(each.tokens for each in chosen[:count])
