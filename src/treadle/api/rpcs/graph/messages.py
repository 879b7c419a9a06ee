"""A graph's values as Loom's messages."""

from treadle._proto.loom.v1 import graph_memory_pb2 as pb
from treadle.knowledge.graph.graph import Scored
from treadle.store.graph.records import Entity, Memory, Relation


def entity_message(entity: Entity) -> pb.GraphEntity:
    return pb.GraphEntity(
        id=entity.id,
        agent_id=entity.agent_id,
        name=entity.name,
        entity_type=entity.kind,
        properties_json=entity.properties,
        owner=entity.owner,
        created_at=int(entity.created_at),
        updated_at=int(entity.updated_at),
    )


def edge_message(relation: Relation) -> pb.GraphEdge:
    return pb.GraphEdge(
        id=relation.id,
        agent_id=relation.source.agent_id,
        source_id=relation.source.id,
        target_id=relation.target.id,
        relation=relation.relation,
        properties_json=relation.properties,
        created_at=int(relation.created_at),
        updated_at=int(relation.updated_at),
    )


def memory_message(memory: Memory) -> pb.GraphMemory:
    return pb.GraphMemory(
        id=memory.id,
        agent_id=memory.agent_id,
        content=memory.content,
        summary=memory.summary,
        memory_type=memory.kind,
        source=memory.source,
        source_id=memory.source_id or memory.session_id,
        owner=memory.owner,
        memory_agent_id=memory.author or memory.agent_id,
        tags=memory.tags,
        salience=memory.salience,
        token_count=memory.tokens,
        summary_token_count=memory.summary_tokens,
        access_count=memory.recalls,
        entity_ids=memory.entity_ids,
        properties_json=memory.properties,
        created_at=int(memory.created_at),
        accessed_at=int(memory.recalled_at or 0),
        expires_at=memory.expires_at or 0,
        is_superseded=memory.state != "current",
    )


def scored_message(scored: Scored) -> pb.ScoredMemory:
    return pb.ScoredMemory(
        memory=memory_message(scored.memory),
        computed_salience=scored.salience,
        relevance_score=scored.relevance,
        combined_score=scored.score,
        used_summary=scored.is_summary,
    )


def lineage_message(
    new: Memory, old: str, how: pb.LineageRelationType.ValueType
) -> pb.MemoryLineage:
    return pb.MemoryLineage(
        new_memory_id=new.id, old_memory_id=old, relation_type=how, created_at=int(new.created_at)
    )
