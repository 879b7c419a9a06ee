"""Random operations on a store, each with an outcome that any other store must give too.

Outcomes leave out what may differ: the numbers of rows, random ids and the time of day.
"""

import random
from collections.abc import Awaitable, Callable
from operator import methodcaller
from typing import Any

from msgspec.structs import replace

from treadle.core import entries as e
from treadle.core.errors import TreadleError
from treadle.core.model import Usage
from treadle.core.records import SessionKey, SessionRecord
from treadle.core.units import DAY
from treadle.store.graph.memories import Filter
from treadle.store.graph.records import Draft, Link, Origin, Scope
from treadle.store.removal import Choice
from treadle.store.sessions import SessionFilter
from treadle.store.tasks import records as tasks
from treadle.store.turns import RunFilter
from treadle.store.usage import GROUPS, UsageFilter
from treadle.testing.store_contract.stores import AWKWARD, THEN, Stores, acting_for, blank

_USERS, _AGENTS, _NAMES = ("ann", "bob"), ("a", "b"), AWKWARD[:6]
_PLACES = ("Oslo", "Lund", "Århus", "New York", "York")
_ALL: dict[str, Any] = {"offset": 0, "limit": 999}


class History:
    def __init__(self, stores: Stores, seed: int) -> None:
        self._s, self._chance, self._now = stores, random.Random(seed), THEN
        self._pick = self._chance.choice
        self._seen: dict[SessionKey, SessionRecord] = {}

    async def step(self) -> tuple[str, object]:
        operations: list[Callable[[SessionKey], Awaitable[object]]] = [self._append] * 8
        operations += [self._remove, self._fork, *[self._work, self._remember] * 2]
        operation, key = self._pick(operations), SessionKey(self._pick(_USERS), self._pick(_NAMES))
        try:
            with acting_for(key.owner):
                return operation.__name__, await operation(key)
        except TreadleError as error:
            return operation.__name__, error.code

    async def state(self) -> dict[str, object]:
        s, (sessions, _) = self._s, await self._s.sessions.page(SessionFilter(""), **_ALL)
        return {
            "sessions": list(map(_comparable, sessions)),
            "entries": [[each async for each in s.sessions.entries(one)] for one in sessions],
            "totals": (await s.sessions.totals(), await s.sessions.counts_by_agent()),
            "counts": [
                (await s.sessions.page(SessionFilter(user, agent), 0, 1))[1]
                for user in ("", *_USERS)
                for agent in ("", *_AGENTS)
            ],
            "turns": await s.turns.page(None, 0, only_open=False, **_ALL),
            "open turns": [await s.turns.open_of(agent) for agent in _AGENTS],
            "keys": [await s.turns.with_key(user, key) for user in _USERS for key in AWKWARD],
            "approvals": await s.turns.approvals(None, (), "", only_open=False, **_ALL),
            "runs": await s.turns.runs(None, RunFilter(outcomes=("", "failed")), **_ALL),
            "days": await s.usage.totals(UsageFilter(), GROUPS),
            "calls": await s.usage.calls(UsageFilter(), **_ALL),
            "graphs": [await s.graph.memories.stats(Scope(user, "a")) for user in _USERS],
            "rows": [await s.count(name) for name in ("entries", "turns", "entities", "relations")],
        }

    async def _append(self, key: SessionKey) -> object:
        """Now and then from a record that is out of date."""
        known = self._seen.get(key) if self._chance.random() < 0.2 else None
        session = known or await self._s.sessions.get(key) or blank(*key)
        first, turns = session.last_seq + 1, await self._open_turns(session)
        turn, entries = self._pick([first, *turns]), []
        bodies = [self._beginning()] if turn == first else []
        if bodies and self._chance.random() < 0.3:
            bodies.append(e.RunBegun(self._pick(_NAMES), "pipeline", {}))
        bodies += [self._body() for _ in range(self._chance.randrange(1, 5))]
        for seq, body in enumerate(bodies, first):
            self._now += self._pick((0.001, 1, DAY / 20))
            entries.append(e.Entry(seq, turn, self._now, body))
        restore_from, is_live = self._pick((1, first)), self._chance.random() < 0.9
        after = await self._s.sessions.append(session, entries, restore_from, is_live=is_live)
        self._seen[key] = self._pick((session, after))
        return _comparable(after)

    async def _open_turns(self, session: SessionRecord) -> list[int]:
        page = self._s.turns.page
        found = await page(None, session.number, only_open=True, **_ALL) if session.number else []
        return [turn.number for turn in found if turn.number <= session.last_seq]

    def _beginning(self) -> e.Body:
        question = e.Question("Hi", key=self._pick(("", self._pick(AWKWARD))))
        agent = self._pick(_AGENTS)
        return self._pick((e.Queued(agent, question), e.Started(agent, "revision", question)))

    def _body(self) -> e.Body:
        pick, text, cost = self._pick, self._pick(_NAMES), self._pick((None, 0.0, 0.25, 3.0))
        usage = Usage(pick((0, 9, 2**33)), pick((0, 5)), pick((0, 2)), pick((0, 1)))
        bodies: tuple[e.Body, ...] = (
            e.Started(pick(_AGENTS), "revision", e.Question(text)),
            e.Reply("p", text, "frame", 1, text, usage=usage, cost=cost),
            e.SideCall("summary", "p", "m", usage, cost),
            e.FailedCall("reply", "p", "m", "cancelled", "", usage, cost),
            e.ToolStarted("call"),
            e.ToolResult("call", "tool", "ok", text, cost=cost or 0.0),
            e.Asked(text, "approval", "call", "tool", "{}", text),
            e.Decided(text, "approved"),
            e.Switched(pick(_AGENTS), "agent", pick(("", "p")), text),
            e.Stepped("step", "b", usage=usage, cost=cost or 0.0),
            e.Ended("completed"),
            e.Ended("failed"),
        )
        return pick(bodies)

    async def _remove(self, key: SessionKey) -> object:
        removal, choice = self._s.removal, Choice(*key)
        mark = self._pick((removal.hide, removal.bring_back, removal.doom))
        marked = [await mark(found.number, choice) async for found in removal.find(choice)]
        await removal.finish_purges()
        return marked

    async def _fork(self, key: SessionKey) -> object:
        if source := await self._s.sessions.get(key):
            last = self._chance.randint(1, source.last_seq)
            async with self._s.sessions.copying(source, last, blank(key.owner, self._pick(_NAMES))):
                pass
        return bool(source)

    async def _work(self, key: SessionKey) -> object:
        one, other, text = *self._chance.choices(range(1, 6), k=2), self._pick(_NAMES)
        session = await self._s.sessions.get(key)
        changes = (
            methodcaller("add", "b", [tasks.Step(tasks.Details("Do", notes=text))] * 2),
            methodcaller("link", tasks.Link(one, other, self._pick(("blocks", "parent_child")))),
            methodcaller("claim", one, session.number if session else 0),
            methodcaller("move", one, self._pick(("open", "done", "cancelled")), text),
        )
        await self._s.tasks.write(key.owner, self._pick(changes), "a")
        page = methodcaller("page", tasks.Wanted(words=self._pick(("", text))), 99)
        found = await self._s.tasks.read(key.owner, page)
        return [(t.number, t.parent, t.status, t.session_id, t.reason, t.details) for t in found]

    async def _remember(self, key: SessionKey) -> object:
        graph, scope, (here, there) = self._s.graph, Scope(key.owner, "a"), self._places()
        session = await self._s.sessions.get(key)
        known, _ = await graph.memories.page(scope, Filter(), **_ALL)
        old = tuple(
            m.id for m in self._chance.sample(known, min(len(known), self._pick((0, 1, 2))))
        )
        if old and self._chance.random() < 0.2:
            await graph.memories.forget(scope, old[0])
        else:
            draft = Draft(
                f"Was in {here}",
                tags=(here, there),
                origin=Origin(session.number, 1, THEN) if session else None,
                links=(Link("user", "saw", there),),
                supersedes=old if len(old) == 1 else (),
                consolidates=old if len(old) == 2 else (),
            )
            await graph.memories.add(scope, [draft])
        tagged = Filter(tags=self._pick(((), (here,))))
        found, _ = await graph.memories.page(scope, tagged, with_replaced=True, **_ALL)
        entities, _ = await graph.entities.page(scope, "", "", **_ALL)
        names = {each.id: each.name for each in entities}
        return (
            [(m.content, m.state, m.session_id, {*map(names.get, m.entity_ids)}) for m in found],
            [each.name for each in (*entities, *await graph.entities.named_in(scope, here))],
            [each.target.name for each in await graph.entities.around(entities)],
        )

    def _places(self) -> list[str]:
        return self._chance.sample(_PLACES, 2)


def _comparable(session: SessionRecord) -> SessionRecord:
    """Restoring a session sets its time by the clock."""
    return replace(session, number=0, updated_at=min(session.updated_at, THEN + 365 * DAY))
