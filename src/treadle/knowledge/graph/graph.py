"""One agent's memory of one user: what the tool, the RPCs and the extractor all work on."""

import time
from collections.abc import Collection, Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from treadle.context import tokens
from treadle.core.errors import invalid
from treadle.core.tasks import in_daemon_thread
from treadle.core.units import DAY
from treadle.knowledge.search import Search
from treadle.spec.graph import GraphMemorySpec
from treadle.store.graph.memories import Filter
from treadle.store.graph.records import (
    CONTENT_LENGTH,
    MAX_LISTED,
    SUMMARY_LENGTH,
    THE_USER,
    Draft,
    Entity,
    Memory,
    Origin,
    Relation,
    Scope,
    bounded,
    checked_properties,
    folded,
    required,
)
from treadle.store.graph.store import GraphStore

MAX_CANDIDATES = 500
_WEEK = 7 * DAY
_QUERY_LENGTH = 2_000
_ANY_MATCH = 0.001  # a score of 0 is a match of stop words alone
_NAMED, _NEIGHBOURING = 0.5, 0.2  # the relevance of a memory for its entity alone
_LAST_EXPIRY = 253_402_300_799  # in the year 9999; anything later was meant as milliseconds


class Scored(NamedTuple):
    memory: Memory
    salience: float  # now
    relevance: float
    is_summary: bool = False  # only that fits

    @property
    def score(self) -> float:
        return self.relevance * (1 + self.salience) / 2

    @property
    def text(self) -> str:
        return self.memory.summary if self.is_summary else self.memory.content

    @property
    def tokens(self) -> int:
        return self.memory.summary_tokens if self.is_summary else self.memory.tokens


class Context(NamedTuple):
    entity: Entity
    relations: list[Relation]
    candidates: list[Scored]


class Graph(Struct, frozen=True):
    store: GraphStore
    search: Search
    spec: GraphMemorySpec
    scope: Scope

    async def remember(self, draft: Draft) -> Memory:
        """A memory that replaces others takes from them what it does not say itself."""
        ids = [*draft.supersedes, *draft.consolidates][:MAX_LISTED]
        if ids and (old := list((await self.store.memories.with_ids(self.scope, ids)).values())):
            tags = dict.fromkeys(tag for each in old for tag in each.tags)
            # Tags are content too, and must not outlive the session that they came from.
            inherits = bool(draft.consolidates) or not any(each.session for each in old)
            latest = max(each.event_date for each in old) if draft.consolidates else ""
            draft = replace(
                draft,
                kind=draft.kind or old[0].kind,
                tags=draft.tags or (tuple(tags)[:MAX_LISTED] if inherits else ()),
                salience=draft.salience or max(each.salience for each in old),
                event_date=draft.event_date or latest,
            )
        return (await self.add([draft]))[0]

    async def add(self, drafts: Sequence[Draft], read: Sequence[Origin] = ()) -> list[Memory]:
        ready = await in_daemon_thread(lambda: list(map(self._completed, drafts)))
        return await self.store.memories.add(self.scope, ready, read)

    async def filter(self, kind: str, tags: Sequence[str], entities: Sequence[str]) -> Filter:
        if max(len(tags), len(entities)) > MAX_LISTED:
            raise invalid(f"Give at most {MAX_LISTED} tags and {MAX_LISTED} entities.")
        found = [await self.store.entities.get(self.scope, name) for name in entities]
        return Filter(kind, list(tags), [each.number for each in found])

    async def candidates(
        self, query: str, wanted: Filter | None = None, min_salience: float | None = None
    ) -> list[Scored]:
        """The best first. Without a query, the newest are weighed."""
        wanted, query = wanted or Filter(), query[:_QUERY_LENGTH]
        least = self.spec.min_salience_threshold if min_salience is None else min_salience
        if not 0 <= least <= 1:
            raise invalid("min_salience is from 0 to 1.")
        limit, memories = min(self.spec.max_recall_candidates, MAX_CANDIDATES), self.store.memories
        if query.strip():
            relevance = await self._relevance(query, wanted, limit)
            found = await memories.numbered(relevance) if relevance else []
        else:
            relevance, (found, _) = {}, await memories.page(self.scope, wanted, 0, limit)
        scored = (Scored(m, self.salience(m), relevance.get(m.number, 1)) for m in found)
        bright = [each for each in scored if each.salience >= least]
        return sorted(bright, key=lambda each: (-each.score, -each.memory.number))[:limit]

    async def context_for(self, name: str, topic: str) -> Context:
        """Its memories, those on the topic first."""
        entity = await self.store.entities.get(self.scope, name)
        about = Filter(entities=[entity.number])
        ranked = await self.candidates(topic, about)
        if topic.strip():
            seen, rest = {each.memory.id for each in ranked}, await self.candidates("", about)
            ranked += [each._replace(relevance=0) for each in rest if each.memory.id not in seen]
        return Context(entity, await self.store.entities.around([entity]), ranked[:MAX_CANDIDATES])

    async def boost(self, recalled: Collection[Scored]) -> None:
        more = self.spec.boost_amount
        await self.store.memories.note_recalled(
            {each.memory.number: min(each.salience + more, 1) for each in recalled}
        )

    def salience(self, memory: Memory) -> float:
        weeks = max(time.time() - (memory.recalled_at or memory.created_at), 0) / _WEEK
        # Rounded, or a new memory would be just under a threshold that is its own salience.
        return round(memory.salience * float(self.spec.decay_rate**weeks), 4)

    async def _relevance(self, query: str, wanted: Filter, limit: int) -> dict[int, float]:
        """By number: from the search, the entities that the query names, and their neighbours."""
        store = self.store
        if not (selection := await store.memories.selection(self.scope, wanted)):
            return {}
        matches = await self.search.find(selection, query, limit, min_score=_ANY_MATCH)
        found = {m.id: (m.score + 5 / (5 + rank)) / 2 for rank, m in enumerate(matches)}
        if wanted.entities or not (named := await store.entities.named_in(self.scope, query)):
            return found
        ends = [end for r in await store.entities.around(named) for end in (r.source, r.target)]
        others = [each for each in ends if each not in named and folded(each.name) != THE_USER]
        for entities, weight in (named, _NAMED), (others, _NEIGHBOURING):
            if entities:
                about = Filter(wanted.kind, wanted.tags, [each.number for each in entities])
                for memory in (await store.memories.page(self.scope, about, 0, limit))[0]:
                    found[memory.number] = 1 - (1 - found.get(memory.number, 0)) * (1 - weight)
        return found

    def _completed(self, draft: Draft) -> Draft:
        """Blocks. Raises TreadleError for anything out of bounds."""
        lists = draft.tags, draft.entities, draft.links, draft.supersedes, draft.consolidates
        if max(map(len, lists)) > MAX_LISTED:
            raise invalid(f"A memory takes at most {MAX_LISTED} tags, entities or memory ids.")
        if not 0 <= draft.salience <= 1:
            raise invalid("salience is from 0 to 1.")
        if draft.expires_at is not None and not time.time() < draft.expires_at <= _LAST_EXPIRY:
            raise invalid("expires_at is a time to come, in seconds from 1970.")
        told = day_of(draft.origin.at if draft.origin else time.time())
        if not (event_date := parse_day(draft.event_date or told)):
            raise invalid("event_date is a day, such as 2026-01-31.")
        content = required("content", draft.content, CONTENT_LENGTH)
        summary = bounded("summary", draft.summary, SUMMARY_LENGTH)
        return replace(
            draft,
            content=content,
            summary=summary,
            kind=bounded("memory_type", draft.kind).lower() or "fact",
            source=bounded("source", draft.source) or "caller",
            source_id=bounded("source_id", draft.source_id),
            author=bounded("memory_agent_id", draft.author),
            tags=tuple(dict.fromkeys(required("A tag", tag) for tag in draft.tags)),
            properties=checked_properties(draft.properties),
            salience=draft.salience or self.spec.default_salience,
            event_date=event_date,
            links=tuple(link.checked() for link in draft.links),
            tokens=tokens.count(content),
            summary_tokens=tokens.count(summary),
        )


def parts_of(ids: Sequence[str]) -> tuple[str, ...]:
    """For a consolidation."""
    if len(parts := tuple(dict.fromkeys(ids))) < 2:
        raise invalid("memory_ids needs two or more different memories.")
    return parts


def within(ranked: Sequence[Scored], budget: int, limit: int, overhead: int = 0) -> list[Scored]:
    """The best that fit, each whole or else as its summary, with `overhead` tokens around it."""
    chosen: list[Scored] = []
    for whole in ranked:
        forms = [whole, whole._replace(is_summary=True)] if whole.memory.summary else [whole]
        fitting = [form for form in forms if form.tokens + overhead <= budget]
        if fitting and len(chosen) < limit:
            chosen.append(fitting[0])
            budget -= fitting[0].tokens + overhead
    return chosen


def day_of(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).date().isoformat()


def parse_day(text: str) -> str:
    """Empty unless it is one."""
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError:
        return ""
