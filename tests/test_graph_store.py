"""Random histories of two users' graphs, against a plain model of what should be recalled."""

import random
from dataclasses import dataclass, field

import pytest

from treadle.store.graph.memories import Filter
from treadle.store.graph.records import Draft, Link, Origin, Scope
from treadle.store.graph.store import GraphStore
from treadle.store.removal import Choice, Removal
from treadle.store.sqlite import SqliteDatabase
from treadle.store.verifying import check_contents

SESSION = (
    "INSERT INTO sessions (owner, id, agent_id, created_at, updated_at, name, backend, metadata, "
    "last_seq, epoch, restore_from, messages, cost) VALUES (?, ?, 'a', 0, 0, '', '', '{}', 0, 0, 1, 0, 0)"
)


@dataclass
class Fact:
    owner: str
    sessions: set
    places: set
    parts: set = field(default_factory=set)  # at any depth
    is_superseded: bool = False


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))]
)
async def test_the_store_agrees_with_a_plain_model(tmp_path, seed):
    database, chance = SqliteDatabase(tmp_path / "treadle.db", None), random.Random(seed)
    store, removal = GraphStore(database), Removal(database)
    facts, sessions, hidden = {}, {}, set()

    def in_sight(owner):
        return {k: f for k, f in facts.items() if f.owner == owner and not f.sessions & hidden}

    def current(owner):
        merged = {part for fact in in_sight(owner).values() for part in fact.parts}
        return [k for k, f in in_sight(owner).items() if not f.is_superseded and k not in merged]

    def erase(names):
        for name in list(names):
            facts.pop(name, None)

    async def add(owner, step):
        usable = [n for n, whose in sessions.items() if whose == owner and n not in hidden]
        session, place = chance.choice([None, *usable]), f"p{chance.randrange(8)}"
        old = tuple(chance.sample(current(owner), min(chance.randrange(3), len(current(owner)))))
        draft = Draft(
            f"fact {step}",
            origin=session and Origin(session, step, 0),
            links=(Link("user", "saw", place),),
            **{"consolidates" if len(old) == 2 else "supersedes": old},
        )
        (added,) = await store.memories.add(Scope(owner, "a"), [draft])
        erase(name for name, whole in facts.items() if whole.parts & set(old))
        new = facts[added.id] = Fact(owner, {session} - {None}, {place})
        for name in old:
            if len(old) == 2:
                new.sessions |= facts[name].sessions
                new.places |= facts[name].places
                new.parts |= {name, *facts[name].parts}
            else:
                for each in (name, *facts[name].parts):
                    facts[each].is_superseded = True

    try:
        for step in range(120):
            owner, roll = chance.choice(("ann", "bob")), chance.random()
            scope, session = Scope(owner, "a"), chance.choice([*sessions] or [None])
            if roll < 0.15 or not session:
                row = owner, str(step)
                sessions[
                    await database.write(lambda db, row=row: db.execute(SESSION, row).lastrowid)
                ] = owner
            elif roll < 0.3:
                await (removal.bring_back if session in hidden else removal.hide)(session, Choice())
                hidden ^= {session}
            elif roll < 0.36:
                await removal.doom(session, Choice())
                await removal.erase(session)
                del sessions[session]
                erase(name for name, fact in facts.items() if session in fact.sessions)
            elif roll < 0.44 and in_sight(owner):
                name = chance.choice([*in_sight(owner)])
                await store.memories.forget(scope, name)
                erase([name, *facts[name].parts, *(k for k, f in facts.items() if name in f.parts)])
            else:
                await add(owner, step)

            selection = await store.memories.selection(scope, Filter())
            found = (
                await store.memories.numbered(await selection.by_words("fact", 500))
                if selection
                else []
            )
            assert {each.id for each in found} == set(current(owner))
            stats = await store.memories.stats(scope)
            assert stats.relations == len(
                {p for name in current(owner) for p in facts[name].places}
            )
            assert stats.memories == len(in_sight(owner))
        stored = await database.read(lambda db: db.execute("SELECT id FROM memories").fetchall())
        assert {name for (name,) in stored} == set(facts)
        assert (await database.read(check_contents)).flaws == []
    finally:
        await database.aclose()
